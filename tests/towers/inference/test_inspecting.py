"""Regions, decisions by hand, tiles and the ROI: predict, evaluate and exports give the same."""

import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests import inspection_kit as kit
from tests import region_kit, serving_kit
from tests.region_kit import BRIGHT, DIM, Patches, exported_regions, listed_regions, picture
from towers import UserError, evaluate, export, predict, train
from towers.cli.main import main
from towers.convolution import onednn
from towers.data.geometry.resizing import covered_size, mirror_to, resize_image

SIZE = (128, 192)
FIXTURE = (0, 120, 192, 8, 255)  # A bright bar along the bottom, which the ROI leaves out.
PICTURES = {
    "two": picture(SIZE, (8, 16, 16, 8, DIM), (40, 28, 80, 40, BRIGHT), FIXTURE),
    "clean": picture(SIZE, FIXTURE),
    "small": picture(SIZE, (184, 100, 8, 4, DIM), FIXTURE),
    "narrow": picture((128, 176), (168, 8, 8, 12, BRIGHT), FIXTURE),
}
REGIONS = {
    "two": [("bright", 40, 28, 80, 40, 3200), ("dim", 8, 16, 16, 8, 128)],
    "small": [("dim", 184, 100, 8, 4, 32)],
    "narrow": [("bright", 168, 8, 8, 12, 96)],
}
FRAMINGS = {"scaled": {"scale": 0.5, "image_size": (64, 128)}, "tiled": {"tile": (64, 96)}}


@dataclass
class Run:
    path: str
    folder: Path
    is_tiled: bool


