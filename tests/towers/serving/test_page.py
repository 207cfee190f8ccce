"""The root page, in a real browser."""

import re
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import towers
from tests.browser_kit import PHONE, fits_its_width, phone_page
from tests.line_kit import write_parts
from tests.models import timm_layouts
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
PIXEL = """([down, across]) => {
  const layers = [...document.querySelectorAll("article:first-child canvas")];
  const { width, height } = layers[0], pen = new OffscreenCanvas(width, height).getContext("2d");
  for (const layer of layers) if (layer.checkVisibility()) pen.drawImage(layer, 0, 0);
  return [...pen.getImageData(width * across, height * down, 1, 1).data].slice(0, 3);
}"""


class FindsBright(Model):
    def tower(self, batch, context):
        tf.compat.v1.get_variable("unused", [1])
        mask = batch["image"][..., 0]
        score = tf.reduce_max(mask, [1, 2])
        value = mask if self.task == "segmentation" else score
        predictions = {"score": score, "mask": mask, "logits": tf.stack([1 - value, value], -1)}
        return Outputs(losses={"none": score}, predictions=predictions)


def exported(folder, task, threshold=0.7, **settings):
    model, labels = type("Bright", (FindsBright,), {"task": task}), np.arange(10) % 2
    sizes = [(32, 32)] * 5 + [(400, 40)] * 5  # Those of the pictures that the tests drop.
    data = [
        {"image": np.zeros(size, "uint8"), "mask": np.full(size, label, "uint8"), "label": label}
        for size, label in zip(sizes, labels, strict=True)
    ]
    calibration = {"threshold": threshold} if task == "defect" else {}
    run = drawn_run(folder / "run", model, data, calibration, **settings or {"image_size": 8})
    export_run(run, str(folder / "v"), model=model)
    return folder / "v"


