"""Images of more than 8 bits reach the model with all that they show."""

import io
import struct

import cv2
import numpy as np
import pytest
import tifffile

from tests.data.making import encode, pixels, write_folder
from towers.data.io.images import decode_pixels, inspect_image
from towers.data.io.options import Reading
from towers.data.io.pixels import PixelScale, span_of
from towers.data.layouts import open_dataset
from towers.data.scan.scaling import measure_scale, scaled
from towers.data.tools.describing import describe
from towers.data.tools.prepare import prepare
from towers.errors import UserError


def surface(seed, level, step, dtype, channels=1):
    """Has 200 levels."""
    return (level + step * (pixels(seed, (24, 20, channels)) % 200).astype(float)).astype(dtype)


def tiff(image, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, np.squeeze(image), **options)
    return file.getvalue()


def by_opencv(suffix, image):
    return cv2.imencode(suffix, image[..., ::-1])[1].tobytes()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16", "int32", "float32", "float64"])
def test_tiffs_keep_their_values(dtype, channels):
    image = surface(0, 3 if dtype == "uint16" else -99.5, 1, dtype, channels)
    colour = {"photometric": "rgb"} if channels == 3 else {}
    files = [tiff(image, **colour), tiff(image, byteorder=">", compression=8, **colour)]
    files += [by_opencv(".tif", image)] if dtype in ("uint16", "int16", "float32") else []
    if channels == 3:
        files.append(tiff(np.moveaxis(image, 2, 0), planarconfig="separate", **colour))
    for data in files:
        np.testing.assert_array_equal(decode_pixels(data), image, strict=True)
        assert inspect_image(data)[1].pixel_type == dtype
        with pytest.raises(UserError, match="Replace or remove"):
            inspect_image(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("suffix", "channels"), [(".png", 1), (".png", 3), (".pgm", 1), (".ppm", 3)]
)
def test_other_formats_keep_sixteen_bits(suffix, channels):
    image = surface(0, 3000, 1, "uint16", channels)
    np.testing.assert_array_equal(decode_pixels(by_opencv(suffix, image)), image, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_second_page_is_never_passed_over(dtype):
    stack = np.stack([surface(seed, 0, 1, dtype)[..., 0] for seed in range(2)])
    for read in (decode_pixels, inspect_image):
        with pytest.raises(UserError, match="holds 2 pages"):
            read(tiff(stack, photometric="minisblack"))


@pytest.mark.parametrize("outlier", [65535, 0, -9999, np.nan, np.inf])
@pytest.mark.parametrize("rows", [1, 8])
def test_hot_pixels_and_holes_do_not_widen_the_range(outlier, rows):
    image = surface(0, 2000, 1, "float32")
    image[3 : 3 + rows, 3 : 3 + rows] = outlier
    assert span_of(image) == (2000, 2199)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_white_is_zero_at_every_depth(compression):
    shown = pixels(0, (12, 10))
    for stored in (255 - shown, (255 - shown) * np.uint16(257)):
        plain = encode(stored, "TIFF", compression=compression)
        file = plain.replace(*(struct.pack("<HHIH", 262, 3, 1, code) for code in (1, 0)))
        np.testing.assert_array_equal(decode_pixels(file)[..., 0] & 255, shown)
    np.testing.assert_array_equal(decode_pixels(file, stored_white=True)[..., 0], stored)


def opened(tmp_path, images, value_range=None, **options):
    files = {f"train/{('good', 'bad')[i % 2]}/{i}.tif": tiff(one) for i, one in enumerate(images)}
    dataset = open_dataset(
        write_folder(tmp_path / "d", files), "defect", reading=Reading(**options)
    )
    return scaled(dataset, measure_scale(dataset, value_range))


@pytest.mark.parametrize(
    ("level", "step", "dtype"), [(29_700, 1, "uint16"), (-300, 2, "int16"), (12.1, 1e-3, "float32")]
)
def test_every_level_reaches_the_model(tmp_path, level, step, dtype):
    images = [surface(seed, level, step, dtype) for seed in range(2)]
    dataset = opened(tmp_path, images)
    assert dataset.pixel_scale.value_range == pytest.approx((level, level + 199 * step))
    image = dataset.train.get(1)["image"]
    assert image.dtype == np.float32
    np.testing.assert_allclose(image * 199, pixels(0, (24, 20, 1)) % 200, atol=0.01)
    prepare(tmp_path / "d", tmp_path / "records")
    stored = open_dataset(tmp_path / "records", "defect").train.get(1)["image"]
    np.testing.assert_array_equal(stored, images[0], strict=True)


def test_a_thin_scratch_is_no_hot_pixel():
    image = surface(0, 7000, 1, "uint16")
    image[np.arange(12), np.arange(12), 0] = 9000 + np.arange(12)
    image[20, 3], image[3, 17], image[18, 12] = 30_000, 31_000, 32_000
    assert span_of(image) == (7000, 9011)


def test_two_fill_values_do_not_widen_the_range():
    image = surface(0, 2000, 1, "float32")
    image[:2], image[-2:] = -9999, 0
    assert span_of(image)[0] == 2000


@pytest.mark.parametrize(("value", "side"), [(20_000, 1), (0, 0)])
@pytest.mark.parametrize("rows", [1, 6])
def test_a_clipped_defect_stands_apart_from_the_rest(tmp_path, value, side, rows):
    images = [surface(seed, 7000, 1, "uint16") for seed in range(2)]
    images[1][:rows, :rows] = value
    dataset = opened(tmp_path, images)
    bad, good = (dataset.train.get(index)["image"] for index in range(2))
    assert bad[0, 0] == side
    assert np.abs(good - side).min() > 0.3
    assert describe(dataset, "defect")["images"]["values"][side] == value


def test_a_frame_that_stretches_the_range_is_named_and_a_defect_is_not(tmp_path):
    images = [surface(seed, 7000, 1, "uint16") for seed in range(5)]
    images[1][:6] += 9000
    assert "Warning" not in " ".join(opened(tmp_path, images).notes)
    images[2] = images[2] % 4
    warning = opened(tmp_path, images).notes[-1]
    assert "1 images stretch it: good/2.tif" in warning
    assert "--value_range" in warning


def test_a_given_range_holds(tmp_path):
    image = opened(tmp_path, [surface(0, 100, 1, "uint16")] * 2, (0, 200)).train.get(0)["image"]
    assert (image.min(), image.max()) == (0.5, 1)


def test_a_deep_file_among_bytes_must_have_their_scale(tmp_path):
    plain = surface(0, 0, 1, "uint8")
    dataset = opened(tmp_path, [plain, plain * np.uint16(257), plain / np.float32(255)])
    for index in range(3):
        np.testing.assert_array_equal(dataset.train.get(index)["image"], plain, strict=True)
    images = [plain, plain, surface(0, 29_700, 1, "uint16")]
    with pytest.raises(UserError, match=r"2\.tif: the image is uint16 with values from 29700"):
        opened(tmp_path, images)
    assert len(opened(tmp_path, images, skip_bad=True).train) == 2


@pytest.mark.parametrize(
    ("scale", "image", "message"),
    [
        (PixelScale(), surface(0, 300, 1.5, "float32"), "the run's images have 8 bits"),
        (PixelScale(), surface(0, 2000, 1, "uint16"), "the run's images have 8 bits"),
        (PixelScale((0, 4095), False), surface(0, 0, 1, "uint8"), "the image has 8 bits"),
        (PixelScale((0, 4095), False), surface(0, 29_700, 1, "uint16"), "go from 29700"),
    ],
)
def test_a_new_file_on_another_scale_is_refused(scale, image, message):
    with pytest.raises(UserError, match=message):
        scale.checked(decode_pixels(encode(image[..., 0], "TIFF")))


def test_an_archive_of_deep_arrays_is_scaled_like_files(tmp_path):
    images = np.stack([surface(seed, 29_700, 1, "uint16") for seed in range(2)])
    np.savez(tmp_path / "a.npz", x=images, y=[0, 1])
    dataset = open_dataset(tmp_path, "classification")
    image = scaled(dataset, measure_scale(dataset, None)).train.get(0)["image"]
    np.testing.assert_allclose(image * 199 + 29_700, images[0], atol=0.01)
