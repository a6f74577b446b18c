"""The processor that Numba compiles for, and the tile shapes and cache blocks that suit it."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Tuning(NamedTuple):
    """Counts of float32. Every tile leaves room in the register file for its operands."""

    lanes: int  # in one vector register
    mr: int  # rows of GEMM's tile; even
    nr: int  # columns of that tile, of a panel of B, and of the row that most other kernels step by
    attention_rows: int  # of attention's tile, which is two vectors wide
    mc: int  # an mc x kc block of A stays in L2, beside two panels of B
    kc: int
    packs_a: bool = False  # whether a wide float32 GEMM packs A too, into panels of `mr` rows
    gemv_prefetch: int = 0  # how far ahead GEMV prefetches its weights, if it does


AVX512 = Tuning(lanes=16, mr=6, nr=64, attention_rows=8, mc=264, kc=384, gemv_prefetch=512)
AVX2 = Tuning(lanes=8, mr=6, nr=16, attention_rows=4, mc=192, kc=384, packs_a=True)
NEON = Tuning(lanes=4, mr=4, nr=16, attention_rows=8, mc=192, kc=256)


def tuning_for(features: str) -> Tuning:
    """Choose by LLVM's list of features, such as "+avx2,-avx512f". Any processor can run 4 lanes."""
    present = features.split(",")
    if "+avx512f" in present:
        return AVX512
    return AVX2 if "+avx" in present or "+avx2" in present else NEON


CODEGEN = cpu_target.target_context.codegen()
PROCESSOR: tuple[str, str, str] = CODEGEN.magic_tuple()  # these follow NUMBA_CPU_NAME and NUMBA_CPU_FEATURES
TUNING = tuning_for(PROCESSOR[2])
_FEATURES = PROCESSOR[2].split(",")
HAS_BFLOAT16 = TUNING is AVX512 and "+avx512bf16" in _FEATURES
HAS_AMX = HAS_BFLOAT16 and {"+amx-bf16", "+amx-int8"} <= set(_FEATURES)
HAS_INT8_DOT = ("+avx512vnni" if TUNING is AVX512 else "+avxvnni") in _FEATURES
HAS_INT8_PAIRS = ("+avx512bw" if TUNING is AVX512 else "+avx2") in _FEATURES
LANES, MR, NR = TUNING.lanes, TUNING.mr, TUNING.nr
