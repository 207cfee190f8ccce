"""The root page, in a real browser."""

import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.browser_kit import PHONE, fits_its_width, phone_page
from tests.serving_kit import drawn_run, encoded, server_thread
from towers import Model, Outputs
from towers.exporting.export import export_run

pytestmark = pytest.mark.slow

DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, bytes] of files) {
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
PIXEL = """(share) => {
  const canvas = document.querySelector("canvas");
  return [...canvas.getContext("2d").getImageData(9, canvas.height * share, 1, 1).data];
}"""


class FindsBright(Model):
    def tower(self, batch, context):
        tf.compat.v1.get_variable("unused", [1])
        mask = batch["image"][..., 0]
        score = tf.reduce_max(mask, [1, 2])
        value = mask if self.task == "segmentation" else score
        predictions = {"score": score, "mask": mask, "logits": tf.stack([1 - value, value], -1)}
        return Outputs(losses={"none": score}, predictions=predictions)


def exported(folder, task):
    model, labels = type("Bright", (FindsBright,), {"task": task}), np.arange(10) % 2
    sizes = [(32, 32)] * 5 + [(400, 40)] * 5  # Those of the pictures that the tests drop.
    data = [
        {"image": np.zeros(size, "uint8"), "mask": np.full(size, label, "uint8"), "label": label}
        for size, label in zip(sizes, labels, strict=True)
    ]
    calibration = {"threshold": 0.7} if task == "defect" else {}
    run = drawn_run(folder / "run", model, data, calibration, image_size=8)
    export_run(run, str(folder / "v"), model=model)
    return folder / "v"


def striped(level, size=(32, 32), kind="PNG"):
    """Black, but for its top quarter."""
    image = Image.new("L", size[::-1])
    image.paste(level, (0, 0, size[1], size[0] // 4))
    return encoded(image, kind)


def drop(page, files):
    page.evaluate(DROP, [[name, list(content)] for name, content in files.items()])


def text_of(page, selector):
    return " ".join(page.inner_text(selector).split())


@pytest.fixture(scope="module")
def page():
    pytest.importorskip("uvicorn")
    with phone_page() as page:
        yield page


@pytest.fixture(scope="module")
def defects(tmp_path_factory):
    with server_thread(
        exported(tmp_path_factory.mktemp("page"), "defect"), max_pixels=10**5
    ) as url:
        yield url


@pytest.mark.parametrize(
    ("task", "shown", "has_overlay"),
    [
        ("classification", "1 a.png 1 64.6% 0 35.4%", False),
        ("segmentation", "a.png 0 75.0% 1 25.0%", True),
    ],
)
def test_other_tasks_show_their_classes(page, tmp_path, task, shown, has_overlay):
    with server_thread(exported(tmp_path, task)) as url:
        page.goto(url)
        drop(page, {"a.png": striped(204)})
        page.wait_for_selector("#result")
        assert text_of(page, "#result") == shown
        bright, dark = (page.evaluate(PIXEL, share)[:3] for share in (0.05, 0.9))
        assert dark == [0, 0, 0]
        assert bright[0] > bright[2] + 50 if has_overlay else bright == [204] * 3


def test_a_tall_picture_has_its_verdict_and_regions_first(page, defects):
    page.goto(defects)
    drop(page, {"tall.png": striped(204, (400, 40))})
    page.wait_for_selector("#result")
    shown = "Defective tall.png score 0.8000 threshold 0.7000 kind x, y area defect 0, 0 4000 px²"
    assert text_of(page, "#result") == shown
    verdict, canvas = (page.locator(tag).bounding_box() for tag in ("h2", "canvas"))
    assert verdict["y"] < min(canvas["y"], PHONE["height"] / 2) and fits_its_width(page)
    bright, dark = (page.evaluate(PIXEL, share)[:3] for share in (0.05, 0.9))
    assert bright[0] > bright[2] + 50 and dark == [0, 0, 0]


def test_the_keyboard_picks_a_file_and_picks_it_again_once_it_has_changed(page, defects, tmp_path):
    page.goto(defects)
    page.keyboard.press("Tab")
    for level, verdict in ((204, "Defective"), (160, "Good")):
        (tmp_path / "part.png").write_bytes(striped(level))
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Space")
        chooser.value.set_files(tmp_path / "part.png")
        page.wait_for_selector(f"h2:text('{verdict}')")
    assert page.evaluate(PIXEL, 0.05)[:3] == [160] * 3  # A good picture has no red.
    drop(page, {"other.png": striped(40)})
    page.wait_for_selector("#result :text('other.png')")
    assert "part.png" not in text_of(page, "body") + page.input_value("#file")


def test_each_dropped_file_gets_a_verdict_or_a_plain_cause_under_its_name(page, defects):
    files = {"<b>a</b>.tif": striped(204, kind="TIFF"), "notes.txt": b"?", "b.png": striped(40)}
    page.goto(defects)
    drop(page, files | {"cut.png": striped(40)[:-30], "huge.png": striped(0, (400, 400))})
    page.wait_for_selector("#message:has-text('2 of 5 images were judged')")
    assert re.match("Defective <b>a</b>.tif .* Good b.png ", text_of(page, "#result"))
    failures = page.inner_text("#message.alarm")
    for line in ("notes.txt .* not an image", "cut.png .* damaged", "huge.png .* Shrink it"):
        assert re.search(line, failures)
    assert not re.search("image_bytes|b64|--", failures) and fits_its_width(page)


def test_a_frame_that_cannot_be_judged_says_why_and_is_not_counted(page, defects):
    page.goto(defects)
    drop(page, {"dark.png": striped(0), "part.png": striped(204)})
    page.wait_for_selector("#message:has-text('1 of 2 images were judged')")
    shown = text_of(page, "#result")
    assert shown.startswith("Not usable dark.png This frame cannot be judged, since it is too dark")
