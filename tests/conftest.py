"""Which back end the device-independent tests run on, and how many examples a property gets."""

import gc
import os

import pytest

from numbaformer.kernels import get_backend


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--precision", default="float32", help="for the kernel properties")
    parser.addoption("--examples", type=int, default=25, help="how many cases each kernel property gets")
    parser.addoption("--downloads", action="store_true", help="also compare real Hugging Face checkpoints")
    parser.addoption("--optimum", help="a Python that has optimum-onnx, to load our exports with")
    parser.addoption("--node", action="store_true", help="also run the transformers.js example")


def pytest_configure(config):
    os.environ.setdefault(
        "OMP_WAIT_POLICY", "passive"
    )  # a spinning thread would starve the other test process
    if not config.getoption("--downloads"):
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_finish():
    """Compiling makes objects by the million, and each full collection would walk all of PyTorch's too."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def backend(request, device):
    return get_backend(device, request.config.getoption("--precision"))


@pytest.fixture
def examples(request):
    return request.config.getoption("--examples")
