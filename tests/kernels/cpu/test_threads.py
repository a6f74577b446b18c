import os

import pytest

from numbaformer.errors import InputError
from numbaformer.kernels import get_backend

PRELUDE = """
import numba
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.runtime.launch import THREADS
from tests.kernels.cpu.workload import digests, run_every_kernel
"""


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_the_thread_count_changes_no_bit(python, layer):
    code = """
found = []
for count in (1, 2, 3, 7):
    get_backend().set_threads(count)
    assert THREADS.size == count
    found.append(digests(run_every_kernel()))
numba.threading_layer()  # raises unless the threads were started
assert not {name for other in found for name in other if other[name] != found[0][name]}
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=7, OMP_WAIT_POLICY="passive", NUMBA_THREADING_LAYER=layer)


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_repeated_launches_wait_for_each_other_with_more_threads_than_processors(python, layer):
    code = """
import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.search import generate
model = nf.LanguageModel(nf.Config(vocab_size=2000, width=256, heads=4, ffn_width=1024, decoder_layers=2))
def written(threads):
    get_backend().set_threads(threads)
    return generate(NativeEngine(model), [[1, 2], [3]], limits=20, end=None)
assert written(1) == written(2) == written(7)
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=7, OMP_WAIT_POLICY="passive", NUMBA_THREADING_LAYER=layer)


def test_python_threads_may_launch_at_once_under_the_workqueue_layer(python):
    code = """
from concurrent.futures import ThreadPoolExecutor
expected = digests(run_every_kernel())
with ThreadPoolExecutor(4) as pool:
    assert all(found == expected for found in pool.map(lambda _: digests(run_every_kernel()), range(8)))
assert numba.threading_layer() == "workqueue"
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_forked_child_runs_kernels_and_so_does_its_parent(python, layer):
    code = """
import os, signal
expected = digests(run_every_kernel())
if (child := os.fork()) == 0:
    signal.alarm(60)
    get_backend().set_threads(2)
    os._exit(digests(run_every_kernel()) != expected)
assert os.waitpid(child, 0)[1] == 0
assert THREADS.size == 2 and digests(run_every_kernel()) == expected
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER=layer)


def test_the_default_thread_count_follows_the_quota_unless_the_user_names_one(monkeypatch):
    from numbaformer.kernels.cpu.runtime import launch

    monkeypatch.setattr(launch.numba.config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.setattr(launch, "processor_quota", lambda: 3)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert launch.ThreadPool().size == 3
    monkeypatch.setenv("NUMBA_NUM_THREADS", "8")
    assert launch.ThreadPool().size == 8


def test_fewer_than_one_thread_is_refused():
    with pytest.raises(InputError, match="threads"):
        get_backend().set_threads(0)
