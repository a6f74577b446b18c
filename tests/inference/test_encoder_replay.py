"""One short text at a time is replayed from a graph, and gives what it gives in a batch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.nn import TokenEmbedding

CONFIG = nf.Config(vocab_size=50, width=128, heads=4, ffn_width=256, encoder_layers=2, max_length=40)


def engine_for(precision="float32", segments=2):
    model, rng = nf.Encoder(CONFIG), np.random.default_rng(0)
    positions = nf.Parameter(rng.normal(size=(40, 128)))
    model.embedding = TokenEmbedding(50, 128, rng, positions=positions, segments=segments)
    model.embedding.segments.assign(rng.normal(size=(segments, 128)))
    return NativeEngine(model, precision)


def texts(lengths):
    rng = np.random.default_rng(1)
    found = [rng.integers(50, size=length).tolist() for length in lengths]
    return [nf.Paired(ids, i % len(ids)) if i % 2 else ids for i, ids in enumerate(found)]


def check_alone_as_in_a_batch(engine, sequences):
    alone = np.concatenate([engine.embeddings([ids]) for ids in sequences])
    np.testing.assert_allclose(alone, engine.embeddings(sequences), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("precision", "segments"), [("float32", 2), ("float32", 1), ("int8", 2)])
def test_texts_and_pairs_whose_lengths_come_again_get_their_own_results(precision, segments):
    check_alone_as_in_a_batch(engine_for(precision, segments), texts([7, 30, 2, 7, 7, 13, 30, 2, 13, 7]))


def test_a_replay_runs_no_code_of_the_model(monkeypatch):
    engine = engine_for()
    expected = engine.embeddings([[1, 2, 3]])
    monkeypatch.delattr(TokenEmbedding, "__call__")
    np.testing.assert_array_equal(engine.embeddings([[1, 2, 3]]), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.embedding.table.assign(model.embedding.table.numpy()[::-1]),
        lambda model: setattr(model.embedding, "scale", 3.0),
        lambda model: model.encoder.blocks.pop(),
        lambda model: model.encoder.blocks.reverse(),
    ],
)
def test_a_change_to_the_model_shows_in_the_next_call(change):
    engine = engine_for()
    before = engine.embeddings([[1, 2, 3]])
    change(engine.model)
    assert abs(engine.embeddings([[1, 2, 3]]) - before).max() > 1e-3
    check_alone_as_in_a_batch(engine, texts([3, 3]))


def test_a_users_own_layer_runs_in_every_call():
    engine, seen = engine_for(), []
    engine.model.encoder.blocks.append(lambda x: seen.append(x.shape) or x)
    for _ in range(3):
        engine.embeddings([[1, 2, 3]])
    assert len(seen) == 3


@pytest.mark.parametrize("wrong", [-1, 50])
def test_an_id_outside_the_vocabulary_is_refused_at_a_length_that_is_known(wrong):
    engine = engine_for()
    engine.embeddings([[1, 2, 3]])
    with pytest.raises(nf.InputError, match="outside the vocabulary"):
        engine.embeddings([[1, wrong, 3]])


def test_threads_and_copies_do_not_disturb_each_other():
    engine, sequences = engine_for(), texts([5, 9, 20] * 20)
    expected = [engine.embeddings([ids]) for ids in sequences]
    for own in (engine, copy.deepcopy(engine), pickle.loads(pickle.dumps(engine))):
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(own.embeddings, ([ids] for ids in sequences)))
        np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected))
