"""Without `--device cuda`, these tests run the real back end on the PTX interpreter."""

import pytest

pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")

from numbaformer import kernels
from numbaformer.kernels import cuda
from numbaformer.kernels.cuda.memory import Memory
from tests.ptx import EmulatedDriver


@pytest.fixture
def emulate(monkeypatch):
    """Makes `device="cuda"` mean a new emulated GPU, and returns its driver."""

    def install(**options):
        memory = Memory(EmulatedDriver(**options))
        monkeypatch.setattr(cuda, "_memory", lambda: memory)
        kernels._open.cache_clear()
        return memory.driver

    yield install
    kernels._open.cache_clear()


@pytest.fixture
def gpu(device, emulate):
    """The real GPU when it was asked for, or else an emulated one."""
    if device != "cuda":
        emulate(capability=(9, 0))
    return kernels.get_backend("cuda").driver
