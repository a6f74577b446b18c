import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scores import best_candidates
from numbaformer.inference.search import generate

CONFIG = nf.Config(
    vocab_size=70, width=24, heads=3, ffn_width=40, encoder_layers=1, decoder_layers=2, tie_embeddings=False
)
INPUTS = [[5], [9, 8, 7, 6, 5, 4, 3], [11, 12]]


class Uncached:
    """Runs each whole sequence by itself at every step."""

    vocab_size, max_length = CONFIG.vocab_size, CONFIG.max_length

    def __init__(self, model):
        self.model = model

    def start(self, prefixes, sources, steps, beams):
        self.rows = [
            [prefix] if sources is None else [sources[i], prefix] for i, prefix in enumerate(prefixes)
        ]
        return self

    def logits(self):
        run = nf.Run(self.model.device)
        return np.array([self.model(*(run.tokens([ids]) for ids in row)).numpy()[-1] for row in self.rows])

    def candidates(self, count):
        return best_candidates(self.logits(), count)

    def advance(self, parents, tokens):
        rows = [self.rows[parent] for parent in parents]
        self.rows = [[*row[:-1], [*row[-1], token]] for row, token in zip(rows, tokens, strict=True)]


@pytest.mark.parametrize("kind", [nf.Seq2Seq, nf.LanguageModel])
@pytest.mark.parametrize(
    "sampling",
    [SamplingParameters(), SamplingParameters(beams=4), SamplingParameters(temperature=1, top_p=0.9)],
)
def test_cached_batched_search_equals_full_passes_of_one_sequence(kind, sampling, device):
    model = kind(CONFIG).to(device)
    inputs = ([[1]] * 3, INPUTS) if kind is nf.Seq2Seq else (INPUTS, None)
    cached, expected = (
        generate(each, *inputs, limits=[20, 3, 9], end=2, sampling=sampling)
        for each in (NativeEngine(model), Uncached(model))
    )
    assert [found.tokens for found in cached] == [found.tokens for found in expected]
    assert [found.log_prob for found in cached] == pytest.approx([f.log_prob for f in expected], abs=1e-3)


def decoded(model, steps, afresh=False, **options):
    """Each step's candidates, as the rows go on, move and thin out; and how many passes Python made."""
    sources, kind = INPUTS if isinstance(model, nf.Seq2Seq) else None, type(model)
    rows, found = NativeEngine(model, **options).start(INPUTS, sources, 20), []
    with (
        nf.Profile() if afresh else nullcontext(),  # a profile sees each op, so nothing is replayed
        patch.object(kind, "decode", autospec=True, side_effect=kind.decode) as decode,
    ):
        for step in range(steps):
            ids, log_probs = rows.candidates(2)
            parents = np.array({9: [2, 0, 0], 15: [0, 1]}.get(step, range(len(ids))))
            rows.advance(parents, (ids[parents, 1] + step) % CONFIG.vocab_size)
            found += [*ids.ravel(), *log_probs.ravel()]
    return found, decode.call_count


@pytest.mark.parametrize(
    ("kind", "shape", "precision"),
    [
        (nf.Seq2Seq, {}, "float32"),
        (nf.LanguageModel, {"positions": "rotary", "activation": "swiglu", "window": 5}, "int8"),
    ],
)
def test_replayed_passes_give_the_bits_of_fresh_ones_as_the_cache_grows(kind, shape, precision):
    model = kind(replace(CONFIG, **shape))
    (replayed, few), (fresh, every) = (
        decoded(model, 80, each, precision=precision) for each in (False, True)
    )
    assert replayed == fresh
    assert few < 15 < every == 80


def test_beams_replay_their_passes_as_they_move_and_finish():
    model, limits = nf.Seq2Seq(CONFIG), [30, 12, 21]
    search = partial(
        generate,
        NativeEngine(model),
        [[1]] * 3,
        INPUTS,
        limits=limits,
        end=None,
        sampling=SamplingParameters(beams=4),
    )
    with nf.Profile(), patch("numbaformer.inference.rows._PYTHON_WORK", 0):
        fresh = search()
    with patch.object(nf.Seq2Seq, "decode", autospec=True, side_effect=nf.Seq2Seq.decode) as decode:
        assert search() == fresh
    assert decode.call_count == 2


def test_a_replayed_pass_is_scored_again_without_python_until_the_count_changes():
    model = nf.LanguageModel(CONFIG)
    sampling = SamplingParameters(min_new_tokens=10)  # until then, a second candidate stands in for the end
    search = partial(generate, NativeEngine(model), INPUTS, limits=20, end=69, sampling=sampling)
    with nf.Profile():
        fresh = search()
    with patch.object(
        nf.LanguageModel, "logits", autospec=True, side_effect=nf.LanguageModel.logits
    ) as logits:
        assert search() == fresh
    assert logits.call_count == 3


def test_a_users_own_block_is_replayed_unless_it_works_on_the_host():
    model = nf.LanguageModel(CONFIG)
    model.decoder.blocks.append(lambda x: nf.ops.add(x, x))
    (replayed, few), (fresh, _) = decoded(model, 20), decoded(model, 20, afresh=True)
    assert replayed == fresh
    assert few < 6
    for on_the_host in (nf.custom_op(np.tanh, None, per_token=True), lambda x: (x.numpy(), x)[1]):
        model.decoder.blocks[-1] = on_the_host
        assert decoded(model, 20)[1] == 20
    recurrent = nf.LanguageModel(nf.Config(vocab_size=70, width=8, ffn_width=8, recurrence="rnn"))
    assert decoded(recurrent, 20)[1] == 20


@pytest.mark.parametrize(
    ("token", "message"), [(70, "token id 70"), (-1, "token id -1"), (3, "max_length is 6")]
)
def test_a_replayed_pass_checks_its_ids_and_positions(token, message):
    rows = NativeEngine(nf.LanguageModel(replace(CONFIG, max_length=6))).start([[1]], None, 20)
    for _ in range(5 if token == 3 else 3):
        rows.advance(np.array([0]), np.array([3]))
    with pytest.raises(nf.InputError, match=message):
        rows.advance(np.array([0]), np.array([token]))


def test_a_search_lets_go_of_its_cache_without_the_garbage_collector():
    rows = NativeEngine(nf.Seq2Seq(CONFIG)).start([[1]], [[5]], 20)
    gc.disable()
    try:
        for _ in range(3):
            rows.advance(np.array([0]), np.array([3]))
        run = weakref.ref(rows.decoder.run)
        del rows
        assert run() is None
    finally:
        gc.enable()


def test_many_rows_find_their_candidates_a_chunk_at_a_time(monkeypatch):
    rows = NativeEngine(nf.LanguageModel(CONFIG)).start([[i] for i in range(11)], None, 1)
    whole = rows.candidates(3)
    monkeypatch.setattr("numbaformer.inference.rows._LOGITS_AT_ONCE", 1)
    monkeypatch.setattr("numbaformer.inference.rows._FEWEST_ROWS", 4)
    rows = NativeEngine(nf.LanguageModel(CONFIG)).start([[i] for i in range(11)], None, 1)
    np.testing.assert_allclose(rows.candidates(3), whole, atol=1e-6)


def test_a_translator_needs_sources():
    with pytest.raises(nf.InputError, match="sources"):
        generate(NativeEngine(nf.Seq2Seq(CONFIG)), [[1]], limits=3, end=2)
