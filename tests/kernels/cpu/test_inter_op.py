"""Inter-op parallelism."""

import threading

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.search import generate
from numbaformer.kernels.cpu.runtime.inter_op import for_each_batch
from numbaformer.kernels.cpu.runtime.launch import THREADS

CONFIG = nf.Config(vocab_size=50, width=40, heads=4, ffn_width=72, encoder_layers=1, decoder_layers=2)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(THREADS.shared, "size", 2)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("beams", [1, 3])
def test_searches_side_by_side_find_what_they_find_in_turn(precision, beams):
    rng, engine = np.random.default_rng(0), NativeEngine(nf.Seq2Seq(CONFIG), precision)
    batches = [[rng.integers(50, size=n) for n in rng.integers(1, 20, rows)] for rows in (9, 1, 30, 2, 5)]
    found, threads, both = {}, set(), threading.Barrier(2, timeout=60)

    def search(sources, engine=engine):
        return generate(
            engine, [[1]] * len(sources), sources, limits=12, end=2, sampling=SamplingParameters(beams=beams)
        )

    def work(engine, index):
        if index < 2:
            both.wait()
        threads.add(threading.get_ident())
        found[index] = search(batches[index], engine)

    engine.for_each_batch(work, range(len(batches)))  # first, so that the threads race to pack the weights
    assert found == dict(enumerate(map(search, batches)))
    assert len(threads) == 2


def test_an_error_reaches_the_caller_and_stops_the_other_batches():
    started, finished, running = [], [], threading.Event()

    def work(batch):
        started.append(batch)
        if batch == 0:
            running.wait(60)
            raise nf.InputError("line 7 is wrong")
        for _ in range(100_000):
            nf.ops.linear(nf.Run().tensor([np.ones((1, 2))]), nf.Parameter(np.ones((2, 2))))
            running.set()
        finished.append(batch)

    with pytest.raises(nf.InputError, match="line 7"):
        for_each_batch(work, range(20))
    assert len(started) <= 3
    assert not finished
    assert THREADS.size == 2


def test_a_module_that_keeps_a_tensor_on_itself_is_not_shared_between_threads():
    class Keeping(nf.Module):
        def __call__(self, x):
            self.kept = x
            both.wait()
            return nf.ops.add(x, self.kept)

    model, both, found = nf.Seq2Seq(CONFIG), threading.Barrier(2, timeout=60), {}
    model.encoder.blocks.append(Keeping())
    NativeEngine(model).for_each_batch(
        lambda engine, n: found.update({n: engine.embeddings([[5] * n])}), [2, 3]
    )
    assert {n: len(rows) for n, rows in found.items()} == {2: 2, 3: 3}
