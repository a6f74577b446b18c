"""A checkpoint's tensors to our parameters, and back."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy, and so safetensors, what bfloat16 is)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.models import Encoder, Model
from numbaformer.models.sizes import check_stored_size
from numbaformer.nn import Config
from numbaformer.pretrained.family import Architecture

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# transformers has two names for a masked language model's output bias, and files hold either or both.
_TWINS = {"cls.predictions.decoder.bias": "cls.predictions.bias", "lm_head.decoder.bias": "lm_head.bias"}


class Tensors:
    """The tensors of one safetensors file or of several shards, read one at a time."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._architecture, self._places = architecture, dict[str, tuple[Any, str]]()
        files = (
            [_WHOLE]
            if (folder / _WHOLE).exists()
            else set(read_json(folder / _INDEX).get("weight_map", {}).values())
        )
        if not files:
            raise InputError(
                f"there is no {_WHOLE}. Weights in a pickle, such as pytorch_model.bin, can run code and are "
                "not read: convert them to safetensors"
            )
        for name in files:
            try:
                file: Any = safe_open(folder / Path(name).name, "numpy")
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {name}: {error}") from None
            self._places |= {self._plain(key): (file, key) for key in file.keys()}  # noqa: SIM118
        for name, twin in _TWINS.items():
            if twin in self._places:
                self._places.setdefault(name, self._places[twin])

    def fill(self, model: Model) -> None:
        """Set every parameter."""
        for name, parameter in model.parameters().items():
            parameter.assign(self.read(type(model), model.config, name, parameter.shape))
        layers = model.config.encoder_layers + model.config.decoder_layers
        for name in self._places:
            if any(int(number) >= layers for number in re.findall(r"\.(\d+)\.", name)[:1]):
                raise InputError(f"there is a tensor {name}, but config.json says {layers} layers")

    def are_tied(self, kind: type[Model], config: Config) -> bool:
        """transformers keeps a stored output matrix that differs, whatever `config.json` says."""
        names = "embedding.table", "output"
        if "output" not in self._architecture.heads[kind][1] or not all(
            self.has(kind, name) for name in names
        ):
            return True
        table, output = (self.read(kind, config, name, (config.vocab_size, config.width)) for name in names)
        return np.array_equal(table, output)

    def check_size(self, config: Config) -> None:
        """A `config.json` that asks for more than the files hold is refused before it is built."""
        layers = config.encoder_layers + config.decoder_layers
        check_stored_size(
            config, layers, sum(math.prod(f.get_slice(k).get_shape()) for f, k in self._places.values())
        )

    def has(self, kind: type[Model], ours: str) -> bool:
        return all(name in self._places for name in self._architecture.names(kind, ours)[1])

    def read(self, kind: type[Model], config: Config, ours: str, shape: tuple[int, ...]) -> NDArray[Any]:
        architecture = self._architecture
        if ours == "embedding.table" and config.tie_embeddings and not self.has(kind, ours):
            stand_in = architecture.heads[kind][1].get("output")  # either of two tied matrices may be stored
            ours = "output" if stand_in in self._places else ours
        names, parts = architecture.names(kind, ours)[1], []
        flipped, skipped = _layout(architecture, ours)
        for name, rows in zip(names, _part_sizes(config, len(names), shape[0]), strict=True):
            if name not in self._places:
                raise InputError(f"the tensor {name} is missing")
            (file, key), wanted = self._places[name], (rows + skipped, *shape[1:])[:: -1 if flipped else 1]
            if (dtype := file.get_slice(key).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise InputError(f"the tensor {key} is {dtype}, not float32, float16 or bfloat16")
            if (values := file.get_tensor(key)).shape != wanted:
                raise InputError(f"the tensor {key} has shape {values.shape}, but config.json says {wanted}")
            parts.append((values.T if flipped else values)[skipped:])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _plain(self, name: str) -> str:
        renamed = re.sub(
            r"LayerNorm\.beta$", "LayerNorm.bias", name.replace("LayerNorm.gamma", "LayerNorm.weight")
        )
        return renamed.removeprefix(self._architecture.prefix)


def as_checkpoint(
    architecture: Architecture, model: Model, arrays: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """An array for each parameter, such as its values, named and laid out as transformers has them."""
    tensors, prefix = {}, "" if type(model) is Encoder else architecture.prefix
    for ours, values in arrays.items():
        in_body, names = architecture.names(type(model), ours)
        flipped, skipped = _layout(architecture, ours)
        cuts = np.cumsum(_part_sizes(model.config, len(names), len(values)))[:-1]
        for name, part in zip(names, np.split(values, cuts), strict=True):
            padded = np.concatenate([np.zeros_like(part[:skipped]), part])
            tensors[prefix * in_body + name] = np.ascontiguousarray(padded.T if flipped else padded)
    return tensors | {twin: tensors[name] for name, twin in _TWINS.items() if name in tensors}


def _layout(architecture: Architecture, ours: str) -> tuple[bool, int]:
    """Whether the checkpoint's tensor is transposed, and how many rows come before ours."""
    skipped = architecture.first_position if ours == "embedding.positions" else 0
    return architecture.transposed and ".blocks." in ours, skipped


def _part_sizes(config: Config, parts: int, rows: int) -> list[int]:
    """Three parts are the queries, keys and values."""
    return [config.width, config.key_width, config.key_width] if parts == 3 else [rows // parts] * parts
