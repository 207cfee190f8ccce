import os
import pickle
import subprocess
import sys
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from tests.data.making import picture, write_folder, write_zip
from towers.data.io import archives, storage
from towers.data.io import files as files_module
from towers.data.io.files import Files
from towers.errors import UserError

CONTENT = {"b/2.PNG": b"two", "a, b/é 1.jpg": b"one", "license_plate.jpg": b"3", "花/x.jpg": b"4"}
JUNK = ["__MACOSX/w/._a.jpg", ".DS_Store", "w/b/Thumbs.db", "LICENSE.txt", "w/.git/config"]


@pytest.mark.parametrize("write", [write_folder, write_zip])
def test_junk_and_a_wrapping_folder_are_passed_over(tmp_path, write):
    stored = {unicodedata.normalize("NFD", f"w/{name}"): data for name, data in CONTENT.items()}
    files = Files(write(tmp_path / "d.zip", stored | dict.fromkeys(JUNK, b"junk")))
    assert files.names == sorted(CONTENT)
    assert {name: files.read(name) for name in files.names} == CONTENT
    assert pickle.loads(pickle.dumps(files)).read("b/2.PNG") == b"two"


def test_the_listing_ignores_the_file_systems_order(tmp_path, monkeypatch):
    root, scandir = write_folder(tmp_path, CONTENT), os.scandir
    backwards = partial(sorted, key=lambda entry: entry.name, reverse=True)
    monkeypatch.setattr(os, "scandir", lambda path: nullcontext(backwards(scandir(path))))
    assert Files(root).names == sorted(CONTENT)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    root = write_folder(tmp_path / "d", {"a.jpg": b"a"})
    os.symlink(write_folder(tmp_path / "elsewhere", {"b.jpg": b"b"}), f"{root}/linked")
    os.symlink(root, f"{root}/loop")
    assert Files(root).names == ["a.jpg", "linked/b.jpg"]


def test_a_zip_is_read_from_many_threads(tmp_path):
    content = {f"{i}.bin": bytes([i]) * 20_000 for i in range(200)}
    files = Files(write_zip(tmp_path / "d.zip", content))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(files.read, content)) == list(content.values())


@pytest.mark.parametrize("encoding", ["utf-8", "gb2312"])
def test_unmarked_zip_names_are_decoded(tmp_path, encoding):
    raw = "玫瑰".encode(encoding)
    path = Path(write_zip(tmp_path / "d.zip", {"Q" * len(raw) + ".jpg": b"x"}))
    path.write_bytes(path.read_bytes().replace(b"Q" * len(raw), raw))
    assert Files(str(path)).names == ["玫瑰.jpg"]


@pytest.mark.parametrize("name", ["../a.jpg", "/a.jpg", "b/../../a.jpg", "..\\a.jpg", "C:/a.jpg"])
def test_an_entry_that_points_outside_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="points outside"):
        Files(write_zip(tmp_path / "d.zip", {name: b"x"})).read("a.jpg")


def test_a_link_in_a_zip_is_refused(tmp_path):
    link = zipfile.ZipInfo("a.jpg")
    link.external_attr = 0o120777 << 16
    with pytest.raises(UserError, match="is a link"):
        Files(write_zip(tmp_path / "d.zip", {link: b"b.jpg"})).read("a.jpg")


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_ARCHIVE_BYTES", "MAX_ARCHIVE_ENTRIES"])
def test_size_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archives if "ARCHIVE" in limit else files_module, limit, 2)
    with pytest.raises(UserError, match="past the limit"):
        Files(write_zip(tmp_path / "d.zip", CONTENT)).read("b/2.PNG")


def test_a_truncated_zip_is_named(tmp_path):
    path = Path(write_zip(tmp_path / "d.zip", CONTENT))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"d\.zip is not a whole zip"):
        Files(str(path))


@pytest.mark.parametrize(
    "written",
    ["b/2.PNG", ".\\b\\2.PNG", "B/2.png", "C:\\old\\b\\2.PNG", "/old/b/2.PNG", "w/b/2.PNG"],
)
def test_paths_as_lists_write_them(tmp_path, written):
    assert Files(write_folder(tmp_path / "w", CONTENT)).find(written) == "b/2.PNG"


def test_a_list_reaches_nothing_outside_the_root(tmp_path):
    write_folder(tmp_path, {"outside.jpg": b"x"})
    files = Files(write_folder(tmp_path / "w", CONTENT))
    assert files.find("../b/2.PNG", ["lists"]) == "b/2.PNG"
    for written in ("../outside.jpg", str(tmp_path / "outside.jpg")):
        with pytest.raises(UserError, match="not inside"):
            files.find(written)


def test_urls_go_through_tensorflow(tmp_path):
    zipped = Path(write_zip(tmp_path / "d.zip", CONTENT)).read_bytes()
    for name, data in {"d.zip": zipped, **{f"d/{n}": d for n, d in CONTENT.items()}}.items():
        storage.make_folder(os.path.dirname(f"ram://files/{name}"))
        with storage.open_file(f"ram://files/{name}", "wb") as file:
            file.write(data)
    for files in (Files("ram://files/d"), Files("ram://files/d.zip")):
        assert {name: files.read(name) for name in files.names} == CONTENT


def test_local_data_is_read_in_an_ascii_locale_without_tensorflow(tmp_path):
    root = write_folder(tmp_path, {"é.png": picture(0), "train.csv": "é.png,rose"})
    code = (
        "import sys; from towers.data.layouts import open_dataset;"
        "dataset = open_dataset(sys.argv[1], 'classification');"
        "print(ascii(dataset.train.names), 'tensorflow' in sys.modules)"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", code, root], cwd=Path(__file__).parents[3], env=os.environ | locale
    )
    assert output.split() == [rb"['\xe9.png']", b"False"]
