"""Without `--device cuda`, these tests run the real back end on the PTX interpreter."""

import pytest

pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")

from numbaformer import kernels
from numbaformer.kernels import cuda
from numbaformer.kernels.cuda.runtime import launch
from numbaformer.kernels.cuda.runtime.memory import Memory
from tests.ptx import EmulatedDriver


@pytest.fixture(autouse=True)
def _new_back_ends():
    kernels._open.cache_clear()
    yield
    kernels._open.cache_clear()


@pytest.fixture
def emulate(monkeypatch):
    """Makes `device="cuda"` mean a new emulated GPU, and returns its driver."""

    def install(**options):
        memory = Memory(EmulatedDriver(**options))
        monkeypatch.setattr(cuda, "_memory", lambda: memory)
        return memory.driver

    return install


@pytest.fixture
def idle(emulate, monkeypatch):
    """Like `emulate`, but its kernels do not run. It returns the list of their launches."""

    def install(**options):
        driver, launches = emulate(capability=(9, 0), **options), []
        kernels._open.cache_clear()
        monkeypatch.setattr(launch, "ptx_of", lambda *_: "")
        monkeypatch.setattr(driver, "load", lambda *_: None)
        monkeypatch.setattr(driver, "launch", lambda *call: launches.append(call))
        monkeypatch.setattr(driver, "download", lambda array, _: array.fill(array.dtype.kind != "u"))
        return launches

    return install


@pytest.fixture
def gpu(device, emulate):
    """The driver of the real GPU when that was asked for, or else of an emulated Hopper."""
    return cuda._memory().driver if device == "cuda" else emulate(capability=(9, 0))


@pytest.fixture
def real_gpu(device, gpu):
    if device != "cuda":
        pytest.skip("needs a real GPU: pass --device cuda")
    return gpu