def striped(level, size=(32, 32), kind="PNG"):
    """Black, but for its top quarter."""
    image = Image.new("L", size[::-1])
    image.paste(level, (0, 0, size[1], size[0] // 4))
    return encoded(image, kind)


def drop(page, files):
    page.evaluate(DROP, [[name, list(content)] for name, content in files.items()])


def pixel(page, down, across=0.9):
    return page.evaluate(PIXEL, [down, across])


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
        bright, dark = (pixel(page, share) for share in (0.05, 0.9))
        assert dark == [0, 0, 0]
        assert bright[0] > bright[2] + 50 if has_overlay else bright == [204] * 3


def test_a_tall_picture_has_its_verdict_and_regions_first(page, defects):
    page.goto(defects)
    drop(page, {"tall.png": striped(204, (400, 40))})
    page.wait_for_selector("#result")
    shown = (
        "Defective tall.png score 0.8000 threshold 0.7000 no. kind x, y area 1 defect 0, 0 4000 px²"
    )
    assert text_of(page, "#result") == shown
    verdict, canvas = (page.locator(tag).first.bounding_box() for tag in ("h2", "canvas"))
    assert verdict["y"] < min(canvas["y"], PHONE["height"] / 2) and fits_its_width(page)
    bright, dark = (pixel(page, share) for share in (0.05, 0.9))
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
    assert pixel(page, 0.05) == [160] * 3  # A good picture has no red.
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
    for line in (
        "notes.txt .* not an image",
        "cut.png .* damaged",
        "huge.png .* the 100,000 pixels .* Shrink it",
    ):
        assert re.search(line, failures)
    assert not re.search("image_bytes|b64|--", failures) and fits_its_width(page)


def test_a_frame_that_cannot_be_judged_says_why_and_is_not_counted(page, defects):
    page.goto(defects)
    drop(page, {"dark.png": striped(0), "part.png": striped(204)})
    page.wait_for_selector("#message:has-text('1 of 2 images were judged')")
    shown = text_of(page, "#result")
    assert shown.startswith("Not usable dark.png This frame cannot be judged, since it is too dark")


def test_it_says_first_how_many_are_defective_and_which(page, defects):
    page.goto(defects)
    drop(page, {f"{n}.png": striped(204 if n > 2 else 40) for n in range(5)})
    page.wait_for_selector("#message:text-is('2 of 5 images are defective: 3.png, 4.png.')")
    assert (
        page.locator("#message").bounding_box()["y"] < page.locator("#result").bounding_box()["y"]
    )


def test_a_file_that_comes_during_a_batch_is_queued_and_a_hang_is_said(page, defects):
    with page.context.browser.new_page() as own:
        own.clock.install()
        own.goto(defects)
        held = []
        own.route("**/*:predict", lambda route: held.append(route), times=1)
        with own.expect_request("**/*:predict"):
            drop(own, {"first.png": striped(204), "second.png": striped(40)})
        drop(own, {"late.png": striped(204)})
        own.clock.fast_forward(11_000)
        own.wait_for_selector("#message:has-text('has not answered for 10 seconds')")
        own.clock.fast_forward(120_000)
        own.wait_for_selector("#message:has-text('1 of 3 images is defective: late.png')")
        assert "first.png was not judged: the server gave no answer" in text_of(own, "#message")
        assert re.match("Good second.png .* Defective late.png", text_of(own, "#result"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM"])
def test_the_marks_lie_on_the_defect_in_every_format_and_can_be_switched_off(page, defects, kind):
    image, options = Image.new("L", (32, 32)), {"lossless": True, "quality": 100}
    image.paste(204, (0, 0, 32, 8))
    if kind in ("PNG", "JPEG", "WEBP"):
        (exif := Image.Exif())[0x0112] = 6
        image, options = image.rotate(90), options | {"exif": exif}
    page.goto(defects)
    drop(page, {"part": encoded(image, kind, **({} if kind == "TIFF" else options))})
    page.wait_for_selector("#result")
    marked, dark = pixel(page, 0.1), pixel(page, 0.9, 0.1)
    assert marked[0] > marked[2] + 50 > 150 and max(dark) < 9
    assert pixel(page, 0.26, 0.003) == [255, 32, 0]  # Its number's plate.
    page.get_by_label("Show the marks").uncheck()
    assert pixel(page, 0.1) == pytest.approx([204] * 3, abs=3)


def test_a_cut_file_and_one_past_a_limit_get_plain_causes_with_the_limit_that_holds(page, tmp_path):
    header = b"IHDR" + struct.pack(">II5B", 30_000, 30_000, 8, 0, 0, 0, 0)
    giant = striped(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + striped(0)[33:]
    files = {"a.jpg": striped(204, kind="JPEG")[:-20], "b.png": striped(204)[:-20], "c.png": giant}
    with server_thread(exported(tmp_path, "defect"), max_body_mb=0.004, max_pixels=5000) as url:
        page.goto(url)
        drop(page, files | {"d.png": striped(204) + bytes(4000)})
        page.wait_for_selector("#message:has-text('0 of 4 images were judged')")
    causes = re.findall("was not judged: (.*)", page.inner_text("#message"))
    assert causes == [
        *["the image is truncated or damaged. Replace or remove it."] * 2,
        "it has more than the 5,000 pixels that this server takes. Shrink it.",
        "it is larger than the 0.0029 MB that this server takes. Shrink it.",
    ]


def test_a_tiled_run_shows_millimetres_and_enough_digits(page, tmp_path):
    with server_thread(exported(tmp_path, "defect", 0.79999, tile=(64, 64), pixel_size=0.1)) as url:
        page.goto(url)
        drop(page, {"tall.png": striped(204, (400, 40))})
        page.wait_for_selector("#result")
    shown = "score 0.80000 threshold 0.79999 no. kind x, y area length 1 defect 0, 0 40 mm² 10.8 mm"
    assert text_of(page, "#result") == f"Defective tall.png {shown}"
    assert pixel(page, 0.1)[0] > pixel(page, 0.1)[2] + 50 and pixel(page, 0.9) == [0, 0, 0]


def test_patchcore_is_calibrated_and_shown_as_any_detector(page, tmp_path):
    weights, run = timm_layouts.resnet_file(tmp_path), tmp_path / "run"
    towers.train("patchcore", write_parts(tmp_path / "parts"), model_dir=run, pretrained=weights)
    new = write_parts(tmp_path / "new", 24, first=100)
    assert towers.calibrate(run, new, target_recall=0.9)["misses"] == 0
    towers.export(run, tmp_path / "v")
    with server_thread(tmp_path / "v") as url:
        page.goto(url)
        drop(page, {path.name: path.read_bytes() for path in new.glob("[dg]*/10[01].png")})
        page.wait_for_selector("#message:text-is('1 of 2 images is defective: 100.png.')")
    assert " 1 defect " in text_of(page, "#result") and page.locator(".marks").count() == 1
