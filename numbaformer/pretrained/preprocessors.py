"""A checkpoint's `preprocessor_config.json`: each setting is obeyed, or is refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

from numbaformer.data.patches import CHANNELS, Patching
from numbaformer.data.preprocessing import Preprocessor
from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.pretrained.folders import Overlay
from numbaformer.pretrained.settings import SettingsFile

PREPROCESSOR = "preprocessor_config.json"

_LONGEST_SIDE = 4096
_BILINEAR, _BICUBIC = 2, 3
# What transformers' classes do where a file is silent.
_VIT = {
    "size": 224,
    "default_to_square": True,
    "resample": _BILINEAR,
    "do_center_crop": False,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEIT = _VIT | {"size": 256, "resample": _BICUBIC, "do_center_crop": True, "crop_size": 224}
_BIT = _DEIT | {
    "size": 224,
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CLASSES: dict[str, dict[str, Any]] = {"ViT": _VIT, "DeiT": _DEIT, "Bit": _BIT, "CLIP": _BIT}
_ENDINGS = "ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"
# Every picture is made RGB, and the others say only in what form transformers hands it over.
_IRRELEVANT = re.compile(
    r"_.*|do_convert_rgb|(input_)?data_format|device|return_tensors|disable_grouping|processor_class"
    r"|(image_processor|feature_extractor)_type|crop_size|default_to_square|rescale_factor|image_(mean|std)"
)


def read_settings(overlay: Overlay, usual_class: str) -> dict[str, Any]:
    """The file's, with the name of its class."""
    if not (path := overlay / PREPROCESSOR).exists():
        raise InputError(f"there is no {PREPROCESSOR}, which says how the model's pictures are resized")
    values: dict[str, Any] = read_json(path)
    named = values.get("image_processor_type") or values.get("feature_extractor_type") or usual_class
    return values | {"image_processor_type": named}


def plain_settings(side: int) -> dict[str, Any]:
    """Those of a model that is trained from nothing, which reads the whole picture as a square."""
    return {"image_processor_type": "ViTImageProcessor", "size": {"height": side, "width": side}}


def make_preprocessor(values: Mapping[str, Any], patch_size: int, warns: bool = False) -> Preprocessor:
    """If it `warns`, that is of keys which transformers passes over too."""
    classes = {name + ending: usual for name, usual in _CLASSES.items() for ending in _ENDINGS}
    if not isinstance(named := values.get("image_processor_type"), str) or named not in classes:
        offered = " or ".join(f"{name}ImageProcessor" for name in _CLASSES)
        raise InputError(f"image_processor_type = {named!r:.80} is not supported, only {offered}")
    given = {name: value for name, value in values.items() if value is not None}
    settings = SettingsFile(classes[named] | given, PREPROCESSOR)
    settings.require("do_resize", True)
    for name in ("do_pad", "use_square_size"):
        settings.require(name, False)
    for name in ("auto_map", "pad_size", "reducing_gap"):
        settings.require(name, None)

    size = _size(settings, "size", settings.require("default_to_square", True, False))
    crop = _size(settings, "crop_size", True) if settings.require("do_center_crop", False, True) else size
    if isinstance(crop, int):
        raise InputError(
            f"a shortest_edge is supported only for size, and with do_center_crop ({PREPROCESSOR})"
        )
    resample = settings.whole("resample", _BILINEAR, 0, 5)
    preprocessor = Preprocessor(Patching(*crop, patch_size), size, resample, *_scales_and_offsets(settings))
    if warns:
        settings.report_unread(_IRRELEVANT)
    return preprocessor


def _size(settings: SettingsFile, name: str, is_square: bool) -> int | tuple[int, int]:
    """A height and a width, or the length of the shorter side."""
    given = settings.get(name, None)
    if isinstance(given, list) and len(given) == 2:
        given = {"height": given[0], "width": given[1]}
    elif not isinstance(given, dict):
        given = {"height": given, "width": given} if is_square else {"shortest_edge": given}
    sides = SettingsFile(given, f"{name} in {PREPROCESSOR}")
    for other in ("longest_edge", "max_height", "max_width"):
        sides.require(other, None)
    if sides.get("shortest_edge", None) is not None:
        return sides.whole("shortest_edge", 0, 1, _LONGEST_SIDE)
    return sides.whole("height", 0, 1, _LONGEST_SIDE), sides.whole("width", 0, 1, _LONGEST_SIDE)


def _scales_and_offsets(settings: SettingsFile) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """(factor · pixel - mean) / deviation, as scale · pixel + offset."""
    factor = (
        settings.positive("rescale_factor", 1 / 255) if settings.require("do_rescale", True, False) else 1
    )
    means, deviations = [0.0] * CHANNELS, [1.0] * CHANNELS
    if settings.require("do_normalize", True, False):
        means, deviations = _by_channel(settings, "image_mean"), _by_channel(settings, "image_std")
    if not all(deviations):
        raise InputError(f"image_std must not be 0 ({PREPROCESSOR})")
    scales = tuple(factor / deviation for deviation in deviations)
    return scales, tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))


def _by_channel(settings: SettingsFile, name: str) -> list[float]:
    given = settings.get(name, None)
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS or not all(isinstance(x, int | float) and math.isfinite(x) for x in values):
        raise InputError(f"{name} must be one number or three, not {given!r:.60} ({PREPROCESSOR})")
    return values
