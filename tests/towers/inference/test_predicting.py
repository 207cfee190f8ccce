import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests import inspection_kit as kit
from tests.inspection_kit import load, save, spotted
from tests.tiny_models import Offset, SmallSegDecNet
from towers import UserError
from towers.api import predict, train
from towers.cli.main import main
from towers.data.adapters.indexed import IndexedSource
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.guard.limits import CAUSE


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    return kit.trained(kit.Spots, tmp_path_factory.mktemp("spots"), **of_all_sizes())


def of_all_sizes():
    """Training data among whose sizes the photos lie."""
    sizes, peaks = [kit.SIZE, (64, 48)] * 2, [0, 250, 10, 240]
    samples = [
        {"image": spotted(peak, size), "mask": spotted(peak > 99, size), "label": int(peak > 99)}
        for peak, size in zip(peaks, sizes, strict=True)
    ]
    return {"data": kit.dataset(train=IndexedSource(samples)), "image_size": kit.SIZE}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("photos/a.png"), spotted(255, (64, 32)))
    save(Path("photos/deep/b.bmp"), np.dstack([spotted(51, (37, 51))] * 3))


def rows_of(folder):
    with open(Path(folder, "predictions.csv"), encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def test_verdicts_use_the_stored_threshold_and_pictures_have_the_original_size(spots):
    save(Path("photos/c.png"), spotted(115))  # Between the stored threshold and the default.
    summary = predict(spots, "photos", num_gpus=2, batch_size=2)
    assert summary["verdicts"] == {"defective": 2, "good": 1} and not summary["failed"]
    a, c, b = rows_of("predictions").values()
    assert [float(row["score"]) for row in (a, b, c)] == pytest.approx([1, 0.2, 115 / 255])
    assert (c["verdict"], float(c["threshold"])) == ("defective", pytest.approx(0.321, abs=1e-3))
    assert float(a["defect_share"]) == 0.25
    assert (load(Path("predictions", a["mask"])) != spotted(255, (64, 32))).sum() <= 3  # A corner.
    assert load(Path("predictions", b["mask"])).shape == (37, 51)
    overlay = load(Path("predictions", b["overlay"]))
    assert np.array_equal(overlay, load("photos/deep/b.bmp"))  # A good picture has no red.


def test_unreadable_files_are_reported_and_the_rest_are_scored(spots, capfd):
    Path("photos/0.png").write_bytes(Path("photos/a.png").read_bytes()[:60])
    Path("photos/empty.jpg").touch()
    assert main(["predict", "--data_dir", "photos", "--model_dir", spots, "--json"]) == 1
    out, err = capfd.readouterr()
    summary, rows = json.loads(out), rows_of("predictions")
    assert [each["file"] for each in summary["failed"]] == ["photos/0.png", "photos/empty.jpg"]
    assert summary["samples"] == 2 and "photos/0.png" in err
    assert [row["verdict"] for row in rows.values()] == ["", "defective", "good", ""]
    assert "truncated" in rows["photos/0.png"]["error"]
    assert not Path("predictions/masks/0.png").exists()


def test_names_are_safe_in_a_spreadsheet_and_never_share_a_picture(spots):
    names = ["=1+1.png", "@sum.png", '裂纹, "é".png', "a.bmp", "A.png"]
    predict(spots, [save(Path(name), spotted(200)) for name in names])
    rows = rows_of("predictions")
    assert list(rows) == ["'=1+1.png", "'@sum.png", *names[2:]]
    assert Path("predictions/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert len({row["mask"].casefold() for row in rows.values()}) == 5
    assert all(Path("predictions", row["overlay"]).exists() for row in rows.values())


def test_nothing_is_overwritten_and_earlier_pictures_are_not_scored(spots, capfd):
    command = ["predict", ".", "--model_dir", spots]
    assert main(command) == main(command) == 0
    assert list(rows_of("predictions-2")) == ["./photos/a.png", "./photos/deep/b.bmp"]
    Path("photos/masks").mkdir()
    for taken in ("predictions", "photos", "photos/a.png"):
        assert main([*command, "--output_dir", taken]) == 2
        assert "--output_dir" in capfd.readouterr().err
    assert main(["predict", "--model_dir", spots]) == 2
    assert "Name the images" in capfd.readouterr().err


def test_an_output_that_is_nan_is_not_passed_as_good():
    class Broken(kit.Spots):
        def predict(self, grey, batch):
            found = super().predict(grey, batch)
            return found | {"score": (found["score"] - 0.5) ** 0.5}

    summary = predict(kit.trained(Broken, "run", **of_all_sizes()), "photos", model=Broken)
    assert summary["verdicts"] == {"defective": 1} and "no score" in summary["failed"][0]["error"]


@pytest.mark.slow
def test_segdecnet_scores_an_image_alike_alone_in_a_batch_and_on_any_towers():
    train(SmallSegDecNet, model_dir="run", stage="joint", train_steps=1, batch_size=3)
    rng = np.random.default_rng(0)
    for n in range(5):
        save(Path(f"noise/{n}.png"), rng.integers(0, 128, (96 - n % 2, 16), np.uint8))
    alone, shared = (
        rows_of(predict("run", "noise", **hardware)["output_dir"])
        for hardware in ({"batch_size": 1}, {"num_gpus": 2})
    )
    scores = [float(row["score"]) for row in alone.values()]
    assert len(set(scores)) == 5
    assert [float(row["score"]) for row in shared.values()] == pytest.approx(scores, rel=1e-4)
    assert load(Path("predictions/overlays/3.png")).shape == (95, 16, 3)


def test_classification_gives_a_class_and_its_probabilities():
    predict(kit.trained(kit.Shades, "run", kit.dataset(class_names=("-x", "bright"))), "photos")
    a, b = rows_of("predictions").values()
    assert (a["verdict"], b["verdict"], b["class_index"]) == ("bright", "'-x", "0")
    assert float(a["score"]) == float(a["probability_bright"]) == pytest.approx(1 / (1 + np.e**-1))
    assert {path.name for path in Path("predictions").iterdir()} == {
        "predictions.csv",
        "to_label.csv",
    }


def test_segmentation_gives_class_indices():
    predict(kit.trained(kit.Regions, "run"), "photos")
    row = rows_of("predictions")["photos/a.png"]
    assert (row["share_dark"], row["share_bright"]) == ("0.75", "0.25")
    assert (load(Path("predictions", row["mask"])) == spotted(1, (64, 32))).all()
    assert load(Path("predictions", row["overlay"])).shape == (64, 32, 3)


def test_a_users_task_gets_its_small_predictions_as_columns():
    predict(kit.trained(kit.Gauge, "run"), "photos/a.png")
    cells = {"peak": "1.0", "both_0": "1.0", "both_1": "-1.0", "error": ""}
    assert rows_of("predictions") == {"photos/a.png": {"file": "photos/a.png", **cells}}


def test_a_model_that_needs_more_than_images_is_refused():
    with pytest.raises(UserError, match=r"depends on \['gain'\]"):
        predict(kit.trained(kit.Gauge(reads_gain=True), "gauge"), "photos")
    train(Offset, Offset.samples([1, 2]), model_dir="offset", stage="first", val_fraction=0)
    with pytest.raises(UserError, match="takes no images"):
        predict("offset", "photos")
    assert not Path("predictions").exists()


def test_a_threshold_between_neighbouring_scores_parts_them():
    task, scores = DefectDetection(), np.float32([0.5, np.nextafter(np.float32(0.5), 1)])
    calibration = task.calibrate({"label": np.arange(2), "score": scores}, None)
    given = {"score": scores, "mask": np.zeros((2, 1, 1), "f"), "frame": np.ones((2, 4), "f")}
    decided = task.decide(given | {CAUSE: np.zeros(2, np.int32)}, calibration)
    assert decided["verdict"].numpy().tolist() == [False, True]
