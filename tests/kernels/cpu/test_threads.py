import os

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend

PRELUDE = """
import psutil
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.runtime.launch import THREADS
from tests.kernels.cpu.workload import digests, run_every_kernel
"""


def test_the_thread_count_changes_no_bit(python):
    code = """
found, threads = [], []
for count in (1, 2, 3, 7):
    get_backend().set_threads(count)
    assert THREADS.size == count
    found.append(digests(run_every_kernel()))
    threads.append(psutil.Process().num_threads())
assert [count - threads[0] for count in threads] == [0, 1, 2, 6]
assert not {name for other in found for name in other if other[name] != found[0][name]}
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=7)


def test_repeated_launches_wait_for_each_other_with_more_threads_than_processors(python):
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
    python(PRELUDE + code, NUMBA_NUM_THREADS=7)


def test_python_threads_may_launch_at_once(python):
    code = """
from concurrent.futures import ThreadPoolExecutor
expected = digests(run_every_kernel())
with ThreadPoolExecutor(4) as pool:
    assert all(found == expected for found in pool.map(lambda _: digests(run_every_kernel()), range(8)))
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_runs_kernels_and_so_does_its_parent(python):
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
    python(PRELUDE + code, NUMBA_NUM_THREADS=2)


def test_idle_workers_sleep_and_are_woken_however_the_launches_are_spaced(python):
    code = """
import random, time
import numpy as np
from numbaformer.kernels.protocol import Epilogue
backend, x = get_backend(), np.ones((512, 256), np.float32)
def launch():
    backend.elementwise(x, out := np.zeros_like(x), Epilogue(residual=x))
    assert (out == 2).all()
for _ in range(3000):
    backend.set_threads(random.choice([1, 2, 4]))
    launch()
    until = time.perf_counter() + random.random() * 1e-3
    while time.perf_counter() < until:
        pass
time.sleep(0.3)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.1
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=4)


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


def test_asynchronous_launches_change_no_bit_while_another_thread_shares_the_pool(python):
    code = """
import contextlib, copy, threading
import numpy as np
import numbaformer as nf
from numbaformer.kernels.cpu.runtime.memory import POOL
config = nf.Config(vocab_size=300, width=64, heads=4, ffn_width=128, dropout=0.1)
rng, first = np.random.default_rng(0), nf.Seq2Seq(config)
batches = [[rng.integers(300, size=(rows, 12)).tolist() for _ in "st"] for rows in (40, 3, 70, 9) * 3]
def trained(threads):
    get_backend().set_threads(threads)
    trainer = nf.Trainer(copy.deepcopy(first), nf.AdamW(1e-3))
    return [float(trainer.step(*batch)) for batch in batches], trainer.model.weights()
def logits():
    run = nf.Run()
    return first(*map(run.tokens, batches[0])).numpy()
get_backend().asynchronous = contextlib.nullcontext
expected, reserved, alone = trained(2), POOL.reserved, logits()
del get_backend().asynchronous
np.testing.assert_equal(trained(1), expected)
assert THREADS.stream.end == 0 and POOL.reserved < 1.1 * reserved
stop, agreed = threading.Event(), []
def predict():
    while not stop.is_set():
        agreed.append(np.array_equal(logits(), alone))
threading.Thread(target=predict, daemon=True).start()
for threads in (2, 5):
    np.testing.assert_equal(trained(threads), expected)
stop.set()
assert agreed and all(agreed)
"""
    python(PRELUDE + code, NUMBA_NUM_THREADS=5)


def test_a_waiting_kernel_keeps_the_memory_that_python_has_dropped():
    backend = get_backend()
    with backend.asynchronous():
        run = nf.Run()
        x = run.tensor([np.ones((7, 512))])
        outputs = [nf.ops.linear(x, nf.Parameter(np.full((512, 512), i))) for i in range(20)]
    assert [out.numpy().mean() for out in outputs] == [512 * i for i in range(20)]
