"""Every way to a verdict gives the same scores and regions, for each built-in defect model."""

import csv
import functools
from pathlib import Path

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests import serving_kit
from tests.models import timm_layouts
from tests.region_kit import COLUMNS, listed_regions
from towers.exporting.in_openvino import load_openvino
from towers.internals import cpu

SIZES = [(96, 128), (104, 128), (96, 136)]
FRAMINGS = {
    "plain": {"scale": 0.75},
    "tiles, region and range": {"tile": (64, 96), "roi": "roi.png", "value_range": (0, 4095)},
}


def photo(seed, depth, is_marked):
    rng = np.random.default_rng(seed)
    image, (y, x) = rng.normal(0.5, 0.02, SIZES[seed % 3]), rng.integers(20, 60, 2)
    mask = np.zeros(image.shape, np.uint8)
    mask[y : y + 12, x : x + 16] = 255 * is_marked
    image = np.where(mask, image * 0.8, image)
    return (image * (2**depth - 1)).astype(np.uint8 if depth == 8 else np.uint16), mask


def made_run(model, settings):
    settings = settings | {"data_dir": "parts", "threshold": 0.0, "min_area": 8}
    if model == "segdecnet":  # Drawn weights have every layer play a part.
        settings |= {"scale": 1.25} if "scale" in settings else {}  # The others shrink.
        return serving_kit.drawn_run("run", model, set={"width": 2, "features": 4}, **settings)
    settings |= {"pretrained": timm_layouts.resnet_file(Path()), "val_fraction": 0}
    own = {"set": {"memory": 100}} if model == "patchcore" else {"stage": "seg", "train_steps": 30}
    name = model.replace("pretrained", "segdecnet")
    return towers.train(name, model_dir="run", **settings, **own)["model_dir"]


def findings(outputs):
    """Each picture's score, and its regions' boxes and areas."""
    boxes = np.stack([outputs[f"region_{name}"] for name in COLUMNS], -1)
    assert np.array_equal(outputs["region_count"], outputs["region_total"])
    return [
        (score, each[:count].tolist())
        for score, each, count in zip(outputs["score"], boxes, outputs["region_count"], strict=True)
    ]


def from_files(run):
    towers.predict(run, "new", output_dir="out", num_gpus=2)
    with open("out/predictions.csv", encoding="utf-8-sig") as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    regions = listed_regions("out")
    return [(s, [list(box[1:]) for box in regions.get(str(n), ())]) for n, s in enumerate(scores)]


def from_the_server(export_dir):
    files = [serving_kit.b64(path.read_bytes()) for path in sorted(Path("new").iterdir())]
    with serving_kit.server_thread(export_dir, name="parts") as url:
        _, answer = serving_kit.ask(url, "/v1/models/parts:predict", {"inputs": files})
    return findings(answer["outputs"])


def from_onnx(version, frames, in_openvino=False):
    path = f"{version}/model.onnx"
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names, run = [out.name for out in session.get_outputs()], functools.partial(session.run, None)
    if in_openvino:
        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = load_openvino(in_bfloat16=False).compile_model(path, "CPU", exact)
        run = lambda inputs: compiled(inputs).to_tuple()  # noqa: E731
    dtype = np.uint8 if frames[0].dtype == np.uint8 else np.float32
    each = (run({"image": frame[None, ..., None].astype(dtype)}) for frame in frames)
    return [findings(dict(zip(names, outputs, strict=True)))[0] for outputs in each]


