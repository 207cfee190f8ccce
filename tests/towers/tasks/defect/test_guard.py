"""A frame that cannot be judged is never called good, by any way of scoring."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import towers
from benchmarks.camera_faults import FAULTS, HARMLESS, changed
from tests import inspection_kit as kit
from tests import serving_kit
from tests.line_kit import SIDE, DarkSpots, part, write_parts
from towers.data.io.images import encode_png
from towers.exporting.saved_model import LoadedModel
from towers.tasks.defect.guard.limits import CAUSES

GOOD, DEFECT = part(100)[0], part(101, True)[0]
FAULTY = {name: changed(GOOD, fault) for name, fault in FAULTS.items()}
FRAMES = np.stack([GOOD, DEFECT, *FAULTY.values()])
USABLE = [True, True, *[False] * len(FAULTY)]


def trained(folder, **settings):
    return kit.trained(DarkSpots, folder / "run", write_parts(folder / "parts"), **settings)


def files(frames):
    return {"image_bytes": np.array([encode_png(frame) for frame in frames], object)}


def assert_guarded(outputs):
    assert outputs["usable"].tolist() == USABLE
    assert outputs["verdict"].tolist() == [False, *[True] * (len(FRAMES) - 1)]
    assert ((outputs["unusable_cause"] == 0) == USABLE).all()
    assert not outputs["region_count"][2:].any()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("guard"))


@pytest.fixture(scope="module")
def export(run):
    return Path(towers.export(run, Path(run).with_name("export"))["path"])


def test_each_fault_of_the_camera_is_rejected_with_its_cause(run):
    assert_guarded(outputs := towers.predict(run, FRAMES))
    causes = dict(zip(FAULTY, np.array(CAUSES)[outputs["unusable_cause"][2:]], strict=True))
    words = {
        "lamp off": "dark",
        "white": "bright",
        "out of focus": "blurred",
        "a tenth lost": "lost",
    }
    assert [word in causes[name] for name, word in words.items()] == [True] * len(words), causes


def test_what_a_line_does_every_day_stays_usable(run):
    parts = (part(seed, seed % 2)[0] for seed in range(200, 220))
    frames = [changed(image, change) for image in parts for change in HARMLESS.values()]
    assert towers.predict(run, frames)["usable"].all()


def test_predict_gives_the_cause_in_place_of_a_verdict(run, tmp_path):
    frames = {"a": GOOD, "b": FAULTY["lamp off"], "c": np.full((1, 1), 120, np.uint8)}
    paths = [kit.save(tmp_path / f"{name}.png", frame) for name, frame in frames.items()]
    assert len(towers.predict(run, paths, output_dir=tmp_path / "out")["failed"]) == 2
    with open(tmp_path / "out/predictions.csv", encoding="utf-8-sig") as table:
        good, dark, dot = csv.DictReader(table)
    assert [row["verdict"] for row in (good, dark, dot)] == ["good", "", ""]
    assert "not usable, since it is too dark" in dark["error"] and "not usable" in dot["error"]


def test_evaluate_counts_it_as_flagged(run, tmp_path):
    write_parts(tmp_path, 8, first=300)
    kit.save(tmp_path / "good/dead_lamp.png", FAULTY["black"])
    kit.save(tmp_path / "defect/blurred.png", FAULTY["far out of focus"])
    figures = towers.evaluate(run, tmp_path)
    assert [figures[name] for name in ("unusable", "false_alarms", "misses")] == [2, 1, 0]
    assert any("too dark: good/dead_lamp.png" in note for note in figures["notes"])


def test_a_saved_model_and_its_server_reject_it(export):
    model = LoadedModel(export)
    assert_guarded(model.run("serving_default", files(FRAMES)))
    assert_guarded(model.run("tensor", {"image": FRAMES}))
    with serving_kit.server_thread(export.parent, name="net") as url:
        request = serving_kit.instances(encode_png(FAULTY["black"]))
        [answer] = serving_kit.ask(url, "/v1/models/net:predict", request)[1]["predictions"]
        causes = serving_kit.ask(url, "/about")[1]["unusable_causes"]
    assert answer["verdict"] and not answer["usable"] and "dark" in causes[answer["unusable_cause"]]


def test_onnx_rejects_it(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = Path(towers.export(run, tmp_path, format="onnx")["path"], "model.onnx")
    session = onnxruntime.InferenceSession(path)
    sizes = np.full((len(FRAMES), 2), SIDE, np.int32)
    values = session.run(None, {"image": FRAMES, "original_size": sizes})
    assert_guarded({one.name: v for one, v in zip(session.get_outputs(), values, strict=True)})
    causes = json.loads(session.get_modelmeta().custom_metadata_map["unusable_causes"])
    assert causes == list(CAUSES)


def test_tiles_are_guarded_as_one_frame(tmp_path):
    run = kit.trained(
        kit.Spots, tmp_path / "run", write_parts(tmp_path / "parts", 20), tile="64x64"
    )
    export = LoadedModel(Path(towers.export(run, tmp_path / "export", force=True)["path"]))
    for outputs in (towers.predict(run, FRAMES), export.run("serving_default", files(FRAMES))):
        assert outputs["usable"].tolist() == USABLE


def test_what_lies_outside_the_region_of_interest_does_not_count(tmp_path):
    inside = np.pad(np.full((SIDE - 32,) * 2, 255, np.uint8), 16)
    run = trained(tmp_path, roi=kit.save(tmp_path / "roi.png", inside))
    frames = np.stack([GOOD * (inside[..., None] > 0), FAULTY["lamp at a third"]])
    export = LoadedModel(Path(towers.export(run, tmp_path / "export")["path"]))
    for outputs in (towers.predict(run, frames), export.run("serving_default", files(frames))):
        assert outputs["usable"].tolist() == [True, False]


def test_a_deep_camera_is_guarded_too(tmp_path):
    def deep(image):
        return image.astype(np.uint16) * 16

    run = kit.trained(DarkSpots, tmp_path / "run", write_parts(tmp_path / "parts", change=deep))
    export = LoadedModel(Path(towers.export(run, tmp_path / "export")["path"]))
    assert_guarded(export.run("serving_default", files(map(deep, FRAMES))))


def test_a_dead_frame_in_the_training_data_does_not_teach_that_it_is_usable(tmp_path):
    parts = write_parts(tmp_path / "parts")
    for number in range(3):
        kit.save(parts / f"good/dead{number}.png", changed(GOOD, FAULTS["lamp off"], number))
    assert_guarded(towers.predict(kit.trained(DarkSpots, tmp_path / "run", parts), FRAMES))


class Unscored(DarkSpots):
    def predict(self, grey, batch):
        found = super().predict(grey, batch)
        return found | {"score": tf.where(found["score"] > 0.6, np.nan, found["score"])}


def test_a_frame_without_a_score_is_not_good(tmp_path):
    run = kit.trained(Unscored, tmp_path / "run", write_parts(tmp_path / "parts"), val_fraction=0)
    outputs = towers.predict(run, FRAMES[:2])
    assert outputs["usable"].tolist() == [True, False] and outputs["verdict"][1]
