import math
import os
from types import SimpleNamespace

import numpy as np
import pytest

from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.runtime.memory import POOL
from numbaformer.kernels.protocol import Epilogue
from tests.kernels.cpu.workload import PRECISIONS, digests, run_every_kernel

SIZES = [
    {},
    {"lengths": (1,), "head_size": 1, "classes": 3},
    {"lengths": (15, 17, 9), "head_size": 32, "classes": 65},
    {"lengths": (7, 129), "head_size": 17, "classes": 127},
]
SIZES = [{**sizes, "precision": precision} for sizes in SIZES for precision in PRECISIONS]


@pytest.mark.parametrize("sizes", SIZES)
def test_no_kernel_writes_to_the_guards_round_its_buffers_or_uses_what_they_hold(sizes):
    guard, poison, blocks = 1024, 0x7FC0DEAD, []  # a NaN as float32, and far out of range as an index

    def guarded(shape, dtype):
        blocks.append(np.full(math.prod(shape) + 2 * guard, poison, np.int32))
        return blocks[-1][guard:-guard].view(dtype).reshape(shape)

    results = run_every_kernel(guarded, **sizes)
    assert all((block[:guard] == poison).all() and (block[-guard:] == poison).all() for block in blocks)
    assert [name for name, values in results.items() if not np.isfinite(values).all()] == []
    assert digests(results) == digests(run_every_kernel(**sizes))


@pytest.mark.skipif(os.name != "posix", reason="it needs mprotect")
def test_no_kernel_reads_past_a_buffer_that_ends_at_a_forbidden_page(python):
    python(f"""
        import ctypes, math, mmap
        import numpy as np
        from tests.kernels.cpu.workload import run_every_kernel

        def fenced(shape, dtype):
            size = 4 * math.prod(shape)
            end = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
            pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
            fence = ctypes.c_void_p(pages.ctypes.data + end)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
            return pages[end - size : end].view(dtype).reshape(shape)

        for sizes in {SIZES}:
            run_every_kernel(fenced, **sizes)
    """)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_what_scratch_memory_held_before_changes_no_result(precision):
    from numbaformer.kernels.cpu.runtime.launch import THREADS

    expected, run = digests(run_every_kernel(precision=precision)), THREADS.run

    def poisoned(*arguments):
        THREADS.shared.scratch.fill(np.nan)
        run(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(THREADS, "run", poisoned)
        assert digests(run_every_kernel(precision=precision)) == expected


def test_buffers_start_on_a_cache_line():
    backend = get_backend()
    buffers = [
        make(size) for size in range(1, 4000, 97) for make in (backend.zeros, lambda n: backend.empty((n,)))
    ]
    assert {buffer.ctypes.data % 64 for buffer in buffers} == {0}


def test_a_block_returns_to_the_pool_only_when_its_last_view_dies():
    backend = get_backend()
    POOL.release()
    buffer = backend.empty((1000, 33))
    address, view = buffer.ctypes.data, buffer[3:].T[1]
    del buffer
    other = backend.empty((1000, 33))
    assert other.ctypes.data != address
    del view
    assert backend.empty((1000, 33)).ctypes.data == address


def test_a_download_owns_its_memory():
    backend = get_backend()
    buffer = backend.upload(np.arange(6.0).reshape(2, 3).T)
    copy = backend.download(buffer)
    buffer.fill(-1)
    assert copy.flags.owndata
    assert copy.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_pool_stops_growing_once_it_is_warm():
    """The second pass may borrow a larger block that the first had yet to make, and so need another."""
    sizes = []
    for _ in range(5):
        run_every_kernel()
        sizes.append(POOL.reserved)
    assert sizes[0] > 0.95 * sizes[1]
    assert len(set(sizes[1:])) == 1


def test_a_changed_weight_is_packed_again_into_the_same_storage():
    backend = get_backend()
    weight = SimpleNamespace(
        data=backend.upload(np.ones((70, 5))),
        grad=None,
        version=0,
        packed={},
        storage="float32",
        shape=(70, 5),
    )
    x, out, addresses = backend.upload(np.ones((1, 5))), backend.empty((1, 70)), set()
    for value in (1, 2, 3):
        weight.data.fill(value)
        weight.version += 1
        backend.linear(x, weight, None, out, Epilogue())
        assert (out == 5 * value).all()
        addresses |= {form.panels.ctypes.data for _, form in weight.packed.values()}
    assert len(addresses) == 1
