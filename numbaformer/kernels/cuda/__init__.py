"""The back end for NVIDIA GPUs of compute capability 8.0 and up."""

from functools import cache
from importlib.util import find_spec

from numbaformer.errors import DeviceError
from numbaformer.kernels.cuda.driver import NvidiaDriver
from numbaformer.kernels.cuda.memory import Memory
from numbaformer.kernels.protocol import Backend


def open_backend(precision: str) -> Backend:
    if find_spec("numba_cuda") is None:
        raise DeviceError(
            'the cuda device needs the cuda extra: run pip install ".[cuda]" in numbaformer\'s folder, '
            "or use --device cpu"
        )
    memory = _memory()
    from numbaformer.kernels.cuda.backend import CudaBackend  # imports numba.cuda

    return CudaBackend(memory, precision)


@cache
def _memory() -> Memory:
    return Memory(NvidiaDriver())
