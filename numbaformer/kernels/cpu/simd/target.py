"""The processor that Numba compiles for, and the tile shapes and cache blocks that suit it."""

from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core.registry import cpu_target


class Tuning(NamedTuple):
    """Counts of float32. Every tile leaves room in the register file for its operands."""

    lanes: int  # in one vector register
    mr: int  # rows of GEMM's tile; even
    nr: int  # columns of that tile, of a panel of B, and of the row that most other kernels step by
    mc: int  # an mc x kc block of A stays in L2, beside two panels of B
    kc: int
    packs_a: bool = False  # whether a wide float32 GEMM packs A too, into panels of `mr` rows
    gemv_streams: int = 4  # panels that GEMV reads at once, each with a row of sums in registers
    gemv_prefetch: int = 0  # how far ahead GEMV prefetches its weights, if it does


AVX512 = Tuning(lanes=16, mr=6, nr=64, mc=264, kc=384, gemv_prefetch=512)
AVX2 = Tuning(lanes=8, mr=6, nr=16, mc=192, kc=384, packs_a=True)
NEON = Tuning(lanes=4, mr=6, nr=16, mc=192, kc=256, gemv_streams=2)
PORTABLE = NEON._replace(mr=4)


_ARM = "aarch64", "arm64"
_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %left = WIDEN <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}"""


def tuning_for(triple: str, features: str) -> Tuning:
    """Choose by LLVM's list of features, such as "+avx2,-avx512f". Any processor can run 4 lanes."""
    present = features.split(",")
    if triple.startswith(_ARM):
        return NEON
    if "+avx512f" in present:
        return AVX512
    return AVX2 if "+avx" in present or "+avx2" in present else PORTABLE


def arm_dot_product(triple: str, name: str, features: str) -> str | None:
    """`usdot` with i8mm, or else `sdot` if there is one.

    On Arm most features follow from the processor's name and are not listed, so this sees what LLVM emits.
    """
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    for instruction, widen in (("usdot", "zext"), ("sdot", "sext")):
        if instruction in machine.emit_assembly(llvm.parse_assembly(_DOT_PRODUCT.replace("WIDEN", widen))):
            return instruction
    return None


CODEGEN = cpu_target.target_context.codegen()
PROCESSOR: tuple[str, str, str] = CODEGEN.magic_tuple()  # these follow NUMBA_CPU_NAME and NUMBA_CPU_FEATURES
TUNING = tuning_for(PROCESSOR[0], PROCESSOR[2])
_FEATURES = PROCESSOR[2].split(",")
HAS_BFLOAT16 = TUNING is AVX512 and "+avx512bf16" in _FEATURES
HAS_AMX = HAS_BFLOAT16 and {"+amx-bf16", "+amx-int8"} <= set(_FEATURES)
ARM_DOT = arm_dot_product(*PROCESSOR) if TUNING is NEON else None
HAS_INT8_DOT = bool(ARM_DOT) or ("+avx512vnni" if TUNING is AVX512 else "+avxvnni") in _FEATURES
HAS_INT8_PAIRS = ("+avx512bw" if TUNING is AVX512 else "+avx2") in _FEATURES
LANES, MR, NR = TUNING.lanes, TUNING.mr, TUNING.nr
