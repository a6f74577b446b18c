"""The calls into NVIDIA's library, against a stand-in built from NVIDIA's header."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest

from numbaformer import DeviceError
from numbaformer.kernels import cuda
from numbaformer.kernels.cuda.epilogue import elementwise_kernel
from numbaformer.kernels.cuda.runtime import driver, launch
from numbaformer.kernels.cuda.runtime.launch import Variant, ptx_of


@pytest.fixture
def library(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    header = next(file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda.h")
    built, source = tmp_path / "stand_in.so", Path(__file__).with_name("stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{header.parent}", "-o", built, source], check=True)
    library = ctypes.CDLL(str(built))
    monkeypatch.setattr(driver, "_library", lambda: library)
    return library


def test_an_upload_larger_than_all_the_pinned_memory_arrives_whole(library):
    gpu, values = driver.NvidiaDriver(), np.arange(7_000_001, dtype=np.int32)
    assert (gpu.name, gpu.capability, gpu.free_memory()) == ("Stand-in", (8, 6), 5 << 30)
    address, sent, back = gpu.allocate(values.nbytes), values.copy(), np.empty_like(values)
    gpu.upload(address, sent)
    sent[:] = -1
    gpu.zero(address + 4, 8)
    gpu.download(back, address)
    gpu.free(address)
    values[1:3] = 0
    np.testing.assert_array_equal(back, values)


def test_a_launch_from_a_new_thread_carries_its_shape_and_arguments(library):
    gpu, arguments = driver.NvidiaDriver(), bytes([0, 1, 0, 255] * 9)
    function = gpu.load(ptx_of(elementwise_kernel, Variant("float32", (8, 6), True)), 70_000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.launch, function, (100_000, 3, 2), 256, 70_000, arguments).result()
    assert list((ctypes.c_uint * 7).in_dll(library, "launch_shape")) == [100_000, 3, 2, 256, 1, 1, 70_000]
    size = ctypes.c_uint.in_dll(library, "launch_size").value
    assert (ctypes.c_char * size).in_dll(library, "launch_arguments").raw == arguments


def test_a_graph_is_captured_on_a_stream_of_its_own_then_replayed_and_freed(library):
    def count(name):
        return ctypes.c_uint.in_dll(library, name).value

    gpu = driver.NvidiaDriver()
    function = gpu.load(ptx_of(elementwise_kernel, Variant("float32", (8, 6), True)), 0)
    launch = function, (2, 1, 1), 256, 0, b"abcd"
    graph = gpu.load_graph([launch] * 3)
    gpu.launch(*launch)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.launch_graph, graph).result()
    assert (count("captured"), count("replays"), count("graphs")) == (3, 1, 1)
    gpu.free_graph(graph)
    assert count("graphs") == 0


def test_our_context_is_current_although_another_library_chose_another_gpu(library):
    gpu = driver.NvidiaDriver()
    function = gpu.load(ptx_of(elementwise_kernel, Variant("float32", (8, 6), True)), 0)
    address, values = gpu.allocate(8), np.zeros(2, np.int32)
    for entry in (
        lambda: gpu.allocate(8),
        lambda: gpu.upload(address, np.array([3, 4], np.int32)),
        lambda: gpu.launch(function, (1, 1, 1), 32, 0, b"abcd"),
        lambda: gpu.launch_graph(gpu.load_graph([(function, (1, 1, 1), 32, 0, b"abcd")])),
        lambda: gpu.download(values, address),
    ):
        library.cuCtxSetCurrent(ctypes.c_void_p(0x99))
        entry()
    assert values.tolist() == [3, 4]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_is_told_to_spawn_and_frees_nothing_of_its_parent(library):
    gpu = driver.NvidiaDriver()
    address = gpu.allocate(8)
    if (child := os.fork()) == 0:
        status = 1
        try:
            gpu.free(address)
            with pytest.raises(DeviceError, match=r"forked.*spawn"):
                gpu.allocate(8)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    gpu.free(address)


def test_failures_become_errors_that_name_the_call(library):
    gpu = driver.NvidiaDriver()
    with pytest.raises(MemoryError):
        gpu.allocate(1 << 40)
    with pytest.raises(DeviceError, match="failed in cuLaunchKernel: a reason"):
        gpu.launch(None, (1, 1, 1), 32, 0, b"")


@pytest.mark.parametrize(("rank", "ordinal"), [(0, 0), (2, 2), (4, 1)])
def test_each_rank_of_a_host_opens_its_own_gpu_by_ordinal(library, rank, ordinal, monkeypatch):
    monkeypatch.setattr(cuda, "_ordinal", 0)
    cuda.choose_gpu(rank)
    cuda._memory.__wrapped__()
    assert ctypes.c_uint.in_dll(library, "opened").value == ordinal


def test_cached_ptx_is_not_used_with_another_compiler(monkeypatch):
    before = launch._source_digest.__wrapped__()
    monkeypatch.setattr("numba.cuda.cudadrv.nvvm.NVVM.get_version", lambda _: (1, 0))
    assert launch._source_digest.__wrapped__() != before
