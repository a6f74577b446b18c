"""Training in int8, beyond its properties."""

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import functional
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.mixed import operand, projections
from numbaformer.kernels.cpu.mixed.halving import halved
from numbaformer.kernels.cpu.simd import amx, target
from numbaformer.testing import check_kernel


def both_ways(x, weight, dy, precision="int8"):
    run, parameter = nf.Training(precision=precision), nf.Parameter(weight)
    tensor = run.tensor([x])
    out = nf.ops.linear(tensor, parameter)
    run.backward(out, dy)
    return out.numpy(), tensor.grad(), parameter.gradient()


def relative_errors(found, expected):
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]


def test_each_product_is_rounded_but_within_two_percent_and_a_bit():
    x, weight, dy = (
        np.random.default_rng(0).normal(size=shape) for shape in [(200, 128), (96, 128), (200, 96)]
    )
    errors = relative_errors(both_ways(x, weight, dy), both_ways(x, weight, dy, "float32"))
    assert all(0.005 < error < 0.022 for error in errors), errors


def test_a_narrow_layer_stays_in_float32():
    x, weight, dy = (np.random.default_rng(0).normal(size=shape) for shape in [(70, 128), (8, 128), (70, 8)])
    np.testing.assert_equal(both_ways(x, weight, dy), both_ways(x, weight, dy, "float32"))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("outputs", [8, 64])
def test_a_feed_forward_network_follows_float32(activation, outputs):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape) / 4 for shape in [(90, 64), (200, 64), 200, (outputs, 200), outputs]]
    dout, found = rng.normal(size=(90, outputs)), []
    for precision in ("int8", "float32"):
        out, backward = functional.feed_forward(*arguments, activation, precision=precision)
        found.append([out, *backward(dout)])
    assert max(relative_errors(*found)) < (0.1 if activation == "relu" else 0.04)  # a few signs flip


def test_a_row_has_the_same_bits_in_any_batch():
    x, weight, dy = (np.random.default_rng(0).normal(size=shape) for shape in [(99, 70), (80, 70), (99, 80)])
    whole, part = both_ways(x, weight, dy), both_ways(x[-5:], weight, dy[-5:])
    np.testing.assert_equal(part[:2], (whole[0][-5:], whole[1][-5:]))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 2, 69])
def test_zeros_stay_zeros_and_a_gradient_that_is_not_finite_shows(fault, place):
    dy = np.zeros((3, 70))
    dy[1, place] = fault
    _, dx, dweight = both_ways(np.ones((3, 64)), np.ones((70, 64)), dy)
    assert not dx[::2].any()
    assert not np.delete(dweight, place, 0).any()
    assert not np.isfinite(dx[1]).any()
    assert not np.isfinite(dweight[place]).any()


@pytest.mark.parametrize("rounds_to_nearest", ["a_operand", "b_operand"])
def test_rounding_either_operand_to_the_nearest_level_fails_the_test_of_bias(monkeypatch, rounds_to_nearest):
    make = getattr(operand, rounds_to_nearest)
    monkeypatch.setattr(projections, rounds_to_nearest, lambda lanes, k, **_: make(lanes, k))
    with pytest.raises(AssertionError, match="over its bound"):
        check_kernel("mixed_gradients_unbiased", get_backend("cpu", "int8"), 1)


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (3, 43), (300, 131)])
def test_halved_values_come_back_to_eight_bits(shape):
    values = get_backend().upload(np.random.default_rng(0).normal(size=shape) * 1e6)
    restored = halved(values)()
    np.testing.assert_allclose(restored, values, rtol=2**-8)
    assert not (restored.view(np.uint32) & 0xFFFF).any()


@pytest.mark.skipif(amx.is_granted(), reason="the kernel itself runs here")
@pytest.mark.skipif(not (target.LANES == 16 and target.HAS_INT8_DOT), reason="it needs AVX-512 VNNI")
def test_with_amx_emulated_the_products_have_the_same_bits(python, tmp_path):
    code = """
        from numbaformer.kernels.cpu.simd import amx
        from tests.kernels.cpu.emulated_amx import emulate
        from tests.kernels.cpu.test_mixed import both_ways, np

        operands = [np.random.default_rng(0).normal(size=shape) for shape in [(70, 130), (99, 130), (70, 99)]]
        expected, calls = both_ways(*operands), emulate()
        amx.is_granted = lambda: True
        np.testing.assert_equal(both_ways(*operands), expected)
        assert "tdpbsud" in calls
    """
    python(code, NUMBA_NUM_THREADS=1, NUMBA_CACHE_DIR=tmp_path)  # the cache's key ignores the emulation
