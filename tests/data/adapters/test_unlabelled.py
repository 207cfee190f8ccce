import numpy as np
import pytest

from tests.data.making import mask_file, picture, pixels, write_folder, write_zip
from towers.data.adapters.unlabelled import list_images
from towers.errors import UserError


def test_files_folders_and_zips_get_distinct_names(tmp_path):
    files = {"a.jpg": picture(0), "a.png": picture(1), "s/b.png": picture(2), "notes.txt": ""}
    folder = write_folder(tmp_path / "d", files | {"s/b_mask.png": mask_file()})
    zipped = write_zip(tmp_path / "d.zip", {"wrap/A.jpg": picture(3)})
    write_folder(tmp_path, {"scan": picture(4)})
    images = list_images([folder, zipped, tmp_path / "scan", f"{folder}/a.jpg"])
    assert [image.name for image in images] == ["a.jpg", "a.png", "s/b.png", "A (2).jpg", "scan"]
    np.testing.assert_array_equal([image.read() for image in images], [pixels(i) for i in range(5)])


def test_a_bad_file_fails_alone_and_only_when_read(tmp_path):
    bad, good = list_images([write_folder(tmp_path, {"a.png": b"", "b.png": picture(0)})])
    assert good.read().shape == (12, 10, 3)
    with pytest.raises(UserError, match=r"a\.png: not an image"):
        bad.read()


@pytest.mark.parametrize(("name", "message"), [("", "holds no images"), ("x", "does not exist")])
def test_wrong_paths(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        list_images([tmp_path / name])


def test_no_photo_is_passed_over_for_its_name_or_format(tmp_path):
    files = {"1.png": picture(0), "1_label.png": picture(1), "line.mp4": b"?", "phone.heic": b"?"}
    assert [image.name for image in list_images([write_folder(tmp_path, files)])] == list(files)
