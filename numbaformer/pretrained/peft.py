"""Reading a LoRA adapter in peft's files, and merging it into its base model's weights as they are read."""

import math
import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Source, WeightPacker
from numbaformer.core.tensor_files import TensorFile
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.nn import Config
from numbaformer.pretrained.family import BARE, Family, HubHead
from numbaformer.pretrained.folders import ADAPTER, ADAPTER_CONFIG, readable
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.pretrained.weights import OUTPUT, TABLE, Weights, floats, part_sizes

WRAPPED = "base_model.model."  # before each of the model's own names

_VARIANTS = (
    "layer_replication trainable_token_indices alora_invocation_tokens target_parameters use_qalora "
    "arrow_config use_bdlora monteclora_config kasa_config"
)
# These say which layers to wrap, which the tensors show, or how to train.
_IRRELEVANT = re.compile(
    r"(target|exclude)_modules|layers_.*|(target_)?modules_to_tie|rank_pattern|lora_(dropout|bias)|bias|fan_in_fan_out"
    r"|(loftq|eva|corda|astra|lora_ga|velora|runtime|megatron)_config|megatron_core|qalora_group_size|inference_mode"
    r"|peft_version|task_type|auto_mapping|base_model_name_or_path|revision"
)
# peft saves these under their plain names too.
_INNER_COPY = re.compile(r".*\.(original_module|modules_to_save)\..*")
_POOLER = "pooler."  # transformers' bare encoders have one, though a sentence's vector does not pass it


class WeightNames(NamedTuple):
    """What a checkpoint calls a model's weights. A model trained from scratch has no family, and ours."""

    family: Family | None
    head: HubHead

    def of(self, ours: str) -> list[str]:
        if self.family is None:
            return [ours]
        in_backbone, names = self.family.their_names(self.head, ours)
        prefix = self.family.prefix if in_backbone and self.family.head(self.head) != BARE else ""
        return [prefix + name for name in names]

    def plain(self, theirs: str) -> str:
        return theirs.removeprefix(WRAPPED).removeprefix(self.family.prefix if self.family else "")


