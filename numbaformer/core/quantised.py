"""A file of quantised weights, which lie as the kernels read them, so that loading only reads them.

A quantised weight is two tensors: `NAME.panels` and `NAME.scales`. Any other is float32, under its name.
A standardised output projection has its features' means and spreads at the end of its scales.
"""

import math
from functools import partial
from pathlib import Path

import numpy as np

from numbaformer.core.module import Module
from numbaformer.core.tensor_files import LINE_BYTES, Pending, TensorFile, write_tensors
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend

WEIGHTS_PER_WORD = 8  # at most


def save_quantised(module: Module, path: Path) -> None:
    """For a module that was loaded in int8 or int4."""
    tensors = {}
    for name, parameter in module.parameters().items():
        if parameter.data is not None:
            tensors[name] = Pending(parameter.shape, parameter.numpy)
            continue
        panels, scales = parameter.packed[parameter.storage][1]
        tensors[f"{name}.panels"] = Pending(panels.shape, partial(panels.view, np.int32), "I32")
        tensors[f"{name}.scales"] = Pending(scales.shape, scales.view)
    aligned_first = sorted(tensors, key=lambda name: 4 * math.prod(tensors[name].shape) % LINE_BYTES > 0)
    write_tensors(path, {name: tensors[name] for name in aligned_first})


def load_quantised(module: Module, file: TensorFile, backend: Backend) -> None:
    """`backend` has the file's precision."""
    unused = set(file)
    for name, parameter in module.parameters().items():
        panels, scales = f"{name}.panels", f"{name}.scales"
        unused -= {name, panels, scales}
        if panels in file:
            if not parameter.adopt(backend, file.of_type(panels, "I32"), file.of_type(scales, "F32")):
                raise InputError(f"{panels} is not {backend.precision} of shape {parameter.shape}")
        elif name in file and file.shape_of(name) == parameter.shape:
            parameter.assign(file[name])
        else:
            raise InputError(f"there is no weight {name} of shape {parameter.shape}")
    if unused:
        raise InputError(f"weight {min(unused)} is not in the model")
