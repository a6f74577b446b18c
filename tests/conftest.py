"""Which back end the device-independent tests run on, and how many examples a property gets."""

import gc
import io
import os
import shutil
import signal
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from numbaformer.cli import main
from numbaformer.kernels import get_backend

Result = namedtuple("Result", "status output errors")
_OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_OFFLINE += ["--disable-component-update", "--disable-sync"]
# Tiny models gain nothing from optimised WebAssembly, which takes half a second to compile at each visit.
_UNOPTIMISED = "--js-flags=--no-wasm-tier-up --no-wasm-dynamic-tiering"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--precision", default="float32", help="for the kernel properties")
    parser.addoption("--examples", type=int, default=25, help="how many cases each kernel property gets")
    parser.addoption("--downloads", action="store_true", help="also compare real Hugging Face checkpoints")
    parser.addoption("--optimum", help="a Python that has optimum-onnx, to load our exports with")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job would ignore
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
def real(request):
    """The folder of data sets beside the clone, for a test that also downloads a model."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not request.config.getoption("--downloads") or not folder.is_dir():
        pytest.skip(f"it needs --downloads, and the data sets in {folder}")
    return folder


@pytest.fixture
def backend(request, device):
    return get_backend(device, request.config.getoption("--precision"))


@pytest.fixture
def examples(request):
    return request.config.getoption("--examples")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("it needs chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom the sandbox cannot start
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_OFFLINE, _UNOPTIMISED], chromium_sandbox=not is_root
        )


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `numbaformer WORDS` in a scratch folder that holds a copy of tests/cases."""
    shutil.copytree(Path(__file__).with_name("cases"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(words, *more, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
        with pytest.raises(SystemExit) as stopped:
            main([*words.split(), *map(str, more)])
        return Result(stopped.value.code, *capsys.readouterr())

    return command
