"""Decoding: modes, bit depths, metadata and sizes."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from straightflow import StraightflowError
from straightflow.config import DataConfig
from straightflow.data import read_data, read_matching_data

RAMP = np.arange(256).reshape(16, 16)


def test_modes_keep_their_colors(tmp_path):
    red = Image.new("RGB", (8, 8), (255, 0, 0))
    red.convert("P").save(tmp_path / "0.png")
    red.convert("CMYK").save(tmp_path / "1.tif")
    Image.new("RGBA", (8, 8), (255, 0, 0, 128)).save(tmp_path / "2.png")
    Image.new("L", (8, 8), 70).save(tmp_path / "3.png")
    Image.new("LA", (8, 8), (0, 0)).save(tmp_path / "4.png")
    Image.new("1", (8, 8), 1).save(tmp_path / "5.png")
    expected = [[255, 0, 0], [255, 0, 0], [255, 127, 127], [70] * 3, [255] * 3, [255] * 3]
    assert read_data(tmp_path).values[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_have_full_contrast_at_one_scale(tmp_path, suffix, bits):
    expected = np.stack([RAMP // 4, RAMP])
    for index, image in enumerate(expected):
        values = (image * (2**bits - 1) / 255).round().astype(np.uint16)
        Image.fromarray(values).save(tmp_path / f"{index}.{suffix}")
    np.testing.assert_array_equal(read_data(tmp_path).values[..., 0], expected)


def test_12_bit_color_has_full_contrast(tmp_path):
    def make_chunk(kind, body):
        checksum = zlib.crc32(kind + body)
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)

    expected = np.stack([RAMP, RAMP.T, 255 - RAMP], 2)
    rows = (expected * 4095 / 255).round().astype(">u2")
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
        + make_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
        + make_chunk(b"IEND", b"")
    )
    np.testing.assert_array_equal(read_data(tmp_path).values[0], expected)


@pytest.mark.parametrize(
    ("white", "outlier"), [(1, 1.0001), (1, -0.001), (1, -9999), (4095, 65535), (3, 1), (0.01, 0)]
)
def test_one_outlier_does_not_change_the_scale(tmp_path, white, outlier):
    values = (RAMP * white / 255).astype(np.float32)
    values[8, 8] = outlier
    Image.fromarray(values).save(tmp_path / "a.tif")
    for source in (tmp_path, values[None]):
        actual = read_data(source, DataConfig(kind="images")).values[0, ..., 0]
        assert np.argwhere(actual != RAMP).tolist() == [[8, 8]]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_images_are_upright(tmp_path, pixels, suffix, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(np.rot90(pixels[0], turns))
    image.save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_data(tmp_path).values, pixels[:1])


@pytest.mark.parametrize("entry", [(282, 2, 3, b"72\0\0"), (296, 4, 1, b"\0\0\2\0")])
def test_a_mistyped_exif_tag_is_ignored(tmp_path, entry):
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIHH", 8, 2, 274, 3, 1, 6, 0)
    exif += struct.pack("<HHI4s", *entry) + bytes(4)
    Image.new("RGB", (16, 8), "red").save(tmp_path / "a.jpg", exif=exif)
    assert read_data(tmp_path).shape == (16, 8, 3)


def test_a_large_text_chunk_is_ignored(tmp_path, pixels):
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "x" * 2**21, zip=True)
    Image.fromarray(pixels[0]).save(tmp_path / "a.png", pnginfo=info)
    np.testing.assert_array_equal(read_data(tmp_path).values, pixels[:1])


def test_mixed_sizes_are_resized_with_antialiasing(tmp_path):
    for side in (32, 200, 256):
        checkerboard = (255 * (np.indices((side, side + 30)).sum(0) % 2)).astype(np.uint8)
        Image.fromarray(checkerboard).save(tmp_path / f"{side:03}.png")
    data = read_data(tmp_path)
    assert data.shape == (64, 64, 1)
    assert "64×64" in data.notes[0]
    assert np.abs(data.values[1:] - 127.5).max() < 5
    assert read_data(tmp_path, DataConfig(size=16)).shape == (16, 16, 1)


@pytest.mark.parametrize("byte_count", [0, 100])
def test_a_truncated_image_is_named(write_files, encode_png, pixels, byte_count):
    content = encode_png(pixels[0])
    with pytest.raises(StraightflowError, match=r"b\.png"):
        read_data(write_files({"a.png": content, "b.png": content[:byte_count]}))


def test_postscript_is_not_interpreted(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png", "eps")
    with pytest.raises(StraightflowError, match="EPS format"):
        read_data(tmp_path)


@pytest.mark.parametrize("suffix", ["pcx", "sgi", "dds", "ico", "tga"])
def test_uncommon_formats(suffix, tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 40)).save(tmp_path / f"a.{suffix}")
    assert read_data(tmp_path).values[0, 5, 5].tolist() == [200, 30, 40]


def test_an_embedded_color_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for name, icc in (("a", swapped), ("b", profile), ("c", b"corrupt")):
        Image.new("RGB", (4, 4), (200, 0, 0)).save(tmp_path / f"{name}.png", icc_profile=icc)
    expected = [[0, 0, 200], [200, 0, 0], [200, 0, 0]]
    np.testing.assert_allclose(read_data(tmp_path).values[:, 0, 0], expected, atol=2)


def test_matching_data_gets_the_expected_channels(pixels):
    gray = read_matching_data(pixels, DataConfig(), True, (6, 10, 1), "model").values
    np.testing.assert_allclose(gray[..., 0], pixels @ [0.299, 0.587, 0.114], atol=0.6)
    color = read_matching_data(gray, DataConfig(), True, (6, 10, 3), "model").values
    np.testing.assert_array_equal(color, gray.repeat(3, 3))
