"""A checkpoint's tensors to our parameters, and back."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Packer, Parameter
from numbaformer.core.tensor_files import Pending, TensorFile
from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.models import Model
from numbaformer.models.sizes import check_stored_size
from numbaformer.nn import Config
from numbaformer.pretrained.family import Family

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ROW = "final_logits_bias"
# transformers has two names for a masked language model's output bias, and files hold either or both.
_TWINS = {"cls.predictions.decoder.bias": "cls.predictions.bias", "lm_head.decoder.bias": "lm_head.bias"}


class Tensors:
    """The tensors of one safetensors file or of several shards, read one at a time under our names."""

    def __init__(self, folder: Path, family: Family, task: str, config: Config) -> None:
        self._family, self._task, self._config = family, task, config
        index = {"": _WHOLE} if (folder / _WHOLE).exists() else read_json(folder / _INDEX).get("weight_map")
        if not index:
            raise InputError(
                f"there is no {_WHOLE}. Weights in a pickle, such as pytorch_model.bin, can run code and are "
                "never read. If you trust them, convert them: load the model and its tokenizer in "
                'transformers, and call save_pretrained("FOLDER") on each. A Hub model may have a converted '
                "revision too, such as NAME@refs/pr/1"
            )
        files = [TensorFile(folder / Path(name).name) for name in set(index.values())]
        self._places: dict[str, tuple[Any, str]] = {
            self._plain(key): (file, key) for file in files for key in file
        }
        for name, twin in _TWINS.items():
            if twin in self._places:
                self._places.setdefault(name, self._places[twin])
        for name, others in family.aliases.items():
            for other in self._places.keys() & others:
                self._places.setdefault(name, self._places[other])
        layers = config.encoder_layers + config.decoder_layers
        check_stored_size(config, layers, sum(file.size for file in files))
        for name in self._places:
            if any(int(number) >= layers for number in re.findall(r"\.(\d+)\.", name)[:1]):
                raise InputError(f"there is a tensor {name}, but config.json says {layers} layers")

    def fill(self, model: Model, backend: Packer | None) -> None:
        for name, parameter in model.parameters().items():
            parameter.load(partial(self.read, name, parameter.shape), backend)

    def spare(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
        """A weight of the backbone that only another head uses, such as BERT's pooler."""
        is_there = ours.rpartition(".")[0] in self._family.names and self.has(ours)
        return self.read(ours, shape) if is_there else None

    def are_tied(self) -> bool:
        """transformers keeps a stored output matrix that differs, whatever `config.json` says."""
        shape = self._config.vocab_size, self._config.width
        if not (self.has("embedding.table") and self.has("output")):
            return True
        return np.array_equal(self.read("embedding.table", shape), self.read("output", shape))

    def has(self, ours: str) -> bool:
        try:
            return all(name in self._places for name in self._family.their_names(self._task, ours)[1])
        except KeyError:  # this family's head has no such parameter
            return False

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if ours == "embedding.table" and self._config.tie_embeddings and not self.has(ours):
            ours = "output" if self.has("output") else ours  # either of two tied matrices may be stored
        if ours == "output_bias" and self._config.output_bias:  # it is stored as a row, unless it is 0
            file, key = self._places.get(_ROW, ({_ROW: np.zeros(shape)}, _ROW))
            if file[key].size != shape[0]:
                raise InputError(
                    f"the tensor {key} has shape {file[key].shape}, but config.json says {shape}"
                )
            return np.asarray(file[key]).reshape(shape)
        names, parts = self._family.their_names(self._task, ours)[1], []
        flipped, skipped = _layout(self._family, ours)
        for name, rows in zip(names, part_sizes(self._config, len(names), shape[0]), strict=True):
            if name not in self._places:
                raise InputError(f"the tensor {name} is missing")
            (file, key), wanted = self._places[name], (rows + skipped, *shape[1:])[:: -1 if flipped else 1]
            if (values := file[key]).dtype.kind == "i":
                raise InputError(f"the tensor {key} is I64, not float32, float16 or bfloat16")
            if values.shape != wanted:
                raise InputError(f"the tensor {key} has shape {values.shape}, but config.json says {wanted}")
            parts.append((values.T if flipped else values)[skipped:])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _plain(self, name: str) -> str:
        renamed = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        return renamed.removeprefix(self._family.prefix)


def as_checkpoint(
    family: Family, task: str, model: Model, read: Callable[[Parameter], NDArray[Any]] = Parameter.numpy
) -> dict[str, Pending]:
    """What `read` gives for each parameter, named and laid out as transformers has it."""

    def part(parameter: Parameter, rows: slice, flipped: bool, skipped: int) -> NDArray[Any]:
        values = read(parameter)[rows]
        padded = np.concatenate([np.zeros_like(values[:skipped]), values]) if skipped else values
        return padded.T if flipped else padded

    tensors, prefix = {}, "" if family.head(task).ending == "Model" else family.prefix
    for ours, parameter in model.parameters().items():
        (in_backbone, names), (flipped, skipped) = family.their_names(task, ours), _layout(family, ours)
        edges = np.cumsum([0, *part_sizes(model.config, len(names), parameter.shape[0])]).tolist()
        for name, (start, stop) in zip(names, pairwise(edges), strict=True):
            shape = (stop - start + skipped, *parameter.shape[1:])[:: -1 if flipped else 1]
            values = partial(part, parameter, slice(start, stop), flipped, skipped)
            tensors[prefix * in_backbone + name] = Pending((1, *shape) if name == _ROW else shape, values)
    return tensors | {twin: tensors[name] for name, twin in _TWINS.items() if name in tensors}


def _layout(family: Family, ours: str) -> tuple[bool, int]:
    """Whether the checkpoint's tensor is transposed, and how many rows come before ours."""
    skipped = family.first_position if ours.endswith("embedding.positions") else 0
    return family.transposed and ".blocks." in ours, skipped


def part_sizes(config: Config, parts: int, rows: int) -> list[int]:
    """Three parts are the queries, keys and values."""
    keys = config.key_width
    return [rows - 2 * keys, keys, keys] if parts == 3 else [rows // parts] * parts
