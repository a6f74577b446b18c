"""A warp's share of a GEMM, in each precision.

All of them lay a warp's result out as the tensor cores do. With g = lane / 4 and t = lane % 4, a thread
holds rows g, g + 8, g + 16, ... and columns 2t, 2t + 1, 2t + 8, 2t + 9, ... The four lanes of a quad
therefore share their rows.
"""

from typing import Any

import numpy as np

from numbaformer.kernels.cuda.simd.pointer import PANEL, Shared, pack_pair, read, unpack_pair
from numbaformer.kernels.cuda.simd.threads import barrier, lane, lane_sums, over_lanes, shuffle
from numbaformer.kernels.cuda.simd.tile import (
    ADDRESS,
    FLOAT,
    HALF_WORD,
    INT,
    Tile,
    across,
    as_tile,
    asm,
    down,
    fma,
    for_turing,
    maximum,
    minimum,
    registers,
    reinterpret,
    row_maxima,
    zeros,
)


def own_rows(first: Any, count: int) -> Any:
    """This thread's among `count` rows."""
    return down((lane() >> 2) + first, count // 8, 8)


def own_columns(first: Any, count: int) -> Any:
    """This thread's among `count` columns, in runs of 2."""
    offsets = np.arange(count // 4)[None]
    return as_tile(offsets // 2 * 8 + offsets % 2) + ((lane() & 3) * 2 + first)


def quad_sums(x: Tile) -> Any:
    """The sum of each whole row."""
    return lane_sums(x, 4)


def quad_maxima(x: Tile) -> Any:
    return over_lanes(row_maxima(x), maximum, 4)


def multiply(total: Tile, a: Shared | Tile, row: Any, b: Shared, column: Any, precision: str) -> Any:
    """total + a[row:, :] · b[column:, :]ᵀ. `a` may also be an earlier result, still in registers."""
    if b.swizzled:
        return _warp_group(total, a, row, b)
    rows, columns = 8 * total.shape[0], 4 * total.shape[1]
    if precision == "float32":
        return _exact(total, a, own_rows(row, rows), b, own_columns(column, columns))
    if for_turing.get():
        left = own_part(a, row, rows) if isinstance(a, Shared) else a
        return _through_float16(total, left, own_part(b, column, columns))
    halves = precision == "bfloat16"
    shape = "m16n8k16.row.col.f32.bf16.bf16.f32" if halves else "m16n8k8.row.col.f32.tf32.tf32.f32"
    for k in range(0, _depth(b), 16 if halves else 8):
        if halves:
            left, right = _bfloat16_operand(a, row, rows, k), _bfloat16_operand(b, column, columns, k, True)
        else:
            left, right = _tf32_operand(a, row, rows, k), _tf32_operand(b, column, columns, k)
        total = _mma(shape, total, left, right)
    return total


def _mma(shape: str, total: Tile, left: Any, right: Any) -> Tile:
    """One step of depth on the tensor cores, 16 rows by 8 columns at a time. Operands are arrays of words."""
    words, values = left.shape[1], total.values.copy()
    operands = map(registers, (0, 4, 4 + 2 * words, 4 + 3 * words), (4, 2 * words, words, 4))
    text = f"mma.sync.aligned.{shape} {', '.join(operands)};"
    for j, b_words in enumerate(right):
        for i in range(0, len(left), 2):
            corner = values[i : i + 2, 2 * j : 2 * j + 2]
            corner.flat[:] = asm(text, [FLOAT] * 4, *left[i : i + 2].T.flat, *b_words, *corner.flat)
    return Tile(values)


def await_operands(swizzled: bool) -> None:
    """A barrier, after which `multiply` sees what every thread has written."""
    if swizzled:
        asm("fence.proxy.async.shared::cta;")
    barrier()


def own_part(a: Shared, row: Any, count: int = 16) -> Any:
    """This thread's elements of whole rows of an operand."""
    if a.dtype != "bfloat16":
        return _elements(a, own_rows(row, count), own_columns(0, _depth(a)), 2)
    words = np.hstack([_bfloat16_operand(a, row, count, k) for k in range(0, _depth(a), 16)])
    return Tile([[half for word in line for half in unpack_pair(word)] for line in words])


def _depth(x: Shared) -> int:
    return x.rows if x.transposed else x.columns


def _elements(x: Shared, rows: Tile, depths: Tile, run: int, row_run: int = 1) -> Any:
    return read(x, depths.T, rows.T, row_run).T if x.transposed else read(x, rows, depths, run)


def _exact(total: Tile, a: Shared | Tile, rows: Tile, b: Shared, columns: Tile) -> Tile:
    """Fused multiply-adds in float32, four steps of depth from each read."""
    for k in range(0, _depth(b), 4):
        right = _elements(b, columns.T, across(k, 4), 4, row_run=2)
        if isinstance(a, Shared):
            left = _elements(a, rows, across(k, 4), 4)
        else:
            pair, quad = a[:, k // 8 * 2 : k // 8 * 2 + 2], (lane() & 28) + k % 8 // 2
            left = Tile(np.hstack([shuffle(pair, "idx", quad + owner).values for owner in (0, 1)]))
        for step in range(4):
            total = fma(left[:, step : step + 1], right[:, step : step + 1].T, total)
    return total


def _bfloat16_operand(x: Shared | Tile, first: Any, count: int, k: int, is_right: bool = False) -> Any:
    """For each 8 rows, two words: depths k + 2t and k + 2t + 1, then the two that lie 8 further on."""
    if isinstance(x, Tile):
        part = x.values[:, k // 4 : k // 4 + 4]
        return np.frompyfunc(pack_pair, 2, 1)(part[:, ::2], part[:, 1::2])
    # ldmatrix reads four 8 x 8 squares; each group of 8 lanes names the 8 lines of one square.
    # mma takes the left operand's squares downwards, and the right one's across, from adjacent registers.
    line, odd, late = lane() & 7, lane() & 8, (lane() >> 4) * 8
    lower, later = (late, odd) if is_right else (odd, late)
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * x.transposed}.shared.b16 {registers(0, 4)}, [$4];"
    words = []
    for offset in range(0, count, 16):
        row, depth = lower + first + offset, later + k
        address = x.locate(depth + line, row) if x.transposed else x.locate(row + line, depth)
        squares = np.array(asm(text, [INT] * 4, address.item()), object)
        words.append(squares.reshape(2, 2, order="C" if is_right else "F"))
    return np.vstack(words)


def _tf32_operand(x: Shared | Tile, first: Any, count: int, k: int) -> Any:
    """Depths k + 2t and k + 2t + 1. The instruction calls them t and t + 4, but alike on both sides."""
    if isinstance(x, Tile):
        part = x[:, k // 4 : k // 4 + 2]
    else:
        part = _elements(x, own_rows(first, count), own_columns(k, 8), 2)
    # The tensor cores drop the low bits, so adding half of the last place rounds. It is quicker than `cvt`.
    power = reinterpret(reinterpret(part, INT) & 0xFF800000, FLOAT)
    return reinterpret(fma(power, as_tile(2.0**-11, FLOAT), part), INT).values


def _through_float16(total: Tile, a: Tile, b: Tile) -> Tile:
    """Turing's tensor cores take only float16, which has tf32's precision but too little range for gradients.

    So each row of an operand is scaled by a power of two, which the sum undoes.
    """
    (left, row_scales), (right, scales) = _scaled_to_float16(a), _scaled_to_float16(b)
    part = zeros(*total.shape)
    for k in range(left.shape[1]):
        part = _mma("m16n8k8.row.col.f32.f16.f16.f32", part, left[:, k : k + 1], right[:, k : k + 1])
    owners = [shuffle(scales, "idx", (lane() & 3) * 8 + 4 * odd).values for odd in (0, 1)]
    return fma(part * row_scales, Tile(np.hstack(owners).reshape(1, -1)), total)


def _scaled_to_float16(x: Tile) -> tuple[Any, Tile]:
    """Words in which each row's largest element lies between 2^14 and 2^15, and what to multiply them by."""

    def pack(*pair: Any) -> Any:
        halves = [asm("cvt.rn.f16.f32 $0, $1;", [HALF_WORD], value, pure=True)[0] for value in pair]
        return asm("mov.b32 $0, {$1, $2};", [INT], *halves, pure=True)[0]

    exponents = minimum(maximum(reinterpret(quad_maxima(abs(x)), INT) >> 23, 15), 254) - 14  # biased by 127
    scaled = (x * reinterpret(254 - exponents << 23, FLOAT)).values
    return np.frompyfunc(pack, 2, 1)(scaled[:, ::2], scaled[:, 1::2]), reinterpret(exponents << 23, FLOAT)


def _warp_group(total: Tile, a: Shared | Tile, row: Any, b: Shared) -> Tile:
    """Hopper: four warps multiply 64 rows of `a` by all of `b`, straight from shared memory."""
    count, operands, lines = total.values.size, list[Any](), ["wgmma.fence.sync.aligned;"]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 {registers(0, count)}"
    for k in range(0, _depth(b), 16):
        first = count + len(operands)
        if isinstance(a, Shared):
            operands += [_descriptor(a, row // 64 * 64, k), _descriptor(b, 0, k)]
            lines += [f"{instruction}, ${first}, ${first + 1}, 1, 1, 1, {a.transposed:d}, {b.transposed:d};"]
        else:
            operands += [*_bfloat16_operand(a, 0, 16, k).T.flat, _descriptor(b, 0, k)]
            lines += [f"{instruction}, {registers(first, 4)}, ${first + 4}, 1, 1, 1, {b.transposed:d};"]
    text = "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"])
    # Its registers go through the 8-column squares, and within each, row by row.
    ordered = total.values.reshape(2, -1, 2).transpose(1, 0, 2)
    results = np.array(asm(text, [FLOAT] * count, *operands, *ordered.flat, tied=True), object)
    return Tile(results.reshape(-1, 2, 2).transpose(1, 0, 2).reshape(2, -1))


def _descriptor(x: Shared, first: Any, k: int) -> Any:
    """In 16-byte units: the start, the step between panels, and the step between groups of 8 lines."""
    corner = x.locate(0, first) if x.transposed else x.locate(first, 0)
    step = (x.locate(k, 0) if x.transposed else x.locate(0, k)) - x.address
    line_bytes = 2 * PANEL
    low = ((corner & 0x3FFFF) >> 4) + (step >> 4) + (x.rows * line_bytes >> 4 << 16)
    high = as_tile(8 * line_bytes >> 4 | 1 << 30)  # 1: the 128-byte swizzle
    return asm("mov.b64 $0, {$1, $2};", [ADDRESS], low.item(), high.item(), pure=True)[0]
