"""A file a pre-trained family."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from numbaformer.errors import InputError
from numbaformer.pretrained.family import FAMILIES, Family
from numbaformer.pretrained.settings import SettingsFile


def family_of(config: Mapping[str, Any]) -> Family:
    """That of a checkpoint's `config.json`."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    if not isinstance(model_type := config.get("model_type"), str) or model_type not in FAMILIES:
        raise InputError(f"model_type {model_type!r} is not supported, only {', '.join(sorted(FAMILIES))}")
    return FAMILIES[model_type](SettingsFile(config))
