"""The driver's memory, and global and local accesses."""

import struct

import numpy as np
import pytest

from tests.ptx import EmulatedDriver, KernelError
from tests.ptx.snippets import FIRST_LINE, kernel, run


def test_new_memory_is_aligned_and_reads_as_nan_until_zeroed():
    driver, values = EmulatedDriver(), np.zeros(5, np.float32)
    address = driver.allocate(20)
    driver.zero(address + 4, 8)
    driver.download(values, address)
    assert address % 256 == 0
    np.testing.assert_array_equal(values, [np.nan, 0, 0, np.nan, np.nan])
    assert driver.log == [("allocate", (address, 20)), ("download", (address, 20))]


def test_the_memory_limit_counts_only_live_allocations():
    driver = EmulatedDriver(memory_limit=1000)
    driver.free(driver.allocate(800))
    driver.allocate(800)
    with pytest.raises(MemoryError):
        driver.allocate(800)


def test_the_host_cannot_overrun_an_allocation_or_free_it_twice():
    driver = EmulatedDriver()
    address = driver.allocate(8)
    with pytest.raises(KernelError, match="outside an allocation"):
        driver.upload(address, np.zeros(3, np.float32))
    driver.free(address)
    with pytest.raises(KernelError, match="not a live allocation"):
        driver.free(address)


def test_a_logged_launch_can_be_replayed_until_its_memory_is_freed():
    driver, counts = EmulatedDriver(), np.zeros(32, np.uint32)
    address = driver.allocate(128)
    driver.zero(address, 128)
    ptx = kernel("ld.global.u32 %r0, [%e0]; add.u32 %r0, %r0, 1; st.global.u32 [%e0], %r0;", [4])
    driver.launch(driver.load(ptx, 0), (1, 1, 1), 32, 0, struct.pack("Q", address))
    _, launch = driver.log[-1]
    driver.launch(*launch)
    driver.download(counts, address)
    assert (counts == 2).all()
    driver.free(address)
    driver.allocate(128)
    with pytest.raises(KernelError, match="freed memory"):
        driver.launch(*launch)


@pytest.mark.parametrize(
    ("grid", "threads", "shared", "size", "message"),
    [
        ((0, 1, 1), 32, 0, 8, "cannot run"),
        ((1, 65536, 1), 32, 0, 8, "cannot run"),
        ((1, 1, 1), 2048, 0, 8, "cannot run"),
        ((1, 1, 1), 32, 64, 8, "was loaded for 16 bytes"),
        ((1, 1, 1), 32, 0, 4, "takes 8 bytes"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse_is_refused(grid, threads, shared, size, message):
    driver = EmulatedDriver()
    with pytest.raises(KernelError, match=message):
        driver.launch(driver.load(kernel("", [4]), 16), grid, threads, shared, bytes(size))


def test_a_kernel_must_suit_the_device():
    with pytest.raises(KernelError, match="does not run on"):
        EmulatedDriver((8, 0)).load(kernel("", target="sm_90"), 0)
    with pytest.raises(KernelError, match="shared memory"):
        EmulatedDriver((8, 6)).load(kernel(""), 100 * 1024)


def test_one_vector_load_may_touch_several_allocations():
    body = """setp.lt.u32 %p0, %t, 9; selp.b64 %d0, %e0, %e1, %p0;
    ld.global.nc.v4.u32 {%r0, %r1, %r2, %r3}, [%d0]; st.global.v2.u32 [%e2], {%r3, %r0};"""
    first, second = np.arange(256, dtype=np.uint32).reshape(2, 32, 4)
    result = run(body, first, second, np.zeros((32, 2), np.uint32))
    assert (result == np.vstack([first[:9], second[9:]])[:, [3, 0]]).all()


def test_a_guarded_load_touches_nothing_and_keeps_the_register_in_idle_threads():
    body = "mov.u32 %r0, 7; setp.lt.u32 %p0, %t, 2; @%p0 ld.global.s16 %r0, [%e0]; st.global.u32 [%e1], %r0;"
    assert run(body, np.array([-1, 3], np.int16), np.zeros(32, np.int32)).tolist() == [-1, 3] + [7] * 30


@pytest.mark.parametrize(
    ("access", "message", "thread"),
    [
        ("st.global.u32 [%e0+4], 0", "outside an allocation: byte 256 of 256", "31 of block (1, 0, 0)"),
        ("ld.global.u32 %r0, [%e0+-4]", "outside an allocation: byte -4 of 256", "0 of block (0, 0, 0)"),
        ("ld.global.u8 %r0, [%d7]", "outside every allocation", "0 of block (0, 0, 0)"),
        ("ld.global.v2.u32 {%r0, %r1}, [%e0]", "misaligned", "1 of block (0, 0, 0)"),
    ],
)
def test_a_bad_global_access_names_its_line_and_thread(access, message, thread):
    with pytest.raises(KernelError, match=message) as caught:
        run(f"\n{access};", np.zeros(64, np.uint32), blocks=2)
    assert f"thread {thread}" in str(caught.value)
    assert f"line {FIRST_LINE + 1}: `{access}`" in str(caught.value)


def test_local_memory_is_private_and_bounded():
    body = """.local .align 8 .b8 depot[8]; mov.u64 %d0, depot; st.local.v2.u32 [%d0], {0, %t};
    cvta.local.u64 %d1, %d0; ld.u32 %r0, [%d1+OFFSET]; st.u32 [%e0], %r0;"""
    assert run(body.replace("OFFSET", "4"), np.zeros(32, np.uint32)).tolist() == list(range(32))
    with pytest.raises(KernelError, match="local access of 4 bytes out of range"):
        run(body.replace("OFFSET", "8"), np.zeros(32, np.uint32))
