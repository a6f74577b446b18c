"""The linear layer with 4-bit weights, for inference.

A table turns the weights into bytes, and the rest is `int8`, with one more factor for each group. GEMV does
so in registers. GEMM expands a block once for all its rows. Both add the same terms in the same order.
"""

from functools import partial

from numbaformer.kernels.cpu.gemm.gemv import STREAMED, SUMS, fetch_ahead, panels_at, stream_width
from numbaformer.kernels.cpu.gemm.int4_panels import OCTETS, factor_at, factor_shift, octets_at, words_of
from numbaformer.kernels.cpu.gemm.int8 import (
    GROUP_WORDS,
    HEIGHT,
    KC_GROUPS,
    SCALE,
    START,
    Block,
    Int8Job,
    launch,
    multiply_block,
    quantise_rows,
    record_of,
    scratch_end,
    write_streams,
)
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd.blocks import clear
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.int4 import group_factors, levels_of, times_factors
from numbaformer.kernels.cpu.simd.int8 import accumulate_quads
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_integers, load, load_column, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, multiply_add


@inline
def _expand(panel: Integers, group: int, quads: Integers, factors: Floats) -> None:
    store(factors, group_factors(load(panel + factor_at(group) * NR, ROW) << factor_shift(group)))
    for p in range(OCTETS):
        octets = load(panel + (octets_at(group) + p) * NR, ROW)
        store(quads + 2 * p * NR, levels_of(octets))
        store(quads + (2 * p + 1) * NR, levels_of(octets >> 4))


@Kernel
def gemm_int4(job: Int8Job, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    rows, factors = min(job.task_rows, job.rows - top), scratch + scratch_end(job)
    quads = as_integers(factors + KC_GROUPS * NR)
    quantise_rows(job, top, rows, HEIGHT, scratch)
    for column in range(left, min(left + job.task_columns, job.columns), NR):
        panel = job.panels + column * words_of(job.groups)
        for first in range(0, job.groups, KC_GROUPS):
            groups = min(KC_GROUPS, job.groups - first)
            for i in range(groups):
                _expand(panel, first + i, quads + i * GROUP_WORDS, factors + i * NR)
            block = Block(column, first, groups, quads, panel + words_of(first + groups) * NR, OCTETS * NR)
            multiply_block(job, top, rows, block, factors, scratch)


@Kernel
def gemv_int4(job: Int8Job, task: int, scratch: Floats) -> None:
    first = task * job.task_columns
    end = min(first + job.task_columns, job.columns)
    width = stream_width(end - first)
    quantise_rows(job, 0, job.rows, 1, scratch)
    for column in range(first, first + width, NR):
        at = panels_at(column, width, end, words_of(job.groups))
        clear(scratch, SUMS, job.rows, SUMS)
        for group in range(job.groups):
            weights, factor = job.panels + octets_at(group) * NR, job.panels + factor_at(group) * NR
            for row in range(job.rows):
                record, sums = record_of(job, scratch, row, group), scratch + row * SUMS
                x = as_integers(record)
                products = load_column(x + START, STREAMED, 0)
                for p in range(OCTETS):
                    octets = load(weights + p * NR, STREAMED, at)
                    fetch_ahead(weights + p * NR, at)
                    upper = levels_of(octets >> 4)  # first, which halves the spills with AVX-512
                    products = accumulate_quads(load_column(x + (2 * p + 1), ROW, 0), upper, products)
                    products = accumulate_quads(load_column(x + 2 * p, ROW, 0), levels_of(octets), products)
                factors = group_factors(load(factor, STREAMED, at) << factor_shift(group))
                scaled = times_factors(products, factors)
                store(sums, multiply_add(scaled, record[SCALE], load(sums, STREAMED, NR)), NR)
        write_streams(job, column, end, width, scratch)


linear = partial(launch, (gemv_int4, gemm_int4), KC_GROUPS * (NR + GROUP_WORDS))
