"""Decoding a picture as a viewer shows it: upright, in 8-bit RGB, with any transparency over white."""

import os
import threading
from contextlib import nullcontext
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.media import FileError, Media

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 150_000_000

# Pillow knows more, but it hands some of those to other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
_SUFFIXES = ".jpg .jpeg .png .webp .bmp .gif .tif .tiff .avif .jfif .ppm .pgm .pbm .heic .heif"
_HEIF_BRANDS = b"ftypheic", b"ftypheix", b"ftypmif1"
_MANY_PIXELS = 30_000_000
_ONE_AT_A_TIME = threading.Lock()


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, an array of pixels, or a file in memory."""
    if isinstance(value, np.ndarray):
        return value.ndim >= 2
    return isinstance(value, BytesIO) or hasattr(type(value), "getexif")


PICTURES = Media(
    "picture",
    tuple(_SUFFIXES.split()),
    "images?|img|photos?|pictures?|图片|图像|照片",
    ("images", "photos", "pictures"),
    is_picture,
)


def decode(source: Any, name: str) -> "Image":
    """From a path, a file's bytes, or what `is_picture`. A `FileError` calls it `name`."""
    from PIL import Image, ImageOps

    try:
        if isinstance(source, np.ndarray):
            return _as_rgb(Image.fromarray(_checked_array(source, name)), name)
        if isinstance(source, Image.Image):
            with _ONE_AT_A_TIME:  # it may be in the list twice, and not have been loaded yet
                return _as_rgb(ImageOps.exif_transpose(source), name)
        return _decode_file(source.getvalue() if isinstance(source, BytesIO) else source, name)
    except FileError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:  # the decoders' errors have no common base
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {name}: {error.strerror}") from None
        raise FileError(f"{name} is damaged: {error!s:.200}") from None


def _decode_file(source: bytes | str | os.PathLike[str], name: str) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    with BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        start = file.read(12)
        try:
            image = Image.open(file, formats=_FORMATS)  # which reads only the header
        except UnidentifiedImageError:
            raise FileError(f"{name} {_why_unknown(start)}") from None
        pixels = image.width * image.height
        if pixels > MOST_PIXELS:
            raise _too_large(name)
        with _ONE_AT_A_TIME if pixels > _MANY_PIXELS else nullcontext():  # to bound the memory
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image, name)


def _as_rgb(image: "Image", name: str) -> "Image":
    from PIL import Image

    if not image.width or not image.height:
        raise FileError(f"{name} has no pixels")
    if image.mode == "F":
        raise FileError(f"{name} holds floats, whose scale is unknown: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _checked_array(array: NDArray[Any], name: str) -> NDArray[np.uint8]:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (3, 4)):
        raise FileError(f"{name} has the shape {array.shape}, not [height, width] or [height, width, 3 or 4]")
    if array.shape[0] * array.shape[1] > MOST_PIXELS:
        raise _too_large(name)
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return np.asarray(array >> 8, np.uint8)
    if array.dtype.kind in "fb" and ((array >= 0) & (array <= 1)).all():
        return np.asarray(np.rint(array * 255.0), np.uint8)
    raise FileError(f"{name} holds {array.dtype} values, but pixels are uint8, uint16, or floats from 0 to 1")


def _why_unknown(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.endswith(_HEIF_BRANDS):
        return "is in Apple's HEIC format, which cannot be read: export it as JPEG"
    return f"is damaged, or is no picture in one of the formats {', '.join(_FORMATS)}"


def _too_large(name: str) -> FileError:
    return FileError(f"{name} has over {MOST_PIXELS:,} pixels: make a smaller copy")
