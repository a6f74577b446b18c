"""The tile shapes of other processors, and the bounds-checked build."""

import platform

import llvmlite.binding as llvm
import pytest

from numbaformer.kernels.cpu.simd import target

PROPERTIES = """
import pytest
from numbaformer.kernels.cpu.simd.target import LANES
from tests.kernels.cpu.workload import PRECISIONS, run_every_kernel

assert LANES == {lanes}
for precision in PRECISIONS:
    run_every_kernel(precision=precision)
    options = ["-q", "-x", "-p", "no:cacheprovider", "--precision", precision]
    # The other properties are the same in every precision.
    options += [] if precision == "float32" else ["-k", "not mixed and (linear or cross_entropy)"]
    assert pytest.main([*options, "tests/kernels/test_properties.py"]) == 0
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
CHECKED = {"NUMBA_BOUNDSCHECK": 1, "NUMBA_NUM_THREADS": 2}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx,+avx2,+avx512f", target.AVX512),
        ("+avx,+avx2,-avx512f", target.AVX2),
        ("+sse2,-avx,-avx2", target.PORTABLE),
        ("", target.PORTABLE),
    ],
)
def test_tile_shapes_follow_the_features(features, expected):
    assert target.tuning_for("x86_64-pc-windows-msvc", features) is expected


@pytest.mark.parametrize(
    ("triple", "name", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "cortex-a72", None),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "sdot"),
        ("aarch64-unknown-linux-gnu", "neoverse-v1", "usdot"),
        ("arm64-apple-darwin", "apple-m1", "sdot"),
        ("arm64-apple-darwin", "apple-m2", "usdot"),
    ],
)
def test_arms_dot_product_follows_the_processors_name(triple, name, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert target.tuning_for(triple, "") is target.NEON
    assert target.arm_dot_product(triple, name, "") == instruction


@pytest.mark.skipif("+avx2" not in target.PROCESSOR[2], reason="this processor cannot run AVX2")
def test_the_properties_hold_with_avx2_shapes(python):
    python(PROPERTIES.format(lanes=8), **AVX2, NUMBA_NUM_THREADS=2)


def test_the_properties_hold_with_four_lanes_and_every_access_checked(python):
    python(PROPERTIES.format(lanes=4), **CHECKED, NUMBA_CPU_NAME="generic")


def test_the_properties_hold_with_this_processors_shapes_and_every_access_checked(python):
    if target.LANES == 4:
        pytest.skip("the four-lane test covers this processor")
    python(PROPERTIES.format(lanes=target.LANES), **CHECKED)


def test_the_checked_build_catches_a_tile_that_leaves_its_buffer(python):
    code = """
        import numpy as np, pytest
        from numbaformer.kernels import get_backend
        from numbaformer.kernels.protocol import Epilogue

        backend = get_backend()
        x, memory = backend.upload(np.ones((3, 50))), np.zeros(150, np.float32)
        with pytest.raises(IndexError, match="outside a buffer"):
            backend.elementwise(x, memory[:149], Epilogue())
        assert memory[149] == 0
    """
    python(code, **CHECKED)


@pytest.mark.skipif(platform.machine().lower() in ("arm64", "aarch64"), reason="every other test shows it")
def test_every_portable_kernel_compiles_for_arm64_and_tiles_fit_its_registers(python):
    code = r"""
        import gc, re
        import llvmlite.binding as llvm
        from numbaformer.kernels.cpu.simd.compiler import compile_function
        from numbaformer.kernels.cpu.runtime.launch import Kernel

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("arm64-apple-darwin").create_target_machine(cpu="apple-m1")
        for kernel in [found for found in gc.get_objects() if type(found) is Kernel]:
            if re.search("_pairs|bfloat16|amx", kernel.function.__name__):  # they do not run there
                continue
            text = compile_function(kernel.function, kernel.arguments, False)[1].get_llvm_str()
            assert "llvm.x86" not in text
            module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", text))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            blocks = machine.emit_assembly(module).split("\nLBB")
            loops = [block.split("\tb.")[0] for block in blocks]
            products = [loop for loop in loops if "fmul" not in loop]  # the others are polynomials
            busiest = max(products, key=lambda loop: loop.count("fmla.4s"))
            print(kernel.function.__name__, busiest.count("fmla.4s"), len(re.findall(r"q\d+, \[sp", busiest)))
    """
    lines = python(code, NUMBA_CPU_NAME="generic").stdout.splitlines()
    loops = {name: (int(multiply_adds), int(spills)) for name, multiply_adds, spills in map(str.split, lines)}
    assert loops["gemm_float32"] == (target.PORTABLE.mr * target.PORTABLE.nr, 0)  # four steps of four lanes
    assert loops["_attend"] == loops["_attend_backward"] == (16, 0)


def test_no_misuse_of_the_public_calls_reaches_outside_a_buffer(python):
    python(arguments=["-m", "tests.kernels.cpu.misuse"], **CHECKED)
