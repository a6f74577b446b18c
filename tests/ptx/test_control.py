"""Branches, guards, scopes and barriers."""

import numpy as np
import pytest

from tests.ptx import KernelError, UnsupportedError
from tests.ptx.snippets import FIRST_LINE, run


def words(count):
    return np.zeros(count, np.uint32)


def test_each_thread_loops_its_own_number_of_times_across_batches_of_blocks():
    body = """rem.u32 %r1, %i, 7; mov.u32 %r0, 0;
    again: setp.eq.u32 %p0, %r1, 0; @%p0 bra done;
    add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra.uni again;
    done: st.global.u32 [%e0], %r0;"""
    trips = np.arange(96 * 100) % 7
    assert (run(body, words(96 * 100), threads=96, blocks=100) == trips * (trips + 1) // 2).all()


def test_an_inner_scope_shadows_a_register_without_changing_it():
    body = """mov.u32 %r0, 1; { .reg .b32 x; mov.u32 x, 10;
    { .reg .b32 x; .reg .pred p; mov.u32 x, 100; setp.lt.u32 p, %t, 2; @!p add.u32 %r0, %r0, x; }
    add.u32 %r0, %r0, x; } st.global.u32 [%e0], %r0; // a comment; with a semicolon"""
    assert run(body, words(32)).tolist() == [11] * 2 + [111] * 30


def test_a_warp_rejoins_for_a_shuffle_when_a_branch_lies_after_it_in_the_text():
    body = """mov.u32 %r0, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra detour;
    join: shfl.sync.bfly.b32 %r1, %r0, 16, 31, -1; st.global.u32 [%e0], %r1; ret;
    detour: add.u32 %r0, %r0, 100; bra join;"""
    assert run(body, words(32)).tolist() == [*range(16, 32), *range(100, 116)]


def test_a_barrier_does_not_wait_for_threads_that_exit():
    body = """setp.ge.u32 %p0, %t, 40; @%p0 bra leave;
    mad.lo.u32 %r0, %t, 4, %s; st.shared.u32 [%r0], %i; bar.sync 0;
    ld.shared.u32 %r1, [tile+156]; st.global.u32 [%e0], %r1;
    leave: ret;"""
    result = run(body, words(128), threads=64, blocks=2, shared=160)
    assert result.tolist() == [39] * 40 + [0] * 24 + [103] * 40 + [0] * 24


def test_blocks_may_pass_different_numbers_of_barriers():
    body = """mov.u32 %r1, %ctaid.x; mov.u32 %r0, %t; mad.lo.u32 %r2, %t, 4, %s;
    add.u32 %r3, %t, 1; and.b32 %r3, %r3, 63; mad.lo.u32 %r3, %r3, 4, %s;
    again: setp.eq.u32 %p0, %r1, 0; @%p0 bra done;
    st.shared.u32 [%r2], %r0; bar.sync 0; ld.shared.u32 %r0, [%r3]; bar.sync 0;
    sub.u32 %r1, %r1, 1; bra again;
    done: st.global.u32 [%e0], %r0;"""
    result = run(body, words(256), threads=64, blocks=4, shared=256).reshape(4, 64)
    assert (result == (np.arange(64) + np.arange(4)[:, None]) % 64).all()


@pytest.mark.parametrize(
    "body",
    [
        "setp.lt.u32 %p0, %t, 32; @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;",
        "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0;",
        "setp.lt.u32 %p0, %t, 5; @%p0 bra skip; shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; skip:",
        "setp.lt.u32 %p0, %t, 5; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;",
        "setp.lt.u32 %p0, %t, 5; @%p0 bra other; bar.warp.sync -1; ret; other: bar.sync 0;",
    ],
)
def test_a_meeting_that_some_threads_miss_is_reported(body):
    with pytest.raises(KernelError, match="divergence"):
        run(body, threads=64)


def test_a_loop_that_one_thread_never_leaves_is_reported():
    with pytest.raises(KernelError, match=r"runaway loop\s+in thread 7 "):
        run("again: setp.eq.u32 %p0, %t, 7; @%p0 bra again;", instruction_limit=1000)


@pytest.mark.parametrize(
    "instruction",
    [
        "atom.global.add.u32 %r0, [%d0], 1",
        "add.sat.s32 %r0, %t, 1",
        "mov.u32 %r0, %clock",
        "ld.acquire.gpu.u32 %r0, [%d0]",
    ],
)
def test_an_unknown_instruction_is_refused_with_its_line_even_if_never_reached(instruction):
    with pytest.raises(UnsupportedError, match=f"line {FIRST_LINE + 1}: `{instruction.split()[0]}"):
        run(f"ret;\n{instruction};")
