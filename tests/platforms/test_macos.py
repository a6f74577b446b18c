"""macOS's limits, each imposed on this machine."""

import ctypes
import subprocess
import sys
from types import SimpleNamespace

from numbaformer import machine

LIMITED = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

del os.sched_getaffinity, os.sched_setaffinity
os.environ["NUMBA_THREADING_LAYER"] = "workqueue"  # which aborts if two threads launch at once

def no_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])

import psutil  # whose build for Linux reads /proc as it is imported
sys.addaudithook(no_proc)
import numbaformer as nf

rows = [(f"{i} {'ab'[i % 2]}", "xy"[i % 2]) for i in range(40)]
pipe = nf.train("classify", rows, out=sys.argv[1], steps=3, width=64, layers=1, progress=False)
batches = [[f"{i} a " * 60] * 20 for i in range(12)]
with ThreadPoolExecutor(4) as pool:
    assert list(pool.map(pipe.predict_details, batches)) == list(map(pipe.predict_details, batches))
assert not [name for name in sys.modules if name.endswith(("omppool", "tbbpool"))]
"""


def test_threads_predict_together_with_no_proc_no_affinity_and_no_openmp(tmp_path):
    subprocess.run([sys.executable, "-c", LIMITED, tmp_path], check=True)


def test_a_mac_counts_only_its_performance_cores(monkeypatch):
    def sysctlbyname(name, value, *_):
        value._obj.value = {b"hw.perflevel0.logicalcpu": 6}[name]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert machine.performance_cores() == 6
