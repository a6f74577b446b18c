"""On an empty cache other processes compile the kernels that are expected, and nothing depends on them."""

import os

import pytest

EXPECT_SWIGLU = """
import subprocess, sys, time
import numpy as np
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu import swiglu
from numbaformer.kernels.cpu.runtime import jit, launch

started, compiled_here = [], []
popen, compile_function = subprocess.Popen, jit.compile_function
subprocess.Popen = lambda *words, **options: started.append(popen(*words, **options)) or started[-1]
jit.compile_function = lambda own, *rest: compiled_here.append(own) or compile_function(own, *rest)

def check_swiglu():
    backend = get_backend()
    out = backend.empty((1, 1))
    backend.swiglu(backend.upload(np.array([[50.0, 2.0]])), out)
    assert out.tolist() == [[100.0]]

def expect():
    launch.expect([swiglu._gate])
"""


@pytest.fixture
def cold(python, tmp_path):
    return lambda code: python(EXPECT_SWIGLU + code, NUMBA_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=2)


def test_another_process_compiles_an_expected_kernel_and_then_ends(cold):
    cold("""
expect()
[process] = started
process.wait(300)
check_swiglu()
assert swiglu._gate.function not in compiled_here

get_backend().compile_ahead("forward")
check_swiglu()
assert started == [process], "a job that misses no kernel starts no process"
""")


def test_a_kernel_is_compiled_at_its_launch_if_its_process_is_killed(cold):
    cold("""
expect()
time.sleep(0.05)
started[0].kill()
check_swiglu()
assert swiglu._gate.function in compiled_here
""")


@pytest.mark.skipif(os.name != "posix", reason="on Windows, signal 0 is Ctrl-C")
def test_no_process_starts_for_one_thread_or_in_a_frozen_program_and_none_outlives_its_parent(cold):
    result = cold("""
get_backend().set_threads(1)
expect()
get_backend().set_threads(2)
sys.frozen = True
expect()
assert not started
del sys.frozen
get_backend().compile_ahead("forward", "backward", "decode")
print(started[0].pid)
""")
    with pytest.raises(ProcessLookupError):
        os.kill(int(result.stdout), 0)
