"""The back ends. Each is imported, and so compiled, only when it is first asked for."""

from functools import cache
from importlib import import_module

from numbaformer.errors import InputError
from numbaformer.kernels.projections import Projections
from numbaformer.kernels.protocol import Backend

QUANTISED = "int8", "int4"
PRECISIONS = {"cpu": ("float32", "bfloat16", *QUANTISED), "cuda": ("float32", "tf32", "bfloat16")}


def get_backend(device: str = "cpu", precision: str = "float32") -> Backend:
    """The kernels of one device in one precision. There is no falling back to another."""
    if device not in PRECISIONS:
        raise InputError(f"device must be one of {', '.join(PRECISIONS)}, not {device!r}")
    if precision not in PRECISIONS[device]:
        offered = ", ".join(PRECISIONS[device])
        raise InputError(f"precision {precision!r} is not available on {device}, which offers {offered}")
    return _open(device, precision)


def training_projections(device: str = "cpu", precision: str = "float32") -> Projections:
    """In training, int8 is mixed precision: the float32 back end, with 8-bit products in linear layers."""
    backend = get_backend(device, precision)
    if precision != "int8":
        return Projections(backend)
    mixed: Projections = import_module(f"{__name__}.{device}.mixed.projections").MixedProjections(
        get_backend(device)
    )
    return mixed


@cache
def _open(device: str, precision: str) -> Backend:
    backend: Backend = import_module(f"{__name__}.{device}").open_backend(precision)
    return backend
