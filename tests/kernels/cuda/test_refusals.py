"""Each reason not to have a GPU gives one message that says what to do, and never the CPU instead."""

import pytest

import numbaformer as nf
from numbaformer.kernels import cuda, get_backend
from numbaformer.kernels.cuda.runtime import driver


class Library:
    """Answers the driver's first questions as a machine of this description would."""

    def __init__(self, status=0, version=13000, capability=(9, 0)):
        self.status, self.version, self.capability = status, version, capability

    def cuInit(self, flags):
        return self.status

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuDeviceGetName(self, name, size, gpu):
        name.value = b"Some GPU"

    def cuDeviceGetAttribute(self, value, attribute, gpu):
        value._obj.value = self.capability[attribute - 75]

    def __getattr__(self, name):
        return lambda *arguments: 0


def missing_library():
    raise OSError


@pytest.mark.parametrize(
    ("library", "message"),
    [
        (missing_library, "no NVIDIA driver was found: install one"),
        (lambda: Library(status=100), "no usable GPU .* check nvidia-smi"),
        (lambda: Library(capability=(6, 0)), "Some GPU has compute capability 6.0, and the kernels need 7.5"),
        (lambda: Library(version=11080), "supports CUDA 11.8, .* update it"),
    ],
)
def test_an_unsuitable_machine_is_told_what_to_do(library, message, monkeypatch):
    monkeypatch.setattr(driver, "_library", library)
    monkeypatch.setattr(cuda, "_memory", cuda._memory.__wrapped__)
    with pytest.raises(nf.DeviceError, match=message):
        nf.Run("cuda")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    with pytest.raises(nf.DeviceError, match=r'pip install "\.\[cuda\]"'):
        nf.Run("cuda")


def test_running_out_of_memory_says_what_to_lower_and_leaves_the_gpu_usable(device, emulate):
    if device != "cuda":
        emulate(memory_limit=1 << 20)
    backend = get_backend("cuda")
    with pytest.raises(nf.DeviceError, match=r"out of memory .* lower --batch-size"):
        backend.empty((1 << 20, 1 << 20))
    assert nf.Run("cuda").tensor([[[1.5]]]).numpy() == 1.5


def test_idle_blocks_are_given_back_before_memory_runs_out(emulate):
    emulate(memory_limit=1 << 20)
    backend = get_backend("cuda")
    backend.empty((128, 1024))
    assert backend.empty((192, 1024)).shape == (192, 1024)
    assert backend.memory.held == 192 * 4096
