"""A model's files: `model.safetensors` holds weights by name, and `config.json` what rebuilds it."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, zip_longest
from numbers import Real
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from numbaformer.core.module import Module, Parameter
from numbaformer.errors import InputError
from numbaformer.files import write_whole
from numbaformer.models import Classifier, Encoder, LanguageModel, MaskedLanguageModel, Model, Seq2Seq, Tagger
from numbaformer.models.sizes import check_stored_size, check_weights
from numbaformer.nn import Config

_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (Seq2Seq, LanguageModel, Encoder, Classifier, Tagger, MaskedLanguageModel)
}


def save_weights(module: Module, path: str | os.PathLike[str]) -> None:
    """Write any module's weights. An earlier file is replaced only once the new one is whole."""
    write_whole(Path(path), save(module.weights()))


def load_weights(module: Module, path: str | os.PathLike[str]) -> None:
    """Fill a module that is built like the one that was saved, on whichever device it is."""
    try:
        module.load_weights(load_file(path))
    except (OSError, SafetensorError, InputError) as error:
        raise InputError(f"cannot load {os.fspath(path)}: {error}") from None


def describe(model: Model) -> dict[str, Any]:
    """The entries of `config.json` that `build` needs."""
    labels = {"labels": model.labels} if isinstance(model, Classifier | Tagger) else {}
    # Not "architecture": optimum takes a config.json with that key for an image model.
    return {"model_class": type(model).__name__, "config": asdict(model.config), **labels}


def check_size(kind: type[Model], config: Config) -> None:
    """Refuse a model that cannot fit, as building it would."""
    check_weights(config, _layers(kind, config))


def build(description: dict[str, Any], weights: Path | None = None) -> Model:
    """An untrained model of the kind that `describe` described, if its file of `weights` could fill it."""
    name = description.get("model_class")
    if name not in _ARCHITECTURES:
        raise InputError(f"model_class must be one of {', '.join(_ARCHITECTURES)}, not {name!r}")
    try:
        kind, config = _ARCHITECTURES[name], Config(**description["config"])
        if weights is not None:
            check_size(kind, config)
            check_stored_size(config, _layers(kind, config), weights.stat().st_size // 4)
        model: Model = kind(config, *([description["labels"]] if name in ("Classifier", "Tagger") else []))
    except (KeyError, TypeError) as error:
        raise InputError(f"the model's configuration is incomplete or unknown: {error}") from None
    return model


def check_rebuildable(model: Model) -> None:
    """Refuse a model that `build` would not give back, such as one with a block replaced."""
    if type(model) not in _ARCHITECTURES.values():
        difference: str | None = type(model).__name__
    else:
        rebuilt = build(describe(model))
        names = sorted(model.parameters().keys() ^ rebuilt.parameters().keys())
        difference = next(chain(_differences(model, rebuilt, "model"), names), None)
    if difference:
        raise InputError(
            f"{difference} is not what the model's configuration builds, so a saved folder could not be "
            "loaded. Keep its weights with nf.save_weights, or export it with nf.export.to_onnx"
        )


def _differences(own: Any, usual: Any, name: str) -> Iterator[str]:
    """The names of the parts that differ in more than their weights' values or their dropout."""
    if type(own) is not type(usual) and not (isinstance(own, Real) and isinstance(usual, Real)):
        yield name
    elif isinstance(own, Module | Config):
        added = [key for key, part in vars(own).items() if callable(part)]
        for key in (key for key in dict.fromkeys([*vars(usual), *added]) if "dropout" not in key):
            yield from _differences(vars(own).get(key), vars(usual).get(key), f"{name}.{key}")
    elif isinstance(own, list | tuple):
        for index, parts in enumerate(zip_longest(own, usual)):
            yield from _differences(parts[0], parts[1], f"{name}.{index}")
    elif own.shape != usual.shape if isinstance(own, Parameter) else own != usual:
        yield name


def _layers(kind: type[Model], config: Config) -> int:
    """A stack that a model lacks does not count."""
    encoder = 0 if kind is LanguageModel else config.encoder_layers
    return encoder + (0 if issubclass(kind, Encoder) else config.decoder_layers)
