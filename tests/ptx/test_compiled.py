"""PTX as NVVM emits it, libdevice included."""

import math
import struct

import numpy as np
import pytest

from tests.ptx import EmulatedDriver, KernelError

if not hasattr(np, "row_stack"):  # numba-cuda needs this alias, which NumPy 2.5 drops
    np.row_stack = np.vstack
pytest.importorskip("numba_cuda")

from numba import cuda, float32, int64, types


def launch(kernel, source, target, grid, threads, fastmath=False):
    signature = (types.CPointer(float32),) * 2
    ptx, _ = cuda.compile_ptx(kernel, signature, device=False, abi="numba", cc=(8, 0), fastmath=fastmath)
    driver = EmulatedDriver()
    addresses = driver.allocate(source.nbytes), driver.allocate(target.nbytes)
    driver.upload(addresses[0], source)
    driver.launch(driver.load(ptx, 0), grid, threads, 0, struct.pack("QQ", *addresses))
    driver.download(target, addresses[1])
    return target


def functions(x, out):
    i = cuda.threadIdx.x
    out[i] = math.exp(x[i])
    out[64 + i] = math.log(abs(x[i]))
    out[128 + i] = math.tanh(x[i])
    out[192 + i] = math.erf(x[i])
    out[256 + i] = math.sin(x[i] * float32(65536))
    out[320 + i] = int64(x[i] * float32(100)) // 7 % (i + 1)


def test_libdevice_and_integer_division_match_python():
    x = np.linspace(-6, 6, 64, dtype=np.float32)
    expected = [
        (
            math.exp(v),
            math.log(abs(v)),
            math.tanh(v),
            math.erf(v),
            math.sin(v * 65536),
            int(v * 100) // 7 % (i + 1),
        )
        for i, v in enumerate(x)
    ]
    result = launch(functions, x, np.empty((6, 64), np.float32), (1, 1, 1), 64)
    np.testing.assert_allclose(result.T, expected, rtol=1e-6)


def block_sums(barriers):
    def kernel(x, out):
        sums = cuda.shared.array(128, float32)
        i = cuda.threadIdx.x
        block = (cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y) * 100 + cuda.blockIdx.x
        sums[i] = x[128 * block + i]
        half = 64
        while half:
            if barriers:
                cuda.syncthreads()
            if i < half:
                sums[i] += sums[i + half]
            half >>= 1
        if i == 0:
            out[block] = sums[0]

    x = np.random.default_rng(0).integers(-9, 9, (600, 128)).astype(np.float32)
    return launch(kernel, x, np.empty(600, np.float32), (100, 2, 3), 128, fastmath=True), x.sum(axis=1)


def test_a_reduction_in_static_shared_memory_covers_a_three_dimensional_grid():
    np.testing.assert_array_equal(*block_sums(barriers=True))


def test_the_reduction_without_barriers_is_caught_although_lock_step_would_hide_it():
    with pytest.raises(KernelError, match="read-after-write race"):
        block_sums(barriers=False)
