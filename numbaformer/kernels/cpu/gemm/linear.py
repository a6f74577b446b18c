"""The linear layer's three GEMMs, and how each is cut into tasks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.epilogue import epilogue_job
from numbaformer.kernels.cpu.gemm import amx_bfloat16
from numbaformer.kernels.cpu.gemm.b_operand import PANELS, TRANSPOSED_PANELS, B
from numbaformer.kernels.cpu.gemm.blocked import SCRATCH, Blocks, GemmJob, gemm_bfloat16, gemm_float32
from numbaformer.kernels.cpu.gemm.gemv import gemv_bfloat16, gemv_float32, gemv_widened, task_columns
from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import THREADS, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.pointer import LINE
from numbaformer.kernels.cpu.simd.target import MR, NR, TUNING
from numbaformer.kernels.protocol import Buffer, Epilogue, Weight

_TASK_WORK = 1 << 19  # multiply-adds that are worth waking a thread for
_SMALL_BLOCK = 1 << 15  # outputs. A block of fewer spends too much of its time fetching operands
_MOST_PARTIALS = 1 << 20  # sums for each thread. A vocabulary as k would make tens of megabytes of them
_BUSY = 0.9  # the least fraction of the threads' time that should be spent on tasks
_GEMV_ROWS = 10  # on a large float32 weight, which streams from memory. In the cache, a tile of MR rows wins
_LARGE_WEIGHT = 1 << 18
_NO_EPILOGUE = epilogue_job(Epilogue())


def _even(size: int, count: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` most evenly into at most `count` parts."""
    return ceil_div(ceil_div(size, count), unit) * unit


def _kc(k: int, bfloat16: bool) -> int:
    return _even(k, ceil_div(k, TUNING.kc * (1 + bfloat16)), 2 * LINE)


@lru_cache(maxsize=256)
def _plan_gemv(rows: int, columns: int, k: int, bfloat16: bool, threads: int) -> Blocks:
    width = task_columns(columns, ceil_div(k, 1 + bfloat16), threads)
    return Blocks(rows, width, _kc(k, bfloat16), ceil_div(columns, width), ceil_div(columns, width), 1)


