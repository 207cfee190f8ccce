"""Comparing runs on the same pictures, and fitting a threshold again."""

import csv
import json
import shutil

import pytest
from scipy import stats

import towers
from tests import inspection_kit as kit
from tests.line_kit import DarkSpots, write_parts
from towers import UserError
from towers.cli.main import main
from towers.inference.same_pictures import sign_test
from towers.runs.folder import RunFolder


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """The run "blind" flags nothing. "grown" holds the old pictures and 32 new ones."""
    root = tmp_path_factory.mktemp("line")
    for name, settings in {"blind": {"threshold": 2}, "sound": {}, "other": {"seed": 1}}.items():
        towers.train(DarkSpots, write_parts(root / "parts"), model_dir=root / name, **settings)
    write_parts(root / "new", 32, first=100)
    write_parts(write_parts(root / "grown"), 32, first=100)
    return root


@pytest.fixture
def run(line, tmp_path):
    return shutil.copytree(line / "sound", tmp_path / "run")


def test_the_sign_test_is_the_exact_binomial_one():
    for one, other in [(0, 5), (6, 0), (3, 9), (4, 4), (700, 600)]:
        assert sign_test(one, other) == pytest.approx(stats.binomtest(one, one + other).pvalue)
    assert sign_test(0, 0) == 1


def test_compare_gives_errors_by_kind_changed_verdicts_and_their_chance(line, capsys):
    runs, table = [str(line / "blind"), str(line / "sound")], line / "table.csv"
    result = towers.compare(*runs, data_dir=line / "new", csv=table)
    assert result["samples"] == 32 and result["errors"] == {"misses: defect": [8, 0]}
    [other] = result["against_first"]
    assert [one["sample"] for one in other["changed"]] == [
        f"defect/{n}.png" for n in range(100, 132, 4)
    ]
    assert all(
        one["is_right"] and one["verdicts"] == ["good", "defective"] for one in other["changed"]
    )
    assert (other["conclusion"], other["p_value"]) == ("better", 2 / 2**8)
    rows = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert [(row["run"], row["misses"]) for row in rows] == [(runs[0], "8"), (runs[1], "0")]

    assert main(["compare", *runs[::-1], "--data_dir", str(line / "new")]) == 0
    printed = capsys.readouterr().out
    assert "WRONG  defect/100.png: defective -> good" in printed
    assert "It is worse by more than chance (p = 0.0078)" in printed


def test_compare_leaves_out_what_either_run_has_seen(line):
    tested = [
        {row.sample for row in RunFolder(str(line / name)).split() if row.split == "test"}
        for name in ("sound", "other")
    ]
    result = towers.compare(line / "sound", line / "other", data_dir=line / "grown")
    assert result["samples"] == 32 + len(tested[0] & tested[1]) < 32 + len(tested[0])
    assert result["against_first"][0]["conclusion"] == "undecided"
    assert any(note.startswith("Left out") for note in result["notes"])


def test_test_splits_are_compared_only_on_the_same_pictures(line):
    assert towers.compare(line / "blind", line / "sound", split="test")["samples"] == 8
    with pytest.raises(UserError, match="test pictures are the same in all runs"):
        towers.compare(line / "sound", line / "other", split="test")
    with pytest.raises(UserError, match="without --split"):
        towers.compare(line / "sound", split="test", data_dir=line / "new")


def test_calibrate_sets_the_threshold_for_every_command_and_keeps_the_old_one(line, run, capsys):
    before, weights = RunFolder(str(run)).checkpoints.load(best=True)
    command = f"calibrate --model_dir {run} --data_dir {line}/grown --false_alarm_rate 0.25 --json"
    assert main(command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    validated = sum(row.split == "val" for row in RunFolder(str(run)).split())
    assert result["samples"] == 32 + validated and result["calibrated_on"] == "grown"
    assert 4 <= result["false_alarms"] <= 7 and result["before"]["false_alarms"] == 0
    assert result["earlier_thresholds"] == [before.record.calibration["threshold"]]
    after, now = RunFolder(str(run)).checkpoints.load(best=True)
    assert after.record.earlier_calibrations == [before.record.calibration]
    assert all((now[name] == value).all() for name, value in weights.items())

    towers.train(DarkSpots, line / "parts", model_dir=run)  # A finished run stays as it is.
    assert towers.evaluate(run)["threshold"] == result["threshold"]
    assert towers.export(run, run / "v")["calibration"]["threshold"] == result["threshold"]
    with pytest.raises(UserError, match="saw all 32"):
        towers.evaluate(run, line / "new")

    again = towers.calibrate(run, line / "new", target_recall=0.5)
    assert again["earlier_thresholds"][1] == result["threshold"] < again["threshold"]
    towers.train(DarkSpots, line / "parts", model_dir=run, false_alarm_rate=0.1)
    record = RunFolder(str(run)).checkpoints.load(best=True)[0].record
    assert record.earlier_calibrations[2]["threshold"] == again["threshold"]


def test_calibrate_refuses_what_cannot_fit_a_threshold_and_changes_nothing(line, run, tmp_path):
    good = tmp_path / "only/good"
    shutil.copytree(line / "new/good", good)
    stored = {path: path.read_bytes() for path in run.rglob("*.json")}
    for folder, data, aim, words in [
        (run, good.parent, {}, "give --false_alarm_rate"),
        (run, good.parent, {"target_recall": 0.9}, "both defective and usable"),
        (run, None, {}, "with --data_dir"),
        (line / "blind", line / "new", {}, "--threshold none"),
        (kit.trained(kit.Shades, tmp_path / "classes"), line / "new", {}, "has no threshold"),
    ]:
        with pytest.raises(UserError, match=words):
            towers.calibrate(folder, data, **aim)
    assert {path: path.read_bytes() for path in run.rglob("*.json")} == stored
    assert towers.calibrate(run, good.parent, false_alarm_rate=0.1)["samples"] == 24


def test_defects_among_the_good_pictures_cannot_blind_a_model(line, run, tmp_path):
    for kind in ("good", "defect"):
        shutil.copytree(line / "new" / kind, tmp_path / "unsorted/good", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"(?s)is not stored.*score as defects"):
        towers.calibrate(run, tmp_path / "unsorted", false_alarm_rate=0.02)


def test_a_run_that_misses_more_is_never_called_better(line, tmp_path):
    towers.train(DarkSpots, line / "parts", model_dir=tmp_path / "eager", threshold=0)
    [other] = towers.compare(tmp_path / "eager", line / "blind", data_dir=line / "new")[
        "against_first"
    ]
    assert (other["conclusion"], other["more_misses"]) == ("mixed", 8)
