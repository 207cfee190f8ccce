"""The root page, in a real browser."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.serving_kit import drawn_run, encoded, picture, server_thread
from towers import Model, Outputs
from towers.exporting.export import export_run

pytestmark = pytest.mark.slow

FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
DROP = """(bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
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


@pytest.fixture(scope="module")
def page():
    pytest.importorskip("uvicorn")
    api = pytest.importorskip("playwright.sync_api")
    browsers = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(browsers, None) or pytest.skip("No Chromium is on PATH")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable, args=FLAGS).new_page()
        page.set_default_timeout(120_000)
        yield page


@pytest.mark.parametrize(
    ("task", "shown", "has_overlay"),
    [
        ("defect", "Defective score 0.8000 threshold 0.7000", True),
        ("classification", "1 1 64.6% 0 35.4%", False),
        ("segmentation", "0 75.0% 1 25.0%", True),
    ],
)
def test_a_dropped_image_shows_its_verdict_and_overlay(page, tmp_path, task, shown, has_overlay):
    model, labels = type("Bright", (FindsBright,), {"task": task}), np.arange(10) % 2
    data = {"image": np.zeros((10, 8, 8), "uint8"), "label": labels}
    data["mask"] = data["image"] + labels[:, None, None].astype("uint8")
    calibration = {"threshold": 0.7} if task == "defect" else {}
    run = drawn_run(tmp_path / "run", model, data, calibration)
    export_run(run, str(tmp_path / "export"), model=model)
    image = picture(size=(32, 32)).convert("L").point(lambda _: 0)
    image.paste(204, (0, 0, 32, 8))

    with server_thread(tmp_path / "export") as url:
        page.goto(url)
        page.evaluate(DROP, list(encoded(image)))
        page.wait_for_selector("#result")
        assert " ".join(page.inner_text("#result").split()) == shown
        bright, dark = (page.evaluate(PIXEL, share)[:3] for share in (0.05, 0.9))
        assert dark == [0, 0, 0]
        assert bright[0] > bright[2] + 50 if has_overlay else bright == [204] * 3
        page.screenshot(path=tmp_path / "page.png")

        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"?"})
        assert "not an image" in page.inner_text("#message.alarm")
        assert page.is_hidden("#result")
