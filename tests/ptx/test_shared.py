"""Races and asynchronous copies in shared memory."""

import numpy as np
import pytest

from tests.ptx import KernelError
from tests.ptx.snippets import run

# Each thread has 16 bytes. %r0 is its own, %r1 a neighbour's in its warp, and %r2 one in the other warp.
PLACES = """mad.lo.u32 %r0, %t, 16, %s; xor.b32 %r1, %r0, 16; xor.b32 %r2, %r0, 512;"""
WORDS = {
    "write": "st.shared.v4.u32 [%r0], {%t, %t, %t, %t};",
    "write_near": "st.shared.u16 [%r1+6], 0;",
    "write_far": "st.shared.u32 [%r2+4], 0;",
    "read": "ld.shared.u32 %r4, [%r0+4];",
    "read_near": "ld.shared.u32 %r4, [%r1+4];",
    "read_far": "ld.shared.v2.u32 {%r4, %r5}, [%r2];",
    "write_together": "st.shared.u32 [tile], %t;",
    "read_past": "ld.shared.u32 %r4, [%r0+16];",
    "read_askew": "ld.shared.u32 %r4, [%r0+2];",
    "copy": "cp.async.cg.shared.global [%r0], [%e0], 16;",
    "commit": "cp.async.commit_group;",
    "wait": "cp.async.wait_group 0;",
    "wait_older": "cp.async.wait_group 1;",
    "wait_all": "cp.async.wait_all;",
    "block": "bar.sync 0;",
    "warp": "bar.warp.sync -1;",
}


def play(script):
    body = "\n".join([PLACES, *(WORDS[word] for word in script.split()), "st.global.u32 [%e1], %r4;"])
    source = np.tile(np.arange(64, dtype=np.uint32).repeat(4).reshape(64, 4), (2, 1))
    return run(body, source, np.zeros(128, np.uint32), threads=64, blocks=2, shared=1024)


@pytest.mark.parametrize(
    ("script", "partner"),
    [
        ("write read write read", 0),
        ("write warp read_near", 1),
        ("write block read_far", 32),
        ("write warp read_near warp read write", 0),
        ("write block read_far block read write", 0),
        ("write_near warp write read", 0),
        ("write_far block write read", 0),
        ("copy wait_all read", 0),
        ("copy commit commit wait_older block read_far", 32),
    ],
)
def test_ordered_accesses_pass_and_see_the_data(script, partner):
    assert (play(script) == np.arange(128) % 64 ^ partner).all()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("write read_near", "read-after-write race with thread 1,"),
        ("write warp read_far", "read-after-write race with thread 32,"),
        ("write write_near", "write-after-write race with thread 1,"),
        ("write warp write_far", "write-after-write race with thread 32,"),
        ("write_together", "write-after-write race"),
        ("write block read_near write", "write-after-read race with thread 1,"),
        ("write block read_near read write", "write-after-read race with thread 1,"),
        ("write block read_far warp read write", "write-after-read race with thread 32,"),
        ("write block read_far copy", "write-after-read race"),
        ("copy commit block read", "read-after-write race with a pending cp.async"),
        ("copy wait read", "pending cp.async"),
        ("copy commit wait_older read", "pending cp.async"),
        ("copy block write", "write-after-write race with a pending cp.async"),
        ("copy commit block wait read_far", "read-after-write race with thread 32,"),
        ("read", "never written"),
        ("write_near block read", "never written"),
        ("write block read_past", "out of range, at byte 1024 of 1024"),
        ("write read_askew", "misaligned"),
    ],
)
def test_a_faulty_sequence_is_reported(script, message):
    with pytest.raises(KernelError, match=message):
        play(script)


def test_a_barrier_in_one_block_does_not_order_another():
    body = f"{PLACES} {WORDS['write']} setp.lt.u32 %p0, %i, 64; @%p0 bar.sync 0; {WORDS['read_far']}"
    with pytest.raises(KernelError, match=r"(?s)read-after-write.*block \(1, 0, 0\)"):
        run(body, threads=64, blocks=2, shared=1024)


def test_a_short_copy_fills_with_zeros_and_reads_no_further_than_its_length():
    body = f"""{PLACES} ld.global.u32 %r3, [%e1]; cp.async.cg.shared.global [%r0], [%e0], 16, %r3;
    cp.async.wait_all; ld.shared.v2.u64 {{%d0, %d1}}, [%r0]; st.global.v2.u64 [%e2], {{%d0, %d1}};"""
    lengths = np.array([16, 0, 5, 15] + [0] * 28, np.uint32)
    result = run(body, np.ones((4, 16), np.uint8), lengths, np.full((32, 16), 9, np.uint8), shared=512)
    assert (result == (np.arange(16) < lengths[:, None])).all()