@pytest.fixture(scope="module", params=FRAMINGS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    for name, image in PICTURES.items():
        kit.save(folder / f"photos/{name}.png", image)
    roi = kit.save(folder / "roi.png", (picture(SIZE, FIXTURE) < 255).astype(np.uint8))
    settings = FRAMINGS[request.param] | {"roi": roi, "train_steps": 1}
    path = kit.trained(Patches, folder / "run", region_kit.dataset(SIZE), **settings)
    roi.unlink()  # The run has its own copy.
    return Run(path, folder, request.param == "tiled")


def test_predict_lists_each_defect_and_paints_just_those(run, tmp_path):
    summary = predict(run.path, run.folder / "photos", output_dir=tmp_path, num_gpus=2)
    assert listed_regions(tmp_path) == REGIONS
    assert summary["verdicts"] == {"defective": 3, "good": 1}
    for name, image in PICTURES.items():
        overlay, mask = (
            kit.load(tmp_path / f"{kind}/{name}.png") for kind in ("overlays", "masks")
        )
        defects = (image >= DIM) & (image < 255)
        assert np.array_equal(overlay[..., 2] > overlay[..., 0], defects)
        assert mask.any() == defects.any() and not mask[~defects].any()


def test_evaluation_scores_kinds_and_pixels_by_the_same_decision(run):
    test = region_kit.Pictures([*PICTURES.values()], kinds=[1, 1, 1, 1])
    figures = evaluate(run.path, test, min_area=64)
    # "clean" is labelled defective for its fixture alone. "small" is dropped, and no kind is dim.
    assert (figures["defective"], figures["misses"], figures["false_alarms"]) == (3, 1, 0)
    assert figures["by_kind"] == {
        "dim": {"count": 0, "misses": 0},
        "bright": {"count": 3, "misses": 1},
    }
    assert figures["kind_accuracy"] == 1 and figures["pixel_auroc"] > 0.999
    figures = evaluate(run.path, test)
    assert (figures["misses"], figures["kind_accuracy"]) == (0, pytest.approx(2 / 3))


def test_the_server_and_arrays_give_the_regions_of_predict(run, tmp_path):
    report = export(run.path, tmp_path, min_area=64)
    assert report["regions"] == {"most": 32, "kinds": ["dim", "bright"], "picture_size": [*SIZE]}
    files = [(run.folder / f"photos/{name}.png").read_bytes() for name in PICTURES]
    with serving_kit.server_thread(tmp_path) as url:
        _, answer = serving_kit.ask(
            url, "/v1/models/Patches:predict", {"inputs": list(map(serving_kit.b64, files))}
        )
    arrays = predict(run.path, list(PICTURES.values()), min_area=64)
    wanted = {name: REGIONS[name] for name in ("two", "narrow")}
    assert exported_regions(answer["outputs"], PICTURES) == wanted
    assert exported_regions(arrays, PICTURES) == wanted
    np.testing.assert_allclose(answer["outputs"]["mask"], arrays["mask"], atol=1e-5)
    assert arrays["mask"][3, :, -1].max() > 0.9 > arrays["mask"][3, :, :8].max()  # No mirror.


def test_an_export_runs_with_the_convolutions_of_an_older_cpu(run, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_is_slow_on_one_image", lambda _: True)
    assert export(run.path, tmp_path)["difference"] < 1e-4


def onnx_inputs(run, image):
    """As from a client that resizes pictures itself."""
    if run.is_tiled:
        return {"image": image[None, ..., None]}
    resized = resize_image(image, covered_size(image.shape, (64, 128), 0.5))
    tensor = mirror_to(resized, (64, 128))[None, ..., None]
    return {"image": tensor, "original_size": np.int32([image.shape])}


@pytest.mark.slow
def test_onnx_runtime_and_openvino_give_the_regions_of_predict(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("tf2onnx")
    path = export(run.path, tmp_path, format="onnx")["path"] + "/model.onnx"
    session = onnxruntime.InferenceSession(path)
    assert [each.name for each in session.get_inputs()] == ["image"]
    names = [each.name for each in session.get_outputs()]
    for name, image in PICTURES.items():
        outputs = dict(zip(names, session.run(None, onnx_inputs(run, image)), strict=True))
        assert exported_regions(outputs, [name]).get(name) == REGIONS.get(name)

    if find_spec("openvino") is None:  # Not imported here, since that alone would send telemetry.
        pytest.skip("OpenVINO is not installed")
    np.savez(tmp_path / "in.npz", image=PICTURES["two"][None, ..., None])
    client = Path(region_kit.__file__).with_name("openvino_client.py")
    files = [path, tmp_path / "in.npz", tmp_path / "out.npz"]
    subprocess.run([sys.executable, client, *files], env={"HOME": tmp_path}, check=True)
    assert exported_regions(np.load(files[2]), ["two"])["two"] == REGIONS["two"]
    assert not (tmp_path / "intel").exists()  # Where telemetry that is on keeps its client's id.


def test_a_threshold_by_hand_holds_everywhere_and_can_be_taken_back(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels, data = range(100, 240, 20), region_kit.dataset((16, 16))
    fading = [picture((16, 16), (4, 4, 4, 4, level)) for level in levels]
    files = [str(kit.save(Path(f"{n}.png"), image)) for n, image in enumerate(fading)]
    kit.trained(Patches, "run", data, threshold=190 / 255)
    figures = evaluate("run", region_kit.Pictures(fading))
    assert (figures["threshold_source"], figures["misses"]) == ("by hand", 1)

    capfd.readouterr()
    assert main(["predict", *files, "--model_dir=run", "--threshold=0.43", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["verdicts"] == {"defective": 6, "good": 1}
    assert listed_regions("predictions")["1"] == [("dim", 4, 4, 4, 4, 16)]  # Its map is below 0.5.
    outputs = predict("run", fading, threshold=0.6)  # By the ops of an export.
    assert outputs["verdict"].tolist() == [level > 153 for level in levels]

    kit.trained(Patches, "run", data, threshold="none")
    unset = kit.trained(Patches, "unset", data)
    assert evaluate("run", data)["threshold"] == evaluate(unset, data)["threshold"] < DIM / 255


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (kit.Shades, {"min_area": 5}, "--min_area applies only to models that detect defects"),
        (kit.Regions, {"scale": 0.5}, "--scale does not apply"),
        (Patches, {"tile": 64, "image_size": 32}, "Leave out --image_size"),
        (Patches, {"tile": 8}, "from 64 to 4096"),
        (Patches, {"roi": np.zeros((16, 8), np.uint8)}, "all black"),
        (Patches, {"roi": np.ones((8, 16), np.uint8)}, "another shape"),
        (Patches, {"roi": "absent.png"}, "absent.png"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, settings, words, tmp_path):
    if isinstance(settings.get("roi"), np.ndarray):
        settings = {"roi": kit.save(tmp_path / "roi.png", settings["roi"])}
    with pytest.raises(UserError, match=words):
        kit.trained(model, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_with_its_own_roi_and_refuses_another(run, tmp_path):
    data = region_kit.dataset(SIZE)
    assert train(Patches, data, model_dir=run.path)["stages"]["train"]["step"] == 1
    other = kit.save(tmp_path / "other.png", np.full(SIZE, 255, np.uint8))
    with pytest.raises(UserError, match="the roi mask: was"):
        train(Patches, data, model_dir=run.path, roi=other)


def test_a_kind_that_the_run_has_not_learnt_has_its_row(tmp_path):
    def write(folder, kinds, shift):
        for number in range(6 * len(kinds)):
            kind = kinds[number % len(kinds)]
            level = {"good": 30, "pit": DIM, "dent": BRIGHT, "stain": 40}[kind]
            image = picture((32, 32), (number, shift, 6, 6, level))
            kit.save(folder / f"{kind}/{number}.png", image)
        return folder

    run = kit.trained(
        kit.Spots, tmp_path / "run", write(tmp_path / "a", ["good", "pit", "dent"], 2)
    )
    found = evaluate(run, write(tmp_path / "b", ["good", "pit", "stain"], 20))["by_kind"]
    counts = {name: (row["count"], row["misses"]) for name, row in found.items()}
    assert counts == {"dent": (0, 0), "pit": (6, 0), "stain": (6, 6)}
