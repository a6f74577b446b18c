"""LoRA adapters, in the two files that peft reads and writes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Module, Packer, Parameter, Source
from numbaformer.core.tensor_files import Pending, TensorFile, write_tensors
from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.models import Model
from numbaformer.nn.lora import ALPHA_PER_RANK, LoRA, linear_layers
from numbaformer.pretrained.family import Family
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.pretrained.weights import part_sizes

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
TASK_TYPES = {
    "lm": "CAUSAL_LM",
    "chat": "CAUSAL_LM",
    "translate": "SEQ_2_SEQ_LM",
    "classify": "SEQ_CLS",
    "score": "SEQ_CLS",
    "tag": "TOKEN_CLS",
    "embed": "FEATURE_EXTRACTION",
}

_WRAPPED = "base_model.model."  # before each of the model's own names
_HEAD = re.compile(r"(head|pooler|transform|transform_norm)\..*")  # trained in full, and stored in full
_OFF = (
    "use_dora lora_bias rank_pattern alpha_pattern layer_replication trainable_token_indices "
    "alora_invocation_tokens target_parameters use_qalora arrow_config use_bdlora"
)


class Layout(NamedTuple):
    """What a checkpoint calls a model's weights. A model trained from scratch has no family, and ours."""

    family: Family | None
    task: str

    def names(self, ours: str) -> list[str]:
        if self.family is None:
            return [ours]
        in_backbone, names = self.family.their_names(self.task, ours)
        has_prefix = in_backbone and self.family.head(self.task).ending != "Model"
        return [self.family.prefix * has_prefix + name for name in names]

    def plain(self, theirs: str) -> str:
        return theirs.removeprefix(_WRAPPED).removeprefix(self.family.prefix if self.family else "")


class Trained(Module):
    """A model's trainable parameters, which are all that a run with LoRA stores."""

    def __init__(self, model: Model) -> None:
        self._named = {name: each for name, each in model.parameters().items() if each.trainable}

    def parameters(self) -> dict[str, Parameter]:
        return self._named


def add_lora(model: Model, layout: Layout, rank: int, seed: int, frozen_layers: int) -> None:
    """Wrap every linear layer of the blocks, and freeze all else but a head."""
    for name, parameter in model.parameters().items():
        parameter.trainable = bool(_HEAD.fullmatch(name))
    rng = np.random.default_rng([seed, 4])
    for name, holder, key in _layers(model):
        base = getattr(holder, key)
        if not any(int(number) < frozen_layers for number in re.findall(r"\.(\d+)\.", name)[:1]):
            parts = part_sizes(model.config, len(layout.names(f"{name}.weight")), base.weight.shape[0])
            setattr(holder, key, LoRA(base, rank, rng, parts))


def write_settings(folder: Path, model: Model, layout: Layout, base: str, revision: str | None) -> None:
    wrapped = {
        name: layer for name, holder, key in _layers(model) if isinstance(layer := getattr(holder, key), LoRA)
    }
    heads = [name for name in model.parameters() if _HEAD.fullmatch(name)]
    rank = next(iter(wrapped.values())).rank
    settings = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES.get(layout.task),
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": ALPHA_PER_RANK * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": bool(layout.family and layout.family.transposed),
        "target_modules": [_layer(each) for name in wrapped for each in layout.names(f"{name}.weight")],
        "modules_to_save": sorted({_layer(layout.names(name)[0]) for name in heads}) or None,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, settings)


class AdapterFile:
    """Where a run with LoRA keeps its best model. When the run ends, the adapter is merged into the model."""

    def __init__(self, folder: Path, model: Model, layout: Layout, backend: Packer) -> None:
        self.path, self.stored, self._model, self._layout = folder / ADAPTER, Trained(model), model, layout
        self._packer = None if backend.device == "cpu" else backend  # a GPU may have no room for float32

    def write(self, weights: Mapping[str, Pending]) -> None:
        names = self._layout.names
        tensors = {names(name)[0]: each for name, each in weights.items() if _HEAD.fullmatch(name)}
        for name in (name.removesuffix(".down") for name in weights if name.endswith(".down")):
            parts = list(map(_layer, names(f"{name}.weight")))
            for i, down in enumerate(np.split(weights[f"{name}.down"].read(), len(parts))):
                tensors[f"{parts[i]}.lora_A.weight"] = Pending(down.shape, down.copy)
                tensors[f"{parts[i]}.lora_B.weight"] = weights[f"{name}.up.{i}"]
        write_tensors(self.path, {_WRAPPED + name: each for name, each in tensors.items()}, {"format": "pt"})

    def restore(self) -> None:
        for _, holder, key in _layers(self._model):
            setattr(holder, key, getattr(layer := getattr(holder, key), "base", layer))
        own = self._model.parameters()
        for parameter in own.values():
            parameter.trainable = True
        adapter = Adapter(self.path.parent)
        adapter.fill(self._model, self._layout, lambda name, _: own[name].source, self._packer, True)


