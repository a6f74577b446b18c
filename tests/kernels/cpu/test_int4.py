import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from numbaformer.testing import check_kernel


def linear(x, weight):
    return nf.ops.linear(nf.Run(precision="int4").tensor([x]), nf.Parameter(weight)).numpy()


@pytest.mark.parametrize("name", ["linear", "linear_on_a_grid"])
def test_the_product_stays_within_the_formats_bounds(name):
    check_kernel(name, get_backend("cpu", "int4"))


def test_gemm_reads_the_weights_that_the_reference_rounds_to():
    weight = np.random.default_rng(0).standard_t(4, (70, 200))
    found, expected = linear(np.eye(200), weight).T, nf.reference.int4_rounded(weight)
    assert np.isclose(found, expected, rtol=1e-5).mean() > 0.995  # a near tie may go the other way


def test_normal_weights_lose_less_than_with_sixteen_even_steps_for_each_group():
    groups = np.random.default_rng(0).normal(size=(64, 8, 32))
    steps = np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2) / -8
    even, weight = np.rint(groups / steps).clip(-8, 7) * steps, groups.reshape(64, -1)
    assert ((linear(np.eye(256), weight).T - weight) ** 2).mean() < 0.85 * ((even - groups) ** 2).mean()


def test_a_row_has_the_same_bits_alone_and_in_a_batch():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(20, 1700)), rng.normal(size=(70, 1700))
    for rows in (1, 3):
        np.testing.assert_equal(linear(x[:rows], weight), linear(x, weight)[:rows])


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_shows_in_its_output_alone_and_zeros_stay_zeros(fault):
    weight = np.ones((4, 70))
    weight[1, 35], weight[2] = fault, 0
    [out] = linear(np.ones((1, 70)), weight)
    np.testing.assert_allclose(out, [70, np.nan, 0, 70], rtol=0.02)
