"""Training a LoRA adapter, and writing it in the two files that peft reads."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Module, Parameter, WeightPacker
from numbaformer.core.tensor_files import Pending, write_tensors
from numbaformer.files import read_json, remove_shared, write_json
from numbaformer.models import Model
from numbaformer.nn.lora import ALPHA_PER_RANK, LoRA, linear_layers
from numbaformer.pretrained.folders import ADAPTER, ADAPTER_CONFIG, CONFIG, DESCRIPTION, Folder
from numbaformer.pretrained.peft import WRAPPED, AdaptedWeights, Adapter, WeightNames
from numbaformer.pretrained.weights import OUTPUT, TABLE, Weights, part_sizes

# All else is the head, which is trained in full and stored in full.
_BACKBONE = re.compile(r"((source_|target_)?embedding|encoder|decoder|output|output_bias)(\..*)?")


class Trained(Module):
    """A model's trainable parameters, which are all that a run with LoRA stores."""

    def __init__(self, model: Model) -> None:
        self._named = {name: each for name, each in model.parameters().items() if each.trainable}

    def parameters(self) -> dict[str, Parameter]:
        return self._named


def add_lora(model: Model, naming: WeightNames, rank: int, seed: int, frozen_layers: int) -> None:
    """Wrap every linear layer of the blocks, and freeze all else but a head."""
    for name, parameter in model.parameters().items():
        parameter.trainable = _is_head(name)
    rng = np.random.default_rng([seed, 4])
    for name, holder, key in _layers(model):
        base = getattr(holder, key)
        block = re.search(r"\.(\d+)\.", name)
        if block is None or int(block[1]) >= frozen_layers:
            parts = part_sizes(model.config, len(naming.of(f"{name}.weight")), base.weight.shape[0])
            setattr(holder, key, LoRA(base, rank, rng, parts))


def write_settings(folder: Path, model: Model, naming: WeightNames, base: str, revision: str | None) -> None:
    """Make an adapter's folder of one that has just been given our `config.json`."""
    wrapped = {
        name: layer for name, holder, key in _layers(model) if isinstance(layer := getattr(holder, key), LoRA)
    }
    heads = [name for name in model.parameters() if _is_head(name)]
    rank = next(iter(wrapped.values())).rank
    settings = {
        "peft_type": "LORA",
        "task_type": naming.head.peft_task,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": ALPHA_PER_RANK * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": bool(naming.family and naming.family.transposed),
        "target_modules": [_layer(each) for name in wrapped for each in naming.of(f"{name}.weight")],
        "modules_to_save": sorted({_layer(naming.of(name)[0]) for name in heads}) or None,
        "inference_mode": True,
    }
    if (folder / CONFIG).exists():
        (folder / CONFIG).replace(folder / DESCRIPTION)
    if naming.family and model.config.pooled_norm:
        # peft would put this head on the first token and not on the mean, so it must find no adapter here.
        write_json(folder / DESCRIPTION, {**read_json(folder / DESCRIPTION), "adapter": settings})
        remove_shared(folder / ADAPTER_CONFIG)
    else:
        write_json(folder / ADAPTER_CONFIG, settings)


class AdapterFile:
    """Where a run with LoRA keeps its best model. When the run ends, the adapter is merged into the model."""

    def __init__(self, folder: Path, model: Model, naming: WeightNames, backend: WeightPacker) -> None:
        self.path, self.stored, self._model, self._naming = folder / ADAPTER, Trained(model), model, naming
        self._packer = None if backend.device == "cpu" else backend  # a GPU may have no room for float32

    def write(self, weights: Mapping[str, Pending]) -> None:
        names = self._naming.of
        tensors = {names(name)[0]: each for name, each in weights.items() if _is_whole(name)}
        for name in (name.removesuffix(".down") for name in weights if name.endswith(".down")):
            parts = list(map(_layer, names(f"{name}.weight")))
            for i, down in enumerate(np.split(weights[f"{name}.down"].read(), len(parts))):
                tensors[f"{parts[i]}.lora_A.weight"] = Pending(down.shape, down.copy)
                tensors[f"{parts[i]}.lora_B.weight"] = weights[f"{name}.up.{i}"]
        write_tensors(self.path, {WRAPPED + name: each for name, each in tensors.items()}, {"format": "pt"})

    def restore(self) -> None:
        for _, holder, key in _layers(self._model):
            if isinstance(layer := getattr(holder, key), LoRA):
                setattr(holder, key, layer.base)
        own = self._model.parameters()
        for parameter in own.values():
            parameter.trainable = True
        folder = Folder(self.path.parent)
        adapter = Adapter(folder.path, folder.adapter, self._naming)
        weights = AdaptedWeights(adapter, _InMemory(own), self._model.config)
        for name, parameter in own.items():
            if weights.changes(name):
                # A packed weight keeps its source, which must not be its own float32 values.
                packer = self._packer if parameter.data is None else None
                parameter.load(partial(weights.read, name, parameter.shape), packer)


class _InMemory(Weights):
    """A model's weights as they are before an adapter is merged into them."""

    size = 0

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._sources = {name: parameter.source for name, parameter in parameters.items()}

    def has(self, ours: str) -> bool:
        return ours in self._sources

    def are_tied(self) -> bool:
        return OUTPUT not in self._sources

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return self._sources[ours]()


def _is_whole(name: str) -> bool:
    """Whether a trained weight is stored as it is: a head's, or a vocabulary's that has grown."""
    return _is_head(name) or name in (TABLE, OUTPUT)


def _is_head(name: str) -> bool:
    return not _BACKBONE.fullmatch(name)


def _layers(model: Model) -> Iterator[tuple[str, Module, str]]:
    for stack in ("encoder", "decoder"):
        yield from linear_layers(getattr(model, stack, None), stack)


def _layer(weight: str) -> str:
    return weight.rpartition(".")[0]
