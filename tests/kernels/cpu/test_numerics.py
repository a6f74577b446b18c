import math
from typing import NamedTuple

import numpy as np
import pytest

from numbaformer.kernels import get_backend, maths
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd.compiler import compile_function
from numbaformer.kernels.cpu.simd.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR
from numbaformer.kernels.protocol import GELU, GELU_TANH, RELU, AdamWStep, Epilogue


class PowerJob(NamedTuple):
    x: Floats
    out: Floats
    size: int


def powers(job: PowerJob, task, scratch):
    for i in range(0, job.size, LANES):
        store_part(job.out + i, maths.exp2(load_part(job.x + i, VECTOR, job.size - i)), job.size - i)


@pytest.fixture(scope="module")
def exp2():
    # The disk cache does not watch this file, so the kernel is compiled directly.
    kernel = Kernel(powers)
    symbol, library = compile_function(powers, kernel.arguments, False)
    kernel.code = library.get_pointer_to_function(symbol)

    def run(values):
        x = np.array(values, np.float32)
        out = np.empty_like(x)
        kernel(PowerJob(x, out, x.size), 1)
        return out

    return run


def test_exp2_is_good_to_about_one_rounding(exp2):
    x = np.linspace(-100, 0, 1_000_003, dtype=np.float32)
    assert abs(exp2(x) / np.exp2(x.astype(np.float64)) - 1).max() < 1.5e-7


def test_exp2_is_exact_at_zero_vanishes_far_below_it_and_keeps_nan(exp2):
    np.testing.assert_equal(exp2([0, -101, -3e38, -np.inf, np.nan]), [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("activation", [RELU, GELU, GELU_TANH])
def test_an_activation_does_not_hide_nan(activation):
    backend = get_backend()
    out = backend.empty((1, 3))
    backend.elementwise(backend.upload(np.array([[np.nan, 1e30, -1e30]])), out, Epilogue(activation))
    np.testing.assert_equal(out[0], np.array([np.nan, 1e30, 0], np.float32))


def test_the_moments_of_an_unused_weight_reach_zero_without_becoming_denormal():
    backend = get_backend()
    values, gradients, first, second = (backend.zeros(64) for _ in range(4))
    gradients[:] = np.linspace(-1, 1, 64)
    step, norm = AdamWStep(1e-3, 0.8, 0.9, 1.0, 1.0, 1e-8, 0.0, 0, math.inf), backend.empty((1,))
    for _ in range(1000):
        backend.adamw(values, gradients, (first, second), step, norm)
        sizes = abs(np.concatenate([first, second]))
        assert ((sizes == 0) | (sizes >= np.finfo(np.float32).tiny)).all()
    assert values.all()
    assert not sizes.any()
    assert np.float32(1e-38) / np.float32(100) > 0  # the process's own arithmetic still has denormals
