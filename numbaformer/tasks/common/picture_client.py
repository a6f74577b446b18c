"""What an export of a model of pictures has for its clients: the README's program, and a sample."""

import zlib
from io import BytesIO

import numpy as np

from numbaformer.data.preprocessing import Preprocessor
from numbaformer.tasks.base import Program

SAMPLE = "sample.png"

_FILES = """\
| `model.onnx` | The graph, over float32 `pixel_values`: `[batch, 3, {height}, {width}]`, in RGB order |
| `preprocessor_config.json` | How a picture is resized, cropped and scaled, as the program below does it |
| `config.json` | The shape and the task's settings, and any labels as `id2label` |
| `sample.png` | A made-up picture to try the program on |
"""
_RUN = """\
session = InferenceSession(folder / "model.onnx")


def pixel_values(file):
    image = ImageOps.exif_transpose(Image.open(file))  # upright
    if image.mode.startswith("I"):  # 16 bits of grey
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    width, height = {resized}
    image = image.resize((width, height), Image.Resampling.{resample})
    left, top = (width - {width}) // 2, (height - {height}) // 2
    pixels = np.asarray(image.crop((left, top, left + {width}, top + {height})))
    scale = {scale}
    offset = {offset}
    return (pixels * scale + offset).transpose(2, 0, 1).astype(np.float32)


def run(file):
    return session.run(["{output}"], {{"pixel_values": pixel_values(file)[None]}})[0][0]


def predict(file):
"""
_ORIENTATION = 0x0112  # EXIF's tag


def picture_program(preprocessor: Preprocessor, output: str, body: str) -> Program:
    """`body` is that of `predict(file)`, for which `run(file)` gives the graph's `output`."""
    from PIL.Image import Resampling

    (height, width, _), size = preprocessor.patching, preprocessor.size
    if isinstance(size, int):
        resized = f"({size} * side // min(image.size) for side in image.size)"
    else:
        resized = f"{size[1]}, {size[0]}"
    source = _RUN.format(
        resized=resized,
        resample=Resampling(preprocessor.resample).name,
        height=height,
        width=width,
        scale=list(preprocessor.scale),
        offset=list(preprocessor.offset),
        output=output,
    )
    files = _FILES.format(height=height, width=width)
    libraries = ["from PIL import Image, ImageOps"]
    return Program(source + body, packages=["pillow"], libraries=libraries, files=files, example=SAMPLE)


def sample_picture(text: str) -> BytesIO:
    """A PNG of smooth colours, which the text decides. It is oblong, lies on its side, and has an alpha."""
    from PIL import Image

    rng = np.random.default_rng(zlib.crc32(text.encode()))
    colours = rng.integers((0, 0, 0, 128), 256, (3, 4, 4), np.uint8)
    exif, file = Image.Exif(), BytesIO()
    exif[_ORIENTATION] = 6
    Image.fromarray(colours).resize((96, 64), Image.Resampling.BICUBIC).save(file, "PNG", exif=exif)
    return BytesIO(file.getvalue())
