"""wgmma on a 128 x 128 x 64 product, shared by two warpgroups."""

import numpy as np
import pytest

from tests.ptx import KernelError, UnsupportedError
from tests.ptx.snippets import bfloat_bits, run

SUMS = "{" + ", ".join(f"%f{i}" for i in range(64)) + "}"
TILE_BYTES = 128 * 64 * 2
CORRECT = "fill proxy barrier fence multiply commit wait store"


def swizzled(matrix, mn_major):
    """[128, 64] as rows of 128 bytes, with run j of 16 bytes of row i moved to run j ^ (i % 8).

    MN-major, there are two slabs, each of 64 rows along K by 64 columns along M or N.
    """
    runs = bfloat_bits(np.vstack([matrix[:64].T, matrix[64:].T]) if mn_major else matrix).reshape(128, 8, 8)
    i, j = np.ogrid[:128, :8]
    return runs[i, j ^ i % 8].ravel()


def multiply(script, a_mn_major=False, b_mn_major=False, mode=1, target="sm_90a"):
    """The product that the steps of the script give, and the right one."""
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 128, 64))
    fields = mode << 62 | 1024 // 16 << 32 | 8192 // 16 << 16
    steps = [2048 // 16 if mn_major else 32 // 16 for mn_major in (a_mn_major, b_mn_major)]
    words = {
        "fill": "".join(f"cp.async.cg.shared.global [%r0+{i}], [%e0+{i}], 16;" for i in range(0, 128, 16))
        + "cp.async.wait_all;",
        "proxy": "fence.proxy.async;",
        "barrier": "bar.sync 0;",
        "fence": "wgmma.fence.sync.aligned;",
        "multiply": "".join(
            f"add.u64 %d2, %d0, {k * steps[0]}; add.u64 %d3, %d1, {k * steps[1]}; setp.ne.u32 %p0, {k}, 0;"
            f"wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {SUMS}, %d2, %d3, %p0, 1, 1,"
            f"{a_mn_major:d}, {b_mn_major:d};"
            for k in range(4)
        ),
        "commit": "wgmma.commit_group.sync.aligned;",
        "wait": "wgmma.wait_group.sync.aligned 0;",
        "wait_older": "wgmma.wait_group.sync.aligned 1;",
        "store": "".join(f"mov.f32 %f64, %f{i}; st.global.f32 [%e1+{4 * i}], %f64;" for i in range(64)),
    }
    setup = f"""mad.lo.u32 %r0, %t, 128, %s; shr.u32 %r1, %t, 7; mad.lo.u32 %r1, %r1, 8192, %s;
    shr.u32 %r1, %r1, 4; cvt.u64.u32 %d0, %r1; or.b64 %d0, %d0, {fields};
    add.u32 %r2, %s, {TILE_BYTES}; shr.u32 %r2, %r2, 4; cvt.u64.u32 %d1, %r2; or.b64 %d1, %d1, {fields};"""
    image = np.concatenate([swizzled(a, a_mn_major), swizzled(b, b_mn_major)]).reshape(256, 64)
    body = "\n".join([setup, *(words[word] for word in script.split())])
    result = run(
        body, image, np.zeros((256, 64), np.float32), threads=256, shared=2 * TILE_BYTES, target=target
    )
    thread, i = np.ogrid[:256, :64]
    rows = thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8
    return result, (a @ b.T)[rows, i // 4 * 8 + thread % 4 * 2 + i % 2]


@pytest.mark.parametrize("a_mn_major", [False, True])
@pytest.mark.parametrize("b_mn_major", [False, True])
def test_the_product_is_right_in_each_layout(a_mn_major, b_mn_major):
    np.testing.assert_array_equal(*multiply(CORRECT, a_mn_major, b_mn_major))


@pytest.mark.parametrize(
    "script",
    [
        "fill barrier proxy fence multiply commit wait store",
        "fill proxy barrier fence multiply commit commit wait_older barrier fill store",
    ],
)
def test_other_sound_orders_pass(script):
    np.testing.assert_array_equal(*multiply(script))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("proxy barrier fence multiply", "never written"),
        ("fill proxy fence multiply", "read-after-write race"),
        ("fill barrier fence multiply", "no fence.proxy.async"),
        ("proxy fill barrier fence multiply", "no fence.proxy.async"),
        ("fill proxy barrier multiply", "before any wgmma.fence"),
        ("fill proxy barrier fence multiply commit store", "accumulator before"),
        ("fill proxy barrier fence multiply wait store", "accumulator before"),
        ("fill proxy barrier fence multiply commit wait_older barrier fill", "pending wgmma"),
        ("fill proxy barrier fence multiply commit barrier wait fill", "write-after-read race with thread"),
    ],
)
def test_a_missing_step_is_reported(script, message):
    with pytest.raises(KernelError, match=message):
        multiply(script)


def test_other_swizzles_and_targets_are_refused():
    with pytest.raises(KernelError, match="128-byte swizzle"):
        multiply(CORRECT, mode=2)
    with pytest.raises(UnsupportedError, match="sm_90a"):
        multiply(CORRECT, target="sm_90")
