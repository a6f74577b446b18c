"""The back end for NVIDIA GPUs of compute capability 7.5 and up."""

from functools import cache
from importlib.util import find_spec

from numbaformer.errors import DeviceError
from numbaformer.kernels.cuda.runtime.driver import NvidiaDriver
from numbaformer.kernels.cuda.runtime.memory import Memory
from numbaformer.kernels.protocol import Backend

_ordinal = 0


def choose_gpu(ordinal: int) -> None:
    """Which of the visible GPUs to open. Hiding the others would come too late after a CUDA-aware MPI."""
    global _ordinal
    _ordinal = ordinal


def open_backend(precision: str) -> Backend:
    if find_spec("numba_cuda") is None:
        raise DeviceError(
            'the cuda device needs the cuda extra: run pip install ".[cuda]" in numbaformer\'s folder, '
            "or use --device cpu"
        )
    memory = _memory()
    try:
        from numbaformer.kernels.cuda.backend import CudaBackend  # imports numba.cuda
    except ImportError as error:
        raise DeviceError(
            f"the CUDA packages do not work together ({error}): "
            'run pip install ".[cuda]" in numbaformer\'s folder'
        ) from error

    return CudaBackend(memory, precision)


@cache
def _memory() -> Memory:
    return Memory(NvidiaDriver(_ordinal))
