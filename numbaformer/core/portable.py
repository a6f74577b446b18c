"""A packed weight in a pickle: as small as it is in memory, and with the same bits on any processor."""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels import QUANTISED, get_backend
from numbaformer.kernels.protocol import WIDENED, Weight


class Portable(NamedTuple):
    precision: str  # of the back end that packs it again
    values: NDArray[Any]  # a matrix of floats, or quantised panels, which any processor can adopt
    scales: NDArray[np.float32] | None = None  # of those panels


def of(weight: Weight, device: str) -> Portable | None:
    """For a weight with no `data`. None if it is not packed either, but waits in its file."""
    if weight.storage not in weight.packed:
        return None
    precision = "float32" if weight.storage == WIDENED else weight.storage.removesuffix(" rows")
    if precision in QUANTISED:  # quantising its values a second time would change them
        _, (panels, scales) = weight.packed[weight.storage]
        return Portable(precision, panels.view(np.int32), scales)
    values = get_backend(device).unpack(weight)
    if weight.storage != "float32":
        values = values.astype(import_module("ml_dtypes").bfloat16)
    return Portable(precision, values)


def restore(weight: Weight, device: str, portable: Portable | None) -> str:
    """Pack the weight again, and give its `storage`."""
    if portable is None:
        return weight.storage
    backend = get_backend(device, portable.precision)
    if portable.scales is None:
        storage = backend.pack(weight, portable.values)
    else:
        storage = backend.adopt(weight, portable.values, portable.scales)
    assert storage is not None
    return storage
