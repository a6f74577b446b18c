"""The processor that Numba compiles for, and the tile shapes and cache blocks that suit it."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Tuning(NamedTuple):
    """Counts of float32. Every tile leaves room in the register file for its operands."""

    lanes: int  # in one vector register
    rows: int  # of the multiply's tile; even
    columns: int  # of the multiply's tile, and of a packed panel
    attention_rows: int  # of attention's tile, which is two vectors wide
    block_rows: int  # block_rows x block_depth of the left operand stays in L2, beside two panels
    block_depth: int
    strips: bool = False  # whether a wide float32 product copies its left operand, into strips of `rows` rows
    streams_ahead: int = 0  # how far ahead a product with few rows prefetches its weights, if it does


AVX512 = Tuning(
    lanes=16, rows=6, columns=64, attention_rows=8, block_rows=264, block_depth=384, streams_ahead=512
)
AVX2 = Tuning(lanes=8, rows=6, columns=16, attention_rows=4, block_rows=96, block_depth=384, strips=True)
NEON = Tuning(lanes=4, rows=4, columns=16, attention_rows=8, block_rows=192, block_depth=256)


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
LANES, ROWS, COLUMNS = TUNING.lanes, TUNING.rows, TUNING.columns
