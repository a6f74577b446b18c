"""The forward product by one level of Strassen's method: seven half-size products in place of eight.

    x = | a b |    Wᵀ = | e f |
        | c d |         | g h |

Rows go to the upper and lower halves `ROWS` at a time, and outputs to the left and right `COLUMNS` at a time,
so no half depends on how the work is cut. Each stretch of the depth is halved in the middle.
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import Kernel
from numbaformer.kernels.cpu.moves import ONE, copy_transposed
from numbaformer.kernels.cpu.multiply import MultiplyJob, bias_at, results_of, write_rows, write_tile
from numbaformer.kernels.cpu.pointer import LINE, Floats, as_bits, load, load_part, store
from numbaformer.kernels.cpu.steps import BLOCK, RUN, RUN_FETCHED, take_runs
from numbaformer.kernels.cpu.target import COLUMNS, LANES, ROWS
from numbaformer.kernels.cpu.tile import VECTOR, Tile, full
from numbaformer.kernels.protocol import Buffer, Weight

STRETCHES = 384, 256  # the depth must be a multiple of one
HALF_ROWS = 72  # of a block, whose seven sums stay in L2
_PIECE = 4096 // COLUMNS  # the most steps of a panel that stay in L1 while every tile takes them
_TILE = ROWS * COLUMNS
# Scratch memory, in order: a tile, the seven products, the seven sums of x, and a dropout hash for each row.
_PRODUCTS = _TILE
_SUMS = _PRODUCTS + 7 * HALF_ROWS * COLUMNS
_HASHES = _SUMS + 7 * HALF_ROWS * max(STRETCHES) // 2
SCRATCH = _HASHES + 2 * HALF_ROWS + LINE


@inline
def _store_seven(target: Floats, apart: int, vectors: tuple[Tile, ...]) -> None:
    store(target, vectors[0])
    store(target + apart, vectors[1])
    store(target + 2 * apart, vectors[2])
    store(target + 3 * apart, vectors[3])
    store(target + 4 * apart, vectors[4])
    store(target + 5 * apart, vectors[5])
    store(target + 6 * apart, vectors[6])


class SumsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    sums: Floats  # [stretches, pairs, 7, half, COLUMNS]
    inputs: int
    pairs: int  # of panels
    half: int


@Kernel
def _sum_weights(job: SumsJob, task: int, scratch: Floats) -> None:
    (stretch, pair), size = divmod(task, job.pairs), job.half * COLUMNS
    for quarter in range(4):
        output, start = (2 * pair + quarter % 2) * COLUMNS, (2 * stretch + quarter // 2) * job.half
        source, target = job.weight + (output * job.inputs + start), scratch + quarter * size
        copy_transposed(source, job.inputs, COLUMNS, job.half, ONE, target, COLUMNS, scratch + 4 * size)
    for i in range(0, size, LANES):
        e, f = load(scratch + i, VECTOR), load(scratch + (size + i), VECTOR)
        g, h = load(scratch + (2 * size + i), VECTOR), load(scratch + (3 * size + i), VECTOR)
        _store_seven(job.sums + (7 * size * task + i), size, (e + h, e, f - h, g - e, h, e + f, g + h))


def weight_sums(weight: Weight, stretch: int) -> Buffer:
    """The right operands of the seven products, kept until the weight changes."""
    version, sums = weight.forms.get("cpu strassen", (None, None))
    if version != weight.version:
        outputs, inputs = weight.data.shape
        sums, pairs = aligned_zeros(outputs * inputs * 7 // 4), outputs // (2 * COLUMNS)
        job = SumsJob(weight.data, sums, inputs, pairs, stretch // 2)
        _sum_weights(job, inputs // stretch * pairs, 2 * stretch * COLUMNS + LANES * LANES)
        weight.forms["cpu strassen"] = weight.version, sums
    return sums


@subroutine
def _sum_quarters(job: MultiplyJob, corner: Floats, rows: int, tiles: int, sums: Floats) -> None:
    """The left operands, `[7, pieces, tiles, runs, ROWS, RUN]`. Rows past the last count as zeros."""
    half = job.blocks.depth // 2
    piece, size = min(_PIECE, half), tiles * ROWS * half
    for tile in range(tiles):
        for i in range(ROWS):
            row = 2 * ROWS * tile + i
            upper, lower = corner + row * job.depth, corner + (row + ROWS) * job.depth
            above, below = LANES * (row < rows), LANES * (row + ROWS < rows)
            for k in range(0, half, LANES):
                a, b = load_part(upper + k, VECTOR, above), load_part(upper + (half + k), VECTOR, above)
                c, d = load_part(lower + k, VECTOR, below), load_part(lower + (half + k), VECTOR, below)
                start, run = k - k % _PIECE, k % _PIECE - k % RUN
                at = sums + ((start * tiles + tile * piece + run) * ROWS + i * RUN + k % RUN)
                _store_seven(at, size, (a + d, c + d, a, d, a + b, c - a, b - d))


@subroutine
def _seven_products(left: Floats, panel: Floats, half: int, tiles: int, products: Floats) -> None:
    """`products` becomes `[7, tiles, ROWS, COLUMNS]`. Both operands are read from end to end."""
    piece = min(_PIECE, half)
    for product in range(7):
        for k in range(0, half, piece):
            for tile in range(tiles):
                # The first few tiles each fetch a part of this piece of the next panel.
                fetched = tile * (piece // RUN) * RUN_FETCHED
                coming = panel + (half * COLUMNS + fetched if fetched < piece * COLUMNS else 0)
                place = products + (product * tiles + tile) * _TILE
                sums = load(place, BLOCK, COLUMNS) if k else full(0.0, BLOCK)
                store(place, take_runs(sums, piece, left, panel, coming), COLUMNS)
                left += ROWS * piece
            panel += piece * COLUMNS


@inline
def _product(products: Floats, tiles: int, number: int) -> Tile:
    return load(products + number * tiles * _TILE, BLOCK, COLUMNS)


@inline
def _quarter(p: Floats, tiles: int, lower: int, right: int) -> Tile:
    """A tile of the result, from the same tile of the products."""
    if lower and right:  # c·f + d·h
        return _product(p, tiles, 0) - _product(p, tiles, 1) + _product(p, tiles, 2) + _product(p, tiles, 5)
    if lower:  # c·e + d·g
        return _product(p, tiles, 1) + _product(p, tiles, 3)
    if right:  # a·f + b·h
        return _product(p, tiles, 2) + _product(p, tiles, 4)
    # a·e + b·g
    return _product(p, tiles, 0) + _product(p, tiles, 3) - _product(p, tiles, 4) + _product(p, tiles, 6)


@Kernel
def multiply_by_halves(job: MultiplyJob, task: int, scratch: Floats) -> None:
    """`job.right` is `weight_sums`, and the blocks are those of a product with half the rows and columns."""
    blocks, columns, hashes = job.blocks, job.columns, as_bits(scratch + _HASHES)
    top, first_column = task // blocks.across * 2 * blocks.rows, task % blocks.across * 2 * blocks.columns
    rows, end_column = min(2 * blocks.rows, job.rows - top), min(first_column + 2 * blocks.columns, columns)
    tiles = (rows + 2 * ROWS - 1) // (2 * ROWS)
    hash_rows(job.epilogue.dropout, top, rows, 0, hashes)
    for start in range(0, job.depth, blocks.depth):
        _sum_quarters(job, job.left + (top * job.depth + start), rows, tiles, scratch + _SUMS)
        results = _, first, _, last = results_of(job, job.out, 0, start, blocks.depth)
        for pair in range(first_column, end_column, 2 * COLUMNS):
            panels = job.right + (start * columns + pair * blocks.depth) * 7 // 4
            _seven_products(scratch + _SUMS, panels, blocks.depth // 2, tiles, scratch + _PRODUCTS)
            for i in range(0, rows, ROWS):
                tile, lower = divmod(i // ROWS, 2)
                for right in range(2):
                    column = pair + right * COLUMNS
                    sums = _quarter(scratch + (_PRODUCTS + tile * _TILE), tiles, lower, right)
                    sums += bias_at(job, column, first)
                    if last or i + ROWS > rows:
                        store(scratch, sums, COLUMNS)
                        write_rows(job, scratch, results, top + i, min(ROWS, rows - i), column, hashes + i)
                    else:
                        write_tile(job, sums, results, (top + i) * columns + column)
