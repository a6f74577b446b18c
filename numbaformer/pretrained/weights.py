"""A folder's weights to our parameters, and back."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter, Source, WeightPacker
from numbaformer.core.quantised import WEIGHTS_PER_WORD, load_quantised
from numbaformer.core.tensor_files import Pending, TensorFile
from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.nn import Config
from numbaformer.pretrained.family import BARE, Family, HubHead
from numbaformer.pretrained.folders import INDEX, readable
from numbaformer.training.records import WEIGHTS

TABLE, OUTPUT = "embedding.table", "output"  # the two matrices that may be tied


class Weights:
    """A model's weights, which are read one at a time under our names."""

    size: int  # how many numbers the files hold

    def has(self, ours: str) -> bool:
        raise NotImplementedError

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Of two tied matrices, either name reads the one."""
        raise NotImplementedError

    def are_tied(self) -> bool:
        """Whether the output matrix is the embedding table."""
        raise NotImplementedError

    def fill(self, model: Model, backend: WeightPacker | None) -> None:
        """For a `backend`, the matrices are kept only packed."""
        for name, parameter in model.parameters().items():
            parameter.load(partial(self.read, name, parameter.shape), backend)


class OurWeights(Weights):
    """The file that `train`, `save` or `quantize` wrote."""

    def __init__(self, folder: Path, precision: str | None) -> None:
        if not readable(folder / WEIGHTS).exists():
            raise InputError(f"there is no {WEIGHTS}")
        self._file, self._precision = TensorFile(folder / WEIGHTS), precision
        self.size = self._file.size * (WEIGHTS_PER_WORD if precision else 1)

    def has(self, ours: str) -> bool:
        return ours in self._file or f"{ours}.panels" in self._file

    def are_tied(self) -> bool:
        return not self.has(OUTPUT)

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        ours = TABLE if ours == OUTPUT and self.are_tied() else ours
        if self._precision and f"{ours}.panels" in self._file:
            return self._dequantised(ours, shape, self._precision)
        if ours not in self._file or (values := self._file[ours]).shape != shape:
            raise InputError(f"{self._file.name} has no weight {ours} of shape {shape}")
        return values

    def fill(self, model: Model, backend: WeightPacker | None) -> None:
        try:
            if self._precision:
                return load_quantised(model, self._file, get_backend("cpu", self._precision))
            model.check_weights(self._file)
        except InputError as error:
            raise InputError(f"{WEIGHTS} does not fit its config.json: {error}") from None
        return super().fill(model, backend)

    def _dequantised(self, ours: str, shape: tuple[int, ...], precision: str) -> NDArray[Any]:
        weight = Parameter.zeros(*shape)
        weight.is_table = ours in (TABLE, OUTPUT)
        weight.is_matrix = ours != TABLE or self.are_tied()
        panels = self._file.of_type(f"{ours}.panels", "I32")
        scales = self._file.of_type(f"{ours}.scales", "F32")
        if not weight.adopt(get_backend("cpu", precision), panels, scales):
            raise InputError(f"{ours}.panels is not {precision} of shape {shape}")
        return weight.numpy()


class TheirWeights(Weights):
    """The file, or the shards, that transformers wrote."""

    def __init__(self, folder: Path, family: Family, head: HubHead) -> None:
        self._family, self._head, self._config = family, head, family.read_config()
        files = [TensorFile(readable(path)) for path in _shards(folder)]
        self.size = sum(file.size for file in files)
        self._tensors = family.adapt(
            {key.removeprefix(family.prefix): partial(floats, file, key) for file in files for key in file}
        )
        for name, others in family.aliases.items():
            for other in self._tensors.keys() & others:
                self._tensors.setdefault(name, self._tensors[other])
        layers = self._config.encoder_layers + self._config.decoder_layers
        for name in self._tensors:
            if (number := re.search(r"\.(\d+)\.", name)) and int(number[1]) >= layers:
                raise InputError(f"there is a tensor {name}, but config.json says {layers} layers")

    def has(self, ours: str) -> bool:
        try:
            return all(name in self._tensors for name in self._names(ours))
        except KeyError:  # this family's head has no such parameter
            return False

    def are_tied(self) -> bool:
        """transformers keeps a stored output matrix that differs, whatever `config.json` says."""
        if not (self._config.tie_embeddings and self.has(TABLE) and self.has(OUTPUT)):
            return self._config.tie_embeddings
        shape = self._config.vocab_size, self._config.width
        return np.array_equal(self.read(TABLE, shape), self.read(OUTPUT, shape))

    def read(self, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if ours in (TABLE, OUTPUT) and self._config.tie_embeddings and not self.has(ours):
            ours = OUTPUT if self.has(OUTPUT) else TABLE  # either of two tied matrices may be stored
        names, parts = self._names(ours), []
        for name, rows in zip(names, part_sizes(self._config, len(names), shape[0]), strict=True):
            parts.append(self._part(ours, name, (rows, *shape[1:])))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _part(self, ours: str, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self._tensors:
            if name in self._family.optional:
                return np.zeros(shape, np.float32)
            raise InputError(f"the tensor {name} is missing")
        values = self._family.our_layout(ours, self._tensors[name]())
        if name in self._family.optional and len(values) == self._config.vocab_size < shape[0]:
            values = np.pad(values, (0, shape[0] - len(values)))  # for the tokens that an adapter adds
        if values.shape != shape:
            raise InputError(f"the tensor {name} has shape {values.shape}, but config.json says {shape}")
        return values

    def _names(self, ours: str) -> list[str]:
        return self._family.their_names(self._head, ours)[1]


def floats(file: TensorFile, key: str) -> NDArray[Any]:
    if (values := file[key]).dtype.kind == "i":
        raise InputError(f"the tensor {key} is I64, not float32, float16 or bfloat16")
    return values


def _shards(folder: Path) -> list[Path]:
    if readable(folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if index := read_json(readable(folder / INDEX)).get("weight_map"):
        return sorted({folder / Path(name).name for name in index.values()})
    raise InputError(
        f"there is no {WEIGHTS}. Weights in a pickle, such as pytorch_model.bin, can run code and are "
        "never read. If you trust them, convert them: load the model and its tokenizer in "
        'transformers, and call save_pretrained("FOLDER") on each. A Hub model may have a converted '
        "revision too, such as NAME@refs/pr/1"
    )


def as_checkpoint(
    family: Family, head: HubHead, model: Model, read: Callable[[Parameter], NDArray[Any]] = Parameter.numpy
) -> dict[str, Pending]:
    """What `read` gives for each parameter, named and laid out as transformers has it."""
    tensors, prefix = {}, "" if family.head(head) == BARE else family.prefix
    for ours, parameter in model.parameters().items():
        in_backbone, names = family.their_names(head, ours)
        edges = np.cumsum([0, *part_sizes(model.config, len(names), parameter.shape[0])]).tolist()
        for name, (start, stop) in zip(names, pairwise(edges), strict=True):
            shape = stop - start, *parameter.shape[1:]
            part = Pending(shape, partial(_rows, partial(read, parameter), start, stop))
            tensors[prefix + name if in_backbone else name] = family.their_layout(ours, part)
    return family.unadapt(tensors)


def _rows(source: Source, start: int, stop: int) -> NDArray[Any]:
    return source()[start:stop]


def part_sizes(config: Config, parts: int, rows: int) -> list[int]:
    """Three parts are the queries, keys and values."""
    keys = config.key_width
    return [rows - 2 * keys, keys, keys] if parts == 3 else [rows // parts] * parts
