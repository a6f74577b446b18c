"""A model that is only run holds each matrix once, packed, and its exact values can still be had."""

import copy
import os
import threading
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import numbaformer as nf
from numbaformer.kernels.cpu.simd.target import HAS_BFLOAT16
from tests.pipeline.untrained import untrained

BFLOAT16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="this processor has no bfloat16")
IDS = [[5, 9, 300, 41]]


@pytest.fixture
def folder(tmp_path):
    untrained("lm", width=256, ffn_width=1024, decoder_layers=4, max_length=32).save(tmp_path / "model")
    return tmp_path / "model"


def logits(model, precision="float32"):
    return model(nf.Run(precision=precision).tokens(IDS)).numpy()


@pytest.mark.parametrize(
    ("precision", "fraction"),
    [("float32", 1), pytest.param("bfloat16", 1 / 2, marks=BFLOAT16), ("int8", 1 / 4)],
)
def test_a_loaded_model_takes_about_the_memory_of_its_storage_type(folder, precision, fraction):
    nf.load(folder, precision=precision).predict(["We"], max_new_tokens=2)  # which compiles the kernels
    tracemalloc.start()
    pipe = nf.load(folder, precision=precision)
    pipe.predict(["We"], max_new_tokens=2)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.9 < held / (fraction * os.path.getsize(folder / "model.safetensors")) < 1.3


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=BFLOAT16), "int8"])
def test_the_exact_weights_are_saved_copied_and_trained_whatever_was_loaded(folder, precision, tmp_path):
    stored, exact = load_file(folder / "model.safetensors"), logits(nf.load(folder).model)
    pipe = nf.load(folder, precision=precision)
    np.testing.assert_allclose(logits(pipe.model, precision), exact, atol=0.05 * abs(exact).max())
    (folder / "model.safetensors").unlink()
    pipe.save(tmp_path / "copy")
    np.testing.assert_equal(load_file(tmp_path / "copy" / "model.safetensors"), stored)
    np.testing.assert_equal(logits(copy.deepcopy(pipe.model)), exact)
    trainer = nf.Trainer(pipe.model, nf.AdamW(1e-3))
    np.testing.assert_equal(pipe.model.weights(), stored)
    assert float(trainer.step(IDS)) > float(trainer.evaluate(IDS))


def test_rounded_weights_never_pass_for_those_of_a_file_that_was_overwritten(folder, tmp_path):
    pipe = nf.load(folder, precision="int8")
    before = pipe.predict(["We"], max_new_tokens=3)
    (folder / "model.safetensors").write_bytes(b"")
    assert pipe.predict(["We"], max_new_tokens=3) == before
    with pytest.raises(nf.InputError, match="overwritten since it was loaded"):
        pipe.save(tmp_path / "copy")
    assert not any((tmp_path / "copy").iterdir())


def test_saving_copies_one_tensor_at_a_time(folder, tmp_path):
    model = nf.load(folder).model
    tracemalloc.start()
    nf.save_weights(model, tmp_path / "weights")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize(tmp_path / "weights") / 4


def test_weights_that_are_loaded_while_another_thread_predicts_take_effect(folder):
    model, stop = nf.load(folder).model, threading.Event()
    choices = [model.weights(), {name: 0.5 * values for name, values in model.weights().items()}]
    expected = []
    for weights in choices:
        model.load_weights(weights)
        expected.append(logits(model))

    def predict():
        while not stop.is_set():
            logits(model)

    for attempt in range(40):
        stop.clear()
        (thread := threading.Thread(target=predict)).start()
        model.load_weights(choices[attempt % 2])
        stop.set()
        thread.join()
        np.testing.assert_equal(logits(model), expected[attempt % 2])
