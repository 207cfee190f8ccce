import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.data.making import picture, write_folder
from towers.data.adapters.unlabelled import list_images
from towers.data.io import storage
from towers.errors import UserError
from towers.inference.prediction_folder import (
    DEFECTS,
    PREDICTIONS,
    PredictionFolder,
    is_earlier_output,
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at_once(path, count):
    """Commands that all find the folder free. Gives the folder of each, or its error."""
    folders, start = [PredictionFolder(path, []) for _ in range(count)], threading.Barrier(count)

    def write(number):
        start.wait()
        try:
            with folders[number].table(PREDICTIONS) as add_row:
                add_row({"command": number})
        except UserError as error:
            return error
        return folders[number].path

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(write, range(count)))


def rows_in(folder):
    return storage.read_bytes(f"{folder}/{PREDICTIONS}").decode().split()[1:]


def check_that_one_command_gets(path):
    ends = at_once(path, 3)
    assert rows_in(path) == [str(ends.index(path))]
    assert sum("Use another --output_dir" in str(end) for end in ends) == 2
    assert storage.children(path) == [PREDICTIONS]


def test_commands_at_once_get_a_folder_each():
    assert [rows_in(folder) for folder in at_once(None, 4)] == [["0"], ["1"], ["2"], ["3"]]


def test_a_named_folder_goes_to_one_command():
    check_that_one_command_gets("new/today")


@pytest.mark.slow
def test_a_named_folder_in_a_bucket_goes_to_one_command():
    from tests.bucket_kit import BUCKET, bucket

    with bucket():
        check_that_one_command_gets(f"{BUCKET}/today")


def test_a_command_that_finishes_first_is_not_overwritten():
    late = PredictionFolder("out", [])
    at_once("out", 1)
    with pytest.raises(UserError, match="exists already"), late.table(PREDICTIONS):
        pass
    assert (storage.children("out"), rows_in("out")) == ([PREDICTIONS], ["0"])


@pytest.mark.parametrize("path", [None, "mine", "mine/new/deeper"])
def test_a_command_that_fails_without_a_result_leaves_nothing(path):
    Path("mine").mkdir()
    folder = PredictionFolder(path, [])
    with pytest.raises(KeyboardInterrupt), folder.table(PREDICTIONS), folder.table(DEFECTS, ["x"]):
        raise KeyboardInterrupt
    assert list(Path().rglob("*")) == [Path("mine")]


@pytest.mark.parametrize("path", ["line", "line/out"])
def test_the_pictures_of_an_unfinished_command_are_passed_over(path):
    write_folder(Path("line"), {"a.png": picture(0), "deep/overlays/b.png": picture(1)})
    files = list_images(["line"])
    folder = PredictionFolder(path, files)
    with folder.table(PREDICTIONS):
        for file in files:
            folder.add_pictures(file, np.zeros((4, 4), np.uint8), file.read())
        for copy in ("killed", "again"):
            shutil.copytree("line", copy)
    listed = list_images(["killed", "again", shutil.make_archive("packed", "zip", "killed")])
    kept = [Path(file.path).name for file in listed if not is_earlier_output(file)]
    assert kept == ["a.png", "b.png"] * 3
