"""Shuffles and fragments, against the PTX ISA's formulas for each lane."""

import numpy as np
import pytest

from tests.ptx.snippets import bfloat_bits, run

LANE = np.arange(32)
G, T = LANE[:, None] // 4, LANE[:, None] % 4


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", LANE ^ 5),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x1c1f, -1", LANE // 4 * 4 + 2),
        ("sub.u32 %r1, 31, %t; shfl.sync.idx.b32 %r0, %t, %r1, 31, -1", 31 - LANE),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1", np.where(LANE < 29, LANE + 3, LANE)),
        ("shfl.sync.up.b32 %r0|%p0, %t, 3, 0, -1; @!%p0 and.b32 %r0, %t, 32", np.maximum(LANE - 3, 0)),
    ],
)
def test_a_shuffle_reads_the_right_lane_of_its_own_warp(instruction, expected):
    result = run(f"{instruction}; st.global.u32 [%e0], %r0;", np.zeros(64, np.uint32), threads=64)
    assert result.tolist() == [*expected, *(expected + 32)]


def test_a_ballot_has_a_bit_for_each_lane():
    body = "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1; st.global.u32 [%e0], %r0;"
    assert run(body, np.zeros(64, np.uint32), threads=64).tolist() == [2**32 - 1] * 32 + [7] * 32


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_deals_out_pairs_of_each_matrix_in_the_warps_that_run_it(count, transposed):
    registers = "{" + ", ".join(f"%r{4 + i}" for i in range(count)) + "}"
    body = f"""mad.lo.u32 %r0, %t, 16, %s; cp.async.cg.shared.global [%r0], [%e0], 16; cp.async.wait_all;
    bar.sync 0; setp.lt.u32 %p0, %t, 32; @%p0 ret;
    ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {registers}, [%r0];
    st.global.v{count}.u32 [%e1], {registers};"""
    rows = np.arange(512, dtype=np.uint16).reshape(64, 8)
    result = run(body, rows, np.zeros((64, count, 2), np.uint16), threads=64, shared=1024)
    for m in range(count):
        matrix = rows[32 + 8 * m : 40 + 8 * m]
        assert (result[32:, m] == (matrix.T if transposed else matrix)[G, 2 * T + [0, 1]]).all()


@pytest.mark.parametrize("kind", ["bf16", "tf32"])
def test_mma_multiplies_each_warps_fragments(kind):
    k = 16 if kind == "bf16" else 8
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, (3, *shape)).astype(np.float32) for shape in ((16, k), (k, 8), (16, 8)))
    if kind == "bf16":
        a_words = bfloat_bits(a[:, G + np.array([0, 0, 8, 8] * 2), 2 * T + [0, 1, 0, 1, 8, 9, 8, 9]])
        b_words = bfloat_bits(b[:, 2 * T + [0, 1, 8, 9], G])
    else:  # the bits below TF32's ten must be ignored
        a_words = a[:, G + np.array([0, 8, 0, 8]), T + np.array([0, 0, 4, 4])].view(np.uint32) | 0x1FFF
        b_words = b[:, T + np.array([0, 4]), G]
    place = slice(None), G + np.array([0, 0, 8, 8]), 2 * T + [0, 1, 0, 1]
    sums = "{%f0, %f1, %f2, %f3}"
    body = f"""ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%e0]; ld.global.v2.u32 {{%r4, %r5}}, [%e1];
    ld.global.v4.f32 {sums}, [%e2];
    mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32
        {sums}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {sums};
    st.global.v4.f32 [%e2], {sums};"""
    result = run(body, *(words.reshape(96, -1) for words in (a_words, b_words, c[place])), threads=96)
    assert (result == (a @ b + c)[place].reshape(96, 4)).all()
