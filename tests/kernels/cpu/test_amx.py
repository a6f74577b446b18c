"""What is particular to AMX. On a processor that has it, the other bfloat16 and int8 tests run on it too."""

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.target import HAS_INT8_DOT, PROCESSOR

needs_amx = pytest.mark.skipif(not amx.is_granted(), reason="this processor or system has no AMX")


def encoders_linear(x, weight):
    run = nf.Run(precision="int8", for_encoder=True)
    return nf.ops.linear(run.tensor([x]), nf.Parameter(weight)).numpy()


@pytest.mark.skipif(not HAS_INT8_DOT, reason="this processor has only the short groups")
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 128, 1), (17, 384, 65), (301, 1536, 70), (33, 256, 1601)]
)
def test_an_encoders_operands_are_rounded_to_the_nearest_step_and_nothing_else_is(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    levels, steps = rng.integers(-126, 127, (rows, inputs // 128, 128)), rng.uniform(0.5, 2, (rows, 1, 1))
    steps = steps * 2.0 ** rng.integers(-3, 4, (rows, inputs // 128, 1))
    x, weight = levels + rng.uniform(-0.4, 0.4, levels.shape), rng.integers(-32, 33, (outputs, inputs))
    largest = rng.integers(128, size=(*levels.shape[:2], 1))
    for each in (x, levels):
        np.put_along_axis(each, largest, -127, 2)
    weight[:, :2] = 127, 0
    expected = (levels * steps).reshape(rows, -1) @ weight.T
    found = encoders_linear((x * steps).reshape(rows, -1), weight)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_an_encoders_row_has_the_same_bits_in_any_batch():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(200, 384)), rng.normal(size=(130, 384))
    whole = encoders_linear(x, weight)
    for rows in (1, 5, 16, 17, 33):
        np.testing.assert_array_equal(encoders_linear(x[-rows:], weight), whole[-rows:])


def test_an_encoders_outlier_coarsens_at_most_128_values():
    x = np.random.default_rng(0).normal(size=(1, 384))
    x[0, 130] = 1e4
    errors = abs(encoders_linear(x, np.eye(384)) - x)
    assert np.delete(errors, np.s_[128:256]).max() < 0.03


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 100, 255])
def test_an_encoders_zeros_stay_zeros_and_what_is_not_finite_shows(fault, place):
    x = np.zeros((3, 256))
    x[1, place] = fault
    out = encoders_linear(x, np.ones((5, 256)))
    assert not out[::2].any()
    assert not np.isfinite(out[1]).any()


@needs_amx
def test_if_the_system_refuses_the_registers_the_vector_kernels_serve(python):
    """Linux would kill this process at its first AMX instruction."""
    python("""
        from numbaformer.kernels import get_backend
        from numbaformer.kernels.cpu.simd import amx
        from numbaformer.testing import check_kernel

        amx._TILE_DATA = 63  # no such feature
        for name in ("linear", "linear_input_gradient", "linear_weight_gradient"):
            check_kernel(name, get_backend("cpu", "bfloat16"))
        check_kernel("linear_for_encoders", get_backend("cpu", "int8"))
        assert not amx.is_granted()
    """)


@pytest.mark.skipif(amx.is_granted(), reason="the kernels themselves run here")
@pytest.mark.skipif("+sse2" not in PROCESSOR[2], reason="this is not an x86 processor")
def test_the_kernels_compile_for_a_processor_with_amx(python):
    code = """
        from numbaformer.kernels.cpu.runtime import jit
        from numbaformer.kernels.cpu.gemm import amx_bfloat16
        from numbaformer.kernels.cpu.gemm import amx_int8

        for kernel, name in ((amx_bfloat16.gemm_amx_bfloat16, "tdpbf16ps"), (amx_int8.gemm_amx_int8,
        "tdpbsud")):     assert name in jit.compile_function(kernel.function, kernel.arguments,
        False)[1].get_asm_str()
    """
    features = "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+amx-bf16,+amx-int8"
    python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=f"+avx,+fma,{features}")
