import re

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.simd.target import PROCESSOR
from numbaformer.testing import check_kernel


def linear(x, weight):
    return nf.ops.linear(nf.Run(precision="int8").tensor([x]), nf.Parameter(weight)).numpy()


@pytest.mark.parametrize("name", ["linear", "linear_for_encoders", "linear_on_a_grid"])
def test_the_product_stays_within_the_formats_bounds(name):
    check_kernel(name, get_backend("cpu", "int8"))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 1), (13, 96, 65), (301, 1536, 70), (2, 768, 1601)]
)
def test_operands_are_rounded_to_the_nearest_step_and_nothing_else_is(rows, inputs, outputs):
    rng = np.random.default_rng(0)

    def off_the_grid(shape):
        """Values that are at most 0.4 of a step from a level, and those levels."""
        levels, steps = rng.integers(-32, 33, shape).astype(float), rng.uniform(0.5, 2, (*shape[:-1], 1))
        values = levels + rng.uniform(-0.4, 0.4, shape)
        values[..., :2] = levels[..., :2] = -127, 0
        return ((each * steps).reshape(shape[0], -1) for each in (values, levels))

    (x, rounded_x), (weight, rounded_weight) = (
        off_the_grid((rows, inputs // 32, 32)),
        off_the_grid((outputs, inputs)),
    )
    expected = rounded_x @ rounded_weight.T
    np.testing.assert_allclose(linear(x, weight), expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_a_pair_that_rounds_up_to_128_does_not_saturate():
    out = linear(np.full((4, 2), 63.5) * [[1], [-1], [1], [-1]], [[127, 126]])
    np.testing.assert_allclose(abs(out), 64 * (127 + 126), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_parallel_operands_whose_sums_are_the_largest_do_not_overflow(scale):
    rng = np.random.default_rng(0)
    values = np.concatenate([np.ones((1, 32)), rng.uniform(0.8, 1, (500, 32)), rng.normal(size=(500, 32))])
    for sign in (1, -1):
        found = linear(values * sign * scale, values).diagonal()
        np.testing.assert_allclose(found, (values**2).sum(1) * sign * scale, rtol=0.03)


def test_an_outlier_coarsens_only_its_own_group():
    x, weight = np.random.default_rng(0).normal(size=(1, 64)), np.eye(64)
    x[0, 3] = 1e4
    np.testing.assert_allclose(linear(x, weight)[0, 32:], x[0, 32:], atol=0.03)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_shows(fault):
    x = np.zeros((3, 40))
    x[1, 35] = fault
    out = linear(x, np.ones((5, 40)))
    assert not out[::2].any()
    assert not np.isfinite(out[1]).any()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_shows_in_its_output_alone(fault):
    weight = np.ones((5, 70))
    weight[1, 35] = fault
    assert np.isfinite(linear(np.ones((3, 70)), weight)).tolist() == [[True, False, True, True, True]] * 3


def test_training_in_int4_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(nf.InputError, match="int4 is for inference"):
        nf.train("translate", [("a", "b")] * 9, out=tmp_path / "run", precision="int4")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif("+sse2" not in PROCESSOR[2], reason="this is not an x86 processor")
@pytest.mark.parametrize(
    ("features", "register"), [("+avx512f,+avx512bw,+avx512vnni", "zmm"), ("+avx2,+avxvnni", "ymm")]
)
def test_a_processor_with_the_dot_product_gets_it_with_no_spills(python, features, register):
    code = """
        from numbaformer.kernels.cpu.simd.compiler import compile_function
        from numbaformer.kernels.cpu.gemm.int8 import gemm_int8 as kernel

        print(compile_function(kernel.function, kernel.arguments, False)[1].get_asm_str())
    """
    text = python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=f"+avx,+fma,{features}").stdout
    loops = [block for block in text.split("\n.LBB") if re.search(rf"vpdpbusd.*%{register}", block)]
    assert loops
    assert "vpmaddubsw" not in text
    assert not [loop for loop in loops if re.search(rf"%{register}\d+, -?\d*\(%r[sb]p\)", loop)]
