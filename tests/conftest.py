"""Which back end the device-independent tests run on, and how many examples a property gets."""

import os

import pytest

from numbaformer.kernels import get_backend


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--precision", default="float32", help="for the kernel properties")
    parser.addoption("--examples", type=int, default=25, help="how many cases each kernel property gets")
    parser.addoption("--downloads", action="store_true", help="also compare real Hugging Face checkpoints")


def pytest_configure(config):
    if not config.getoption("--downloads"):
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def backend(request, device):
    return get_backend(device, request.config.getoption("--precision"))


@pytest.fixture
def examples(request):
    return request.config.getoption("--examples")