@lru_cache(maxsize=4096)
def plan_blocks(
    rows: int,
    columns: int,
    k: int,
    bfloat16: bool,
    plain: bool,
    threads: int,
    most_rows: int = TUNING.mc,
    tile_rows: int = MR,
) -> Blocks:
    """The largest blocks that fit the cache and keep every thread busy.

    A small C with a large k, such as a weight's gradient, gets split-K too, if it is `plain`: an epilogue
    needs whole sums.
    """
    threads = max(1, min(threads, max(rows, 16) * columns * k // _TASK_WORK))
    kc = _kc(k, bfloat16)
    small = threads > 1 and rows * columns < threads * _SMALL_BLOCK
    fits = ceil_div(k, kc) * rows * columns <= threads * _MOST_PARTIALS
    splits = ceil_div(k, kc) if plain and small and fits else 1
    down, across = ceil_div(rows, most_rows), 1
    while True:
        height, width = _even(rows, down, tile_rows), _even(columns, across, NR)
        count = ceil_div(rows, height) * ceil_div(columns, width)
        busy = count * splits / (ceil_div(count * splits, threads) * threads)
        if busy >= _BUSY or (height, width) == (tile_rows, NR):
            return Blocks(height, width, kc, ceil_div(columns, width), count, splits)
        # With plenty of rows, cutting them keeps each token with the thread that the last op gave it to.
        if width == NR or height > max(tile_rows, min(width, most_rows // 2)):
            down += 1
        else:
            across += 1


def _job(a: Buffer, b: B, bias: Buffer, out: Buffer, blocks: Blocks, epilogue: Epilogue) -> GemmJob:
    (rows, columns), k, plain = out.shape, a.shape[1], epilogue.is_plain
    addend, rest = (epilogue.residual, _NO_EPILOGUE) if plain else (None, epilogue_job(epilogue))
    return GemmJob(a, False, b, out, bias, addend, None, rows, columns, k, blocks, not plain, rest)


class Gemm(NamedTuple):
    bfloat16: bool  # whether the operands are rounded to bfloat16
    widens: bool = False  # whether, in float32, the weight's panels hold bfloat16

    @property
    def in_amx(self) -> bool:
        return self.bfloat16 and amx.is_granted()

    def linear(self, x: Buffer, weight: Packed, bias: Buffer | None, out: Buffer, epilogue: Epilogue) -> None:
        self._gemm(x, self._panels(weight, out.shape[1], PANELS), bias, out, epilogue)

    def linear_input_gradient(
        self, dy: Buffer, weight: Buffer | Packed, dx: Buffer, epilogue: Epilogue
    ) -> None:
        """Panels are cut from the weight's rows as they are needed, or else from the forward pass's."""
        columns = dx.shape[1]
        b = (
            self._panels(weight, columns, TRANSPOSED_PANELS)
            if isinstance(weight, Packed)
            else B(weight, columns)
        )
        self._gemm(dy, b, None, dx, epilogue)

    def linear_weight_gradient(self, dy: Buffer, x: Buffer, weight: Weight, bias: Weight | None) -> None:
        (k, rows), columns = dy.shape, x.shape[1]
        out, sums = weight.grad, None if bias is None else bias.grad
        if not (k and rows) or (out is None and sums is None):
            return
        blocks = self._plan(rows, columns, k, out is not None)
        if out is None:  # with no columns, only the sums of dy are found
            columns, blocks = 0, blocks._replace(across=1, total=blocks.total // blocks.across)
        b = B(x, columns)
        self._launch(
            GemmJob(dy, True, b, out, None, out, sums, rows, columns, k, blocks, False, _NO_EPILOGUE)
        )

    def _panels(self, weight: Packed, columns: int, layout: int) -> B:
        return B(weight.panels, columns, layout, weight.panels.shape[1], 1 + (self.bfloat16 or self.widens))

    def _gemm(self, a: Buffer, b: B, bias: Buffer, out: Buffer, epilogue: Epilogue) -> None:
        (rows, columns), k = out.shape, a.shape[1]
        if not (rows and columns):
            return
        streams = rows <= _GEMV_ROWS and columns * k >= _LARGE_WEIGHT and not (self.bfloat16 or self.widens)
        if few := b.layout == PANELS and (rows < MR or streams):
            blocks = _plan_gemv(rows, columns, k, self.bfloat16, THREADS.size)
        else:
            blocks = self._plan(rows, columns, k, epilogue.is_plain)
        job = _job(a, b, bias, out, blocks, epilogue)
        if few and not self.in_amx:  # AMX adds in an order of its own, which a row keeps in any batch
            kernel = gemv_bfloat16 if self.bfloat16 else gemv_widened if self.widens else gemv_float32
            kernel(job, blocks.total, SCRATCH)
        else:
            self._launch(job)

    def _plan(self, rows: int, columns: int, k: int, plain: bool) -> Blocks:
        heights = (amx_bfloat16.BLOCK_ROWS, amx.GRID) if self.in_amx else ()
        return plan_blocks(rows, columns, k, self.bfloat16, plain, THREADS.size, *heights)

    def _launch(self, job: GemmJob) -> None:
        kernel, scratch, blocks = gemm_bfloat16 if self.bfloat16 else gemm_float32, SCRATCH, job.blocks
        if self.in_amx:
            kernel, scratch = amx_bfloat16.gemm_amx_bfloat16, amx_bfloat16.SCRATCH
        if blocks.splits == 1:
            return kernel(job, blocks.total, scratch)
        # Adding the partial sums in order gives the same bits as one task that goes through the KC blocks.
        partials = empty((blocks.splits, job.rows * job.columns))
        sums = None if job.a_sums is None else np.zeros((blocks.splits, job.rows), np.float32)
        kernel(job._replace(out=partials, addend=None, a_sums=sums), blocks.total * blocks.splits, scratch)
        add_partials(partials, job.addend, job.out)
        if sums is not None:
            add_partials(sums, job.a_sums, job.a_sums)
