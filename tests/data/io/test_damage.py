"""Damage inside a file whose beginning and end are in order."""

import io
import re

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.data.making import encode, picture, pixels, write_folder
from towers.cli.main import main
from towers.data.io.images import (
    check_image,
    decode_first_picture,
    decode_pixels,
    inspect_image,
)
from towers.errors import UserError

END = b"\xff\xd9"
PHOTO = cv2.resize(pixels(0, (24, 24, 3)), (96, 96))
HALF_FLAT = np.vstack([PHOTO, np.zeros((960, 96, 3), np.uint8), PHOTO])[..., 0]


def sampled_3_by_1():
    """A whole JPEG with as many blocks of each kind, and a header that arranges them otherwise."""
    data = encode(np.dstack([PHOTO[..., 0]] * 3), "JPEG", keep_rgb=True, subsampling=0)
    at = data.index(b"\xff\xc0")
    header = data[at : at + 5] + bytes([0, 96, 0, 96, 3])
    return data[:at] + header + b"R\x31\0G\x31\0B\x31\0" + data[at + 19 :]


FORMS = {
    "plain": encode(PHOTO, "JPEG"),
    "fine": encode(PHOTO, "JPEG", quality=100, subsampling=0),
    "grey": encode(PHOTO[..., 0], "JPEG"),
    "optimised": encode(PHOTO, "JPEG", optimize=True),
    "progressive": encode(PHOTO, "JPEG", progressive=True),
    "restarts": encode(PHOTO, "JPEG", restart_marker_blocks=2),
    "CMYK": encode(Image.fromarray(PHOTO).convert("CMYK"), "JPEG"),
    "3x1": sampled_3_by_1(),
}
SOUND = FORMS | {
    "zeros of its own": encode(HALF_FLAT, "JPEG", optimize=True),
    "progressive zeros": encode(HALF_FLAT, "JPEG", progressive=True),
    "MPO": encode(PHOTO, "MPO", save_all=True, append_images=[Image.fromarray(PHOTO[:9])]),
    "thumbnail": encode(PHOTO, "JPEG", exif=b"Exif\0\0" + bytes(99) + picture(0, "JPEG")),
    **{
        f"sampled {factors:x}": cv2.imencode(
            ".jpg", PHOTO[:91, :85], [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors]
        )[1].tobytes()
        for factors in (0x411111, 0x211111, 0x121111)
    },
}
QUIRKS = {
    "none": lambda data: data,
    "trailer": lambda data: data + b"a trailer\xff\xda" + bytes(99),
    "JFIF 2": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "stray bytes": lambda data: data[: 4 + data[5]] + b"\0stray" + data[4 + data[5] :],
    "zero padding": lambda data: data[:-2] + bytes(500) + END,
    "other padding": lambda data: data[:-2] + b"left over" + END,
    "padded restarts": lambda data: re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(12), data),
}
DAMAGE = {
    "cut": lambda data, at: data[:at] + END,
    "a stretch lost": lambda data, at: data[:at] + data[at + 300 :],
    "a stretch zeroed": lambda data, at: data[:at] + bytes(300) + data[at + 300 :],
    "the rest zeroed": lambda data, at: data[:at] + bytes(len(data) - at - 2) + END,
}


@pytest.mark.parametrize("form", SOUND)
def test_a_sound_jpeg_has_opencvs_pixels_whatever_its_quirks(form):
    expected = decode_first_picture(SOUND[form])
    for quirk in QUIRKS.values():
        assert check_image(quirk(SOUND[form])).shape == expected.shape[:2]
        np.testing.assert_array_equal(decode_pixels(quirk(SOUND[form])), expected, strict=True)


# At the top quality, what follows a lost stretch can decode to a whole picture without a warning.
CASES = [(f, d) for f in FORMS for d in DAMAGE if (f, d) != ("fine", "a stretch lost")]


@pytest.mark.parametrize(("form", "damage"), CASES)
def test_a_damaged_jpeg_is_refused_whatever_its_quirks(form, damage):
    for name in ("none", "JFIF 2", "stray bytes", "padded restarts"):
        data = QUIRKS[name](FORMS[form])
        last_scan = data.rindex(b"\xff\xda") + 14
        for at in np.linspace(last_scan, len(data) - 310, 5, dtype=int):
            for read in (check_image, decode_pixels):
                with pytest.raises(UserError, match="damaged"):
                    read(DAMAGE[damage](data, at))


def test_a_progressive_jpeg_whose_later_scans_are_zeroed_is_refused():
    data = FORMS["progressive"]
    for at in range(300, len(data) // 2, 50):
        with pytest.raises(UserError, match="Replace or remove"):
            decode_pixels(DAMAGE["the rest zeroed"](data, at))


@pytest.mark.parametrize("compression", ["jpeg", "tiff_adobe_deflate"])
def test_a_tiff_with_a_zeroed_strip_is_refused(compression):
    data = encode(PHOTO, "TIFF", compression=compression)
    np.testing.assert_array_equal(decode_pixels(data), Image.open(io.BytesIO(data)))
    for read in (inspect_image, decode_pixels):
        with pytest.raises(UserError, match="damaged"):
            read(DAMAGE["a stretch zeroed"](data, len(data) // 2))


def test_a_png_whose_last_rows_are_zeroed_is_refused():
    data = encode(PHOTO)
    for kept in range(2000, len(data) - 99, 2000):
        with pytest.raises(UserError, match="damaged"):
            decode_pixels(data[:kept] + bytes(len(data) - kept - 12) + data[-12:])


def test_towers_data_names_the_file(tmp_path, capfd):
    files = {f"{'ab'[n % 2]}/{n}.jpg": picture(n, "JPEG") for n in range(8)}
    write_folder(tmp_path, files | {"a/cut.jpg": FORMS["plain"][:1500] + END})
    assert main(["data", f"--data_dir={tmp_path}"]) == 2
    assert "a/cut.jpg: the image is truncated or damaged" in capfd.readouterr().err
