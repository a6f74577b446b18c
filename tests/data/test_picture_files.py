"""A picture, however it was saved, gives the rows of its plain RGB copy, or a message that names it."""

import struct
import zlib
from io import BytesIO

import numpy as np
import psutil
import pytest
from PIL import Image

from numbaformer.data import cache
from numbaformer.data.media import FileError
from numbaformer.data.stored_pictures import StoredPictures, write_pictures
from numbaformer.pretrained.preprocessors import make_preprocessor, plain_settings

CROPPING = {"image_processor_type": "BitImageProcessor", "size": 20, "crop_size": 16}
RGB = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
GREY = RGB[:, :, 0]


def rows(source):
    return np.asarray(make_preprocessor(CROPPING, 4).read(source, "it"))


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def test_paths_bytes_images_and_arrays_agree(tmp_path):
    (path := tmp_path / "照片.PNG").write_bytes(png := saved(Image.fromarray(RGB)))
    wide = RGB.astype(np.uint16) * 257
    for source in (path, str(path), png, BytesIO(png), Image.open(path), RGB / 255, wide):
        np.testing.assert_array_equal(rows(source), rows(RGB))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_phones_photo_is_turned_upright(orientation, turns, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(np.rot90(RGB, turns)), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(rows(file), rows(RGB))
    np.testing.assert_array_equal(rows(Image.open(BytesIO(file))), rows(RGB))


def test_grey_16_bits_cmyk_and_palettes_give_their_rgb_copy():
    plain = rows(np.dstack([GREY] * 3))
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for file in (saved(Image.fromarray(GREY)), saved(deep), saved(deep, "TIFF"), saved(deep, "PPM")):
        np.testing.assert_array_equal(rows(file), plain)
    np.testing.assert_array_equal(rows(saved(Image.fromarray(RGB).convert("CMYK"), "TIFF")), rows(RGB))
    palette = Image.fromarray(RGB).quantize(16)
    np.testing.assert_array_equal(rows(saved(palette, "GIF")), rows(np.asarray(palette.convert("RGB"))))


def test_transparency_lies_over_white():
    is_clear = GREY < 100
    plain = rows(np.where(is_clear[:, :, None], 255, RGB).astype(np.uint8))
    with_alpha = np.dstack([RGB, np.where(is_clear, 0, 255)]).astype(np.uint8)
    np.testing.assert_array_equal(rows(saved(Image.fromarray(with_alpha))), plain)
    palette = Image.fromarray(is_clear.astype(np.uint8)).convert("P")
    palette.putpalette([9, 9, 9, 0, 0, 0])
    expected = rows(np.where(is_clear, 255, 9).astype(np.uint8))
    np.testing.assert_array_equal(rows(saved(palette, transparency=1)), expected)


def claiming(width, height):
    """A small PNG whose header claims this size."""
    png = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "it is damaged, or is no picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no picture"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (saved(Image.fromarray(RGB), "JPEG")[:900], "it is damaged: .*truncated"),
        (claiming(40_000, 25_000), "it has over 150,000,000 pixels"),
        (claiming(16_000, 10_000), "it has over 150,000,000 pixels"),
        (np.zeros((1, 400_000), np.uint8), "too long and thin"),
        (saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"), "floats"),
        (RGB.transpose(2, 0, 1), r"the shape \(3, 30, 44\)"),
        (RGB.astype(float), "floats from 0 to 1"),
        (RGB[:0], "it has no pixels"),
        ("no such file.jpg", "cannot read it: No such file"),
    ],
    ids=lambda value: "" if not isinstance(value, str) else value,
)
def test_what_cannot_be_read_is_named(source, message):
    with pytest.raises(FileError, match=message):
        rows(source)


def test_pictures_come_in_order_and_only_a_few_are_read_ahead():
    asked = []

    def sources():
        for number in range(1000):
            asked.append(number)
            yield (b"" if number == 1 else np.full((8, 8), number % 256, np.uint8)), f"number {number}"

    found = make_preprocessor(plain_settings(8), 4).read_all(sources())
    first, second, third = next(found), next(found), next(found)
    assert (first.pixels.max(), str(second), third.pixels.max()) == (0, "number 1 is empty", 2)
    assert len(asked) < 100


def test_the_cache_gives_its_pictures_back_without_keeping_them_in_memory(tmp_path):
    preprocessor, writer = make_preprocessor(plain_settings(512), 16), cache.Writer(tmp_path)
    pictures = [preprocessor.read(np.roll(RGB, shift, 0), "it") for shift in range(2)]
    write_pictures(writer, "training", pictures * 80)  # 126 MB
    writer.save(tmp_path / "cache", {"key": "k"})

    before = psutil.Process().memory_info().rss
    stored = StoredPictures(cache.load(tmp_path / "cache", "k")[1], "training", preprocessor)
    assert list(stored) == pictures * 80
    assert psutil.Process().memory_info().rss - before < 40e6
    np.testing.assert_array_equal(np.asarray(stored[159]), np.asarray(pictures[1]))