@pytest.mark.slow
@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("model", ["segdecnet", "pretrained", "patchcore"])
def test_predict_load_both_exports_and_the_server_agree(model, framing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    depth = 12 if "value_range" in FRAMINGS[framing] else 8
    for n in range(12):
        image, mask = photo(n, depth, is_marked=n % 2)
        kit.save(Path(f"parts/{('good', 'defect')[n % 2]}/{n}.png"), image)
        kit.save(Path(f"parts/masks/{n}.png"), mask)
    kit.save(Path("roi.png"), np.pad(np.full((80, 112), 255, np.uint8), 8))
    frames = [photo(20 + n, depth, is_marked=True)[0] for n in range(3)]
    for n, frame in enumerate(frames):
        kit.save(Path(f"new/{n}.png"), frame)

    run = made_run(model, FRAMINGS[framing])
    towers.export(run, "saved", force=True)
    wanted = from_files(run)
    assert len({score for score, _ in wanted}) == 3 and any(regions for _, regions in wanted)
    version = towers.export(run, "onnx", format="onnx", force=True)["path"]
    with towers.load(run) as loaded_run, towers.load("saved") as loaded_export:
        ways = {
            "run": findings(loaded_run.predict(frames)),
            "export": findings(loaded_export.predict(frames)),
            "server": from_the_server("saved"),
            "onnx": from_onnx(version, frames),
            "onnx, in bare openvino": from_onnx(version, frames, in_openvino=True),
            "onnx, served": from_the_server("onnx"),
            "openvino": findings(towers.load("onnx", runtime="openvino").predict(frames)),
        }
    for way, found in ways.items():
        for (score, regions), (wanted_score, wanted_regions) in zip(found, wanted, strict=True):
            assert score == pytest.approx(wanted_score, abs=1e-4), way
            # A cell that lies at the cut may round either way, and so may the order of two peaks.
            assert len(regions) == len(wanted_regions), way
            np.testing.assert_allclose(
                sorted(regions), sorted(wanted_regions), 0.02, 4, err_msg=way
            )


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """A memory on both families of backbone."""
    folder = tmp_path_factory.mktemp("joined")
    for n in range(12):
        kit.save(folder / f"parts/train/good/{n}.png", photo(n, 8, is_marked=False)[0])
    for n in range(6):  # Noise alone scores much alike, and its scores would barely correlate.
        kit.save(
            folder / f"parts/val/{('good', 'defect')[n % 2]}/{n}.png", photo(60 + n, 8, n % 2)[0]
        )
    settings = {"pretrained": timm_layouts.joined_files(folder), "set": {"memory": 100}}
    towers.train("patchcore", folder / "parts", model_dir=folder / "run", scale=0.75, **settings)
    return folder / "run"


@pytest.mark.slow
def test_a_transformer_runs_in_both_runtimes_at_any_size(joined, tmp_path):
    towers.export(joined, tmp_path, format="onnx")
    marked = photo(20, 8, is_marked=True)[0]
    frames = [marked, marked[:70, :], marked[:80, :104]]  # The last has the input's very size.
    wanted = towers.load(joined).predict(frames)
    assert towers.load(joined)._job.facts.image_size == (80, 104)
    for runtime in ("onnxruntime", "openvino"):
        found = towers.load(tmp_path, runtime=runtime).predict(frames)
        np.testing.assert_allclose(found["score"], wanted["score"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_bfloat16_is_tried_on_the_validation_pictures(joined, tmp_path, monkeypatch):
    export = functools.partial(towers.export, joined, tmp_path, format="onnx", precision="bfloat16")
    if not (rounds := cpu.has_bfloat16()):
        with pytest.raises(towers.UserError, match="no bfloat16"):
            export()
        # OpenVINO then emulates it or stays in float32, which tests all but the rounding.
        monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    least = 0 if rounds else -1
    others = {"image": np.stack([photo(50, 8, n)[0] for n in range(2)]), "label": np.arange(2)}
    with pytest.raises(towers.UserError, match="not the run's validation pictures"):
        export(data=others)
    written, frames = export(), [photo(30 + n, 8, is_marked=n % 2)[0] for n in range(4)]
    assert "of 18 validation verdicts change" in " ".join(written["notes"])
    exact, found = towers.load(joined).predict(frames), towers.load(tmp_path).predict(frames)
    assert least < np.abs(found["score"] - exact["score"]).max() < 0.05
    assert (found["verdict"] == (found["score"] >= written["calibration"]["threshold"])).all()
    if rounds:
        assert written["calibration"]["threshold"] != towers.evaluate(joined)["threshold"]
    stored = towers.export(joined, tmp_path / "exact")["validation_scores"]["good"]
    assert least < abs(written["validation_scores"]["good"][0] - stored[0]) < 0.05
    with pytest.raises(towers.UserError, match="takes openvino"):
        towers.load(tmp_path, runtime="onnxruntime")
    unmet = 1.0 if rounds else 1.01  # Scores in float32 may correlate perfectly.
    monkeypatch.setattr("towers.exporting.reduced_precision._LEAST_CORRELATION", unmet)
    with pytest.raises(towers.TrainingError, match="no version was written"):
        export()
    assert [path.name for path in tmp_path.glob("[0-9]*")] == ["1"]