class Adapter:
    """An adapter's settings and tensors. A tensor is a layer's update, or a weight that is stored whole."""

    def __init__(self, folder: Path, values: Mapping[str, Any], naming: WeightNames) -> None:
        self.naming, self._settings = naming, check_settings(values)
        if not readable(folder / ADAPTER).exists():
            advice = ". adapter_model.bin is a pickle, which is never read: save it again with peft"
            is_pickled = (folder / "adapter_model.bin").exists()
            raise InputError(f"there is no {ADAPTER}{advice if is_pickled else ''}")
        file = TensorFile(folder / ADAPTER)
        self.size = file.size
        tensors: dict[str, Source] = {
            naming.plain(key).replace(".base_layer.", "."): partial(floats, file, key)
            for key in file
            if not _INNER_COPY.fullmatch(key)
        }
        self._tensors = naming.family.adapt(tensors) if naming.family else tensors

    def names(self, ours: str) -> list[str]:
        try:
            return [self.naming.plain(name) for name in self.naming.of(ours)]
        except KeyError:  # this family's head has no such parameter
            return []

    def aliases(self, name: str) -> tuple[str, ...]:
        """The modules that the model calls for a weight. T5 has two for its table."""
        return (self.naming.family.aliases.get(name) if self.naming.family else None) or (name,)

    def all_names(self, ours: str) -> list[str]:
        """Each of a weight's names, and then that name's aliases."""
        return [each for name in self.names(ours) for each in (name, *self.aliases(name))]

    def whole(self, ours: str, name: str) -> NDArray[Any] | None:
        """The weight that replaces the base model's, if there is one."""
        if name not in self._tensors:
            return None
        values = self._tensors[name]()
        return self.naming.family.our_layout(ours, values) if self.naming.family else values

    def count_rows(self, ours: str) -> int | None:
        """Of a weight that is stored whole."""
        stored = [name for name in self.all_names(ours) if name in self._tensors]
        return len(self._tensors[stored[0]]()) if stored else None

    def is_a_copy(self, name: str) -> bool:
        """peft gives each of `modules_to_save` a weight of its own, which is then tied to no other."""
        if self._settings.get("ensure_weight_tying", False):
            return False
        modules = map(self.naming.plain, self._settings.get("modules_to_save", []))
        return any(f".{module}." in f".{name}" for module in modules)

    def keys_for(self, name: str) -> set[str]:
        """The tensors that bear on one of the base model's."""
        layer, _, kind = name.rpartition(".")
        endings = ["lora_B.bias"] if kind == "bias" else []
        if kind == "weight":
            endings = ["lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B"]
            endings += ["lora_magnitude_vector"] if self._is_dora(layer) else []
        return {name, *(f"{layer}.{ending}" for ending in endings)} & self._tensors.keys()

    def updated(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """`values` plus the layer's update, if it has one."""
        if not self.keys_for(name) - {name}:
            return values
        layer, merged = name.rpartition(".")[0], np.array(values, np.float32, order="C")
        rank = self._per_layer("rank_pattern", layer, self._settings.whole("r", 8, 1, 1 << 16))
        alpha = self._per_layer("alpha_pattern", layer, self._settings.positive("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora", False) else rank)
        if values.ndim == 1:
            merged += scale * self._take(f"{layer}.lora_B.bias", values.shape)
            return merged
        rows, columns = values.shape
        if f"{layer}.lora_embedding_A" in self._tensors:
            up = self._take(f"{layer}.lora_embedding_A", (rank, rows)).T
            down = self._take(f"{layer}.lora_embedding_B", (columns, rank)).T
        else:
            up = self._take(f"{layer}.lora_B.weight", (rows, rank))
            down = self._take(f"{layer}.lora_A.weight", (rank, columns))
        merged += (scale * up) @ down
        if self._is_dora(layer):  # which learns the length of each row by itself
            if (lengths := f"{layer}.lora_magnitude_vector") not in self._tensors:
                raise InputError(f"{ADAPTER_CONFIG} says use_dora, but {ADAPTER} has no {lengths}")
            merged *= (self._take(lengths, (rows,)) / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def check_all_are_used(self, model: Model) -> None:
        unused = {name for name in self._tensors if not name.startswith(_POOLER)}
        for ours in (*model.parameters(), OUTPUT):
            for name in self.all_names(ours):
                unused -= self.keys_for(name)
        if unused:
            raise InputError(f"{ADAPTER} has {min(unused)}, which is not supported or not in the base model")

    def _is_dora(self, layer: str) -> bool:
        return bool(self._settings.get("use_dora", False)) and f"{layer}.lora_A.weight" in self._tensors

    def _per_layer(self, setting: str, layer: str, usual: Any) -> Any:
        """The value of the first pattern that matches the end of the layer's name."""
        prefix = self.naming.family.prefix if self.naming.family else ""
        for pattern, value in self._settings.get(setting, {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (layer, prefix + layer)):
                return value
        return usual

    def _take(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self._tensors or (values := self._tensors[name]()).shape != shape:
            raise InputError(f"{ADAPTER} has no {name} of shape {shape}: it is for another base model")
        return np.array(values, np.float32)


def check_settings(values: Mapping[str, Any]) -> SettingsFile:
    settings = SettingsFile(values, ADAPTER_CONFIG)
    settings.require("peft_type", "LORA")
    # The other ways to start an adapter change the base model's weights too.
    settings.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for name in _VARIANTS.split():
        settings.require(name, False, {}, [])
    for name in ("rank_pattern", "alpha_pattern"):
        patterns = settings.within(name)
        for pattern in settings.get(name, {}):
            patterns.positive(pattern, None)
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise InputError(f"{name} has {pattern!r:.40}, which is no pattern: {error}") from None
    modules = settings.get("modules_to_save", [])
    if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
        raise InputError(f"modules_to_save must be a list of names, not {modules!r:.40} ({ADAPTER_CONFIG})")
    settings.ignore("r", "lora_alpha", "use_rslora", "use_dora", "ensure_weight_tying")
    settings.report_unread(_IRRELEVANT)
    return settings


class AdaptedWeights(Weights):
    """The weights of a base model, as an adapter changes them."""

    def __init__(self, adapter: Adapter, base: Weights, config: Config) -> None:
        self._adapter, self._base, self._config = adapter, base, config
        self.size = base.size + adapter.size

    def has(self, ours: str) -> bool:
        return self._base.has(ours) or self._adapter.count_rows(ours) is not None

    def changes(self, ours: str) -> bool:
        return any(map(self._adapter.keys_for, self._adapter.all_names(ours)))

    def are_tied(self) -> bool:
        if not self._base.are_tied():
            return False
        if not self._adapter.names(OUTPUT) or not (self.changes(TABLE) or self.changes(OUTPUT)):
            return True
        shape = self._config.vocab_size, self._config.width
        return np.array_equal(self.read(TABLE, shape), self.read(OUTPUT, shape))

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if ours in (TABLE, OUTPUT):
            return self._matrix_of_tokens(ours, shape)
        if not self.changes(ours):
            return self._base.read(ours, shape)
        names = self._adapter.names(ours)
        sizes = part_sizes(self._config, len(names), shape[0])
        base = cache(partial(self._base.read, ours, shape))  # which a new head does not have
        merged, first = [], 0
        for name, rows in zip(names, sizes, strict=True):
            values = self._adapter.whole(ours, name)
            if values is None:
                values = base()[first : first + rows]
            merged.append(self._adapter.updated(name, values))
            first += rows
        return _checked(names[0], merged[0] if len(merged) == 1 else np.concatenate(merged), shape)

    def fill(self, model: Model, backend: WeightPacker | None) -> None:
        super().fill(model, backend)
        self._adapter.check_all_are_used(model)

    def _matrix_of_tokens(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Several modules may share it in the base model, and an adapter may change any one of them."""
        adapter = self._adapter
        [name] = adapter.names(ours)
        versions = []
        for module in adapter.aliases(name):
            values = adapter.whole(ours, module)
            if values is None:
                values = self._shared(ours, shape)
            versions.append(adapter.updated(module, _checked(module, values, shape)))
        if not all(np.array_equal(versions[0], other) for other in versions[1:]):
            modules = " and ".join(adapter.aliases(name))
            raise InputError(
                f"{modules} differ, by modules_to_save or target_modules, which is not supported"
            )
        return versions[0]

    def _shared(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A stored matrix that is no copy replaces the base model's in every module that is tied to it."""
        adapter, other = self._adapter, OUTPUT if ours == TABLE else TABLE
        tied = [ours, other] if self.changes(other) and self._base.are_tied() else [ours]
        for weight in tied:
            for module in adapter.all_names(weight):
                if not adapter.is_a_copy(module) and (values := adapter.whole(ours, module)) is not None:
                    return values
        return self._base.read(ours, shape)


def _checked(name: str, values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if values.shape != shape:
        raise InputError(f"{ADAPTER} has no {name} of shape {shape}: it is for another base model")
    return values
