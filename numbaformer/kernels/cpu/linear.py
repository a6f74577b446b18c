"""The linear layer's three products, and how each is cut into tasks for the multiply."""

from functools import lru_cache
from typing import NamedTuple

from numbaformer.kernels.cpu import amx, multiply_amx
from numbaformer.kernels.cpu.buffers import empty
from numbaformer.kernels.cpu.epilogue import epilogue_job
from numbaformer.kernels.cpu.launch import TEAM, pieces
from numbaformer.kernels.cpu.multiply import SCRATCH, Blocks, MultiplyJob, multiply_floats, multiply_pairs
from numbaformer.kernels.cpu.panels import panels_of
from numbaformer.kernels.cpu.partials import add_layers
from numbaformer.kernels.cpu.pointer import LINE
from numbaformer.kernels.cpu.streams import stream_floats, stream_pairs, task_columns
from numbaformer.kernels.cpu.target import COLUMNS, ROWS, TUNING
from numbaformer.kernels.protocol import Buffer, Epilogue, Weight

_TASK_WORK = 1 << 19  # multiply-adds that are worth waking a thread for
_SMALL_BLOCK = 1 << 15  # outputs. A block of fewer spends too much of its time fetching operands
_BUSY = 0.9  # the share of the threads' turns that should find a task
_NO_EPILOGUE = epilogue_job(Epilogue())


def _even(size: int, count: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` most evenly into at most `count` pieces."""
    return pieces(pieces(size, count), unit) * unit


def _stretch(depth: int, paired: bool) -> int:
    return _even(depth, pieces(depth, TUNING.block_depth * (1 + paired)), 2 * LINE)


@lru_cache(maxsize=256)
def _plan_streams(rows: int, columns: int, depth: int, paired: bool, threads: int) -> Blocks:
    width = task_columns(columns, pieces(depth, 1 + paired), threads)
    return Blocks(rows, width, _stretch(depth, paired), pieces(columns, width), pieces(columns, width), 1)


@lru_cache(maxsize=4096)
def plan_blocks(
    rows: int,
    columns: int,
    depth: int,
    paired: bool,
    plain: bool,
    threads: int,
    most_rows: int = TUNING.block_rows,
    tile_rows: int = ROWS,
) -> Blocks:
    """The largest blocks that fit the cache and keep every thread busy.

    A small, deep product, such as a weight's gradient, is cut in depth too, if it is `plain`: an epilogue
    needs whole sums.
    """
    threads = max(1, min(threads, max(rows, 16) * columns * depth // _TASK_WORK))
    stretch = _stretch(depth, paired)
    small = threads > 1 and rows * columns < threads * _SMALL_BLOCK
    layers = pieces(depth, stretch) if plain and small else 1
    down, across = pieces(rows, most_rows), 1
    while True:
        height, width = _even(rows, down, tile_rows), _even(columns, across, COLUMNS)
        count = pieces(rows, height) * pieces(columns, width)
        busy = count * layers / (pieces(count * layers, threads) * threads)
        if busy >= _BUSY or (height, width) == (tile_rows, COLUMNS):
            return Blocks(height, width, stretch, pieces(columns, width), count, layers)
        # With plenty of rows, cutting them keeps each token with the thread that the last op gave it to.
        if width == COLUMNS or height > max(tile_rows, min(width, most_rows // 2)):
            down += 1
        else:
            across += 1


def _job(
    left: Buffer, right: Buffer, packed: bool, bias: Buffer, out: Buffer, blocks: Blocks, epilogue: Epilogue
) -> MultiplyJob:
    (rows, columns), depth, plain = out.shape, left.shape[1], epilogue.is_plain
    addend, rest = (epilogue.residual, _NO_EPILOGUE) if plain else (None, epilogue_job(epilogue))
    return MultiplyJob(
        left, False, right, packed, out, bias, addend, None, rows, columns, depth, blocks, not plain, rest
    )


class Products(NamedTuple):
    paired: bool  # whether the operands are rounded to bfloat16

    @property
    def in_amx(self) -> bool:
        return self.paired and amx.is_granted()

    def linear(self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
        panels = panels_of(weight, self.paired, amx.SIDE if self.in_amx else 1)
        self._product(x, panels, True, None if bias is None else bias.data, out, epilogue)

    def linear_input_gradient(self, dy: Buffer, weight: Weight, dx: Buffer, epilogue: Epilogue) -> None:
        # Here the weight's rows already run along the lanes, so panels are cut from it as they are needed.
        self._product(dy, weight.data, False, None, dx, epilogue)

    def linear_weight_gradient(self, dy: Buffer, x: Buffer, weight: Weight, bias: Weight | None) -> None:
        (depth, rows), columns = dy.shape, x.shape[1]
        out, sums = weight.grad, None if bias is None else bias.grad
        if not (depth and rows) or (out is None and sums is None):
            return
        blocks = self._plan(rows, columns, depth, out is not None)
        if out is None:  # with no columns, only the sums of dy are found
            columns, blocks = 0, blocks._replace(across=1, total=blocks.total // blocks.across)
        self._launch(
            MultiplyJob(
                dy, True, x, False, out, None, out, sums, rows, columns, depth, blocks, False, _NO_EPILOGUE
            )
        )

    def _product(
        self, left: Buffer, right: Buffer, packed: bool, bias: Buffer, out: Buffer, epilogue: Epilogue
    ) -> None:
        (rows, columns), depth = out.shape, left.shape[1]
        if not (rows and columns):
            return
        if few := packed and rows < ROWS:
            blocks = _plan_streams(rows, columns, depth, self.paired, TEAM.size)
        else:
            blocks = self._plan(rows, columns, depth, epilogue.is_plain)
        job = _job(left, right, packed, bias, out, blocks, epilogue)
        if few and not self.in_amx:  # AMX adds in an order of its own, which a row keeps in any batch
            (stream_pairs if self.paired else stream_floats)(job, blocks.total, SCRATCH)
        else:
            self._launch(job)

    def _plan(self, rows: int, columns: int, depth: int, plain: bool) -> Blocks:
        heights = (multiply_amx.BLOCK_ROWS, amx.GRID) if self.in_amx else ()
        return plan_blocks(rows, columns, depth, self.paired, plain, TEAM.size, *heights)

    def _launch(self, job: MultiplyJob) -> None:
        multiply, scratch, blocks = multiply_pairs if self.paired else multiply_floats, SCRATCH, job.blocks
        if self.in_amx:
            multiply, scratch = multiply_amx.amx_pairs, multiply_amx.SCRATCH
        if blocks.layers == 1:
            return multiply(job, blocks.total, scratch)
        # Adding the layers in order gives the very bits that one task would, going through the stretches.
        layers = empty((blocks.layers, job.rows * job.columns))
        sums = None if job.left_sums is None else empty((blocks.layers, job.rows))
        if sums is not None:
            sums.fill(0)
        multiply(job._replace(out=layers, addend=None, left_sums=sums), blocks.total * blocks.layers, scratch)
        add_layers(layers, job.addend, job.out)
        if sums is not None:
            add_layers(sums, job.left_sums, job.left_sums)