class Adapter:
    """A folder's adapter, which is merged into its base model's weights as they are loaded."""

    def __init__(self, folder: Path) -> None:
        self._folder, settings = folder, SettingsFile(read_json(folder / ADAPTER_CONFIG), ADAPTER_CONFIG)
        settings.require("peft_type", "LORA")
        settings.require("bias", "none")
        settings.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for name in _OFF.split():
            settings.require(name, False, {}, [])
        self.rank, self.task_type = settings.whole("r", 8, 1, 1 << 16), settings.get("task_type", None)
        divisor = math.sqrt(self.rank) if settings.get("use_rslora", False) else self.rank
        self.scale = settings.positive("lora_alpha", 8) / divisor
        self.base, self.revision = settings.get("base_model_name_or_path", ""), settings.get("revision", None)
        if not self.base or not isinstance(self.base, str) or not isinstance(self.revision, str | None):
            raise InputError(f"{ADAPTER_CONFIG} must name its base model in base_model_name_or_path")
        if not (folder / ADAPTER).exists():
            raise InputError(
                f"there is no {ADAPTER}. Training first writes it after its first validation, and "
                "adapter_model.bin is a pickle, which is never read: save it again with peft"
            )

    def count_outputs(self, layout: Layout) -> int:
        """Of the head that it stores."""
        file, keys = self._open(layout)
        if (name := layout.plain(layout.names("head.weight")[0])) not in keys:
            raise InputError(f"{ADAPTER} has no {name}, which its task_type needs")
        return len(file[keys[name]])

    def fill(
        self,
        model: Model,
        layout: Layout,
        base: Callable[[str, tuple[int, ...]], Source | None],
        backend: Packer | None,
        is_filled: bool = False,
    ) -> None:
        """`base` reads the base model's weight of this name and shape, which the model may have already."""
        file, keys = self._open(layout)

        def take(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
            if name not in keys or (values := file[keys.pop(name)]).shape != shape:
                raise InputError(f"{ADAPTER} has no {name} of shape {shape}: it is for another base model")
            return np.array(values, np.float32)

        for ours, parameter in model.parameters().items():
            names, shape = list(map(layout.plain, layout.names(ours))), parameter.shape
            if is_filled and not any({name, f"{_layer(name)}.lora_A.weight"} & keys.keys() for name in names):
                continue
            source = base(ours, shape) if names[0] not in keys else None
            source, updates, first = source or take(names[0], shape).view, [], 0
            for name, rows in zip(names, part_sizes(model.config, len(names), shape[0]), strict=True):
                if name.endswith(".weight") and (down := f"{_layer(name)}.lora_A.weight") in keys:
                    up = take(f"{_layer(name)}.lora_B.weight", (rows, self.rank))
                    updates.append((first, self.scale * up, take(down, (self.rank, shape[-1]))))
                first += rows
            # A packed weight keeps its source, which must not be its own float32 values.
            packer = None if is_filled and parameter.data is not None else backend
            parameter.load(partial(_merged, source, updates) if updates else source, packer)
        if keys:
            raise InputError(f"{ADAPTER} has {min(keys)}, which is not supported or not in the base model")

    def _open(self, layout: Layout) -> tuple[TensorFile, dict[str, str]]:
        file = TensorFile(self._folder / ADAPTER)
        return file, {layout.plain(key): key for key in file}


def _merged(base: Source, updates: list[tuple[int, NDArray[Any], NDArray[Any]]]) -> NDArray[np.float32]:
    """Each update is its first row, its B and its A."""
    values = np.array(base(), np.float32, order="C")
    for first, up, down in updates:
        values[first : first + len(up)] += up @ down
    return values


def _layers(model: Model) -> Iterator[tuple[str, Module, str]]:
    for stack in ("encoder", "decoder"):
        yield from linear_layers(getattr(model, stack, None), stack)


def _layer(weight: str) -> str:
    return weight.rpartition(".")[0]
