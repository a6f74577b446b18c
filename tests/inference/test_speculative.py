from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference import speculative
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.search import Strategy, generate, stream
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.runtime.launch import Recording

CONFIG = nf.Config(
    vocab_size=70, width=48, heads=3, ffn_width=300, decoder_layers=2, tie_embeddings=False, max_length=400
)
PROMPT = [9, 8, 7]


@pytest.fixture
def passes(monkeypatch):
    """Makes any model large enough to guess for. Lists the precision of each pass of a guessing search."""
    seen, feed = [], speculative._Revising.feed

    def noting(run, model, ids, precision):
        seen.append(precision)
        return feed(run, model, ids, precision)

    monkeypatch.setattr(speculative, "_LEAST_BYTES", 0)
    monkeypatch.setattr(type(get_backend("cpu")), "has_quick_int8", True)
    monkeypatch.setattr(speculative._Revising, "feed", noting)
    return seen


def written(model, limit, prompt=PROMPT, end=None, precision="float32", **strategy):
    """A search's result, having checked that it has the very bits of one that does not guess."""
    options = {"limits": limit, "end": end, "strategy": Strategy(**strategy)}
    with patch.object(speculative, "_LEAST_BYTES", np.inf):
        expected = generate(NativeEngine(model, precision), [prompt], **options)
    assert generate(NativeEngine(model, precision), [prompt], **options) == expected
    return expected[0].tokens


@pytest.mark.parametrize(
    "shape",
    [{}, {"norm": "post"}, {"positions": "rotary", "activation": "swiglu", "window": 5, "key_heads": 1}],
)
def test_guessing_changes_no_bit_and_saves_most_passes_as_the_cache_grows(shape, passes):
    written(nf.LanguageModel(replace(CONFIG, **shape)), 300)
    assert 300 / 5 <= passes.count("float32") < 300 / 3


@pytest.mark.parametrize("limit", [1, 2, 5, 6, 7, 40])
@pytest.mark.parametrize("prompt", [[4], PROMPT, list(range(11))])
def test_guesses_stop_at_the_limit_and_at_the_end_of_the_context(limit, prompt, passes):
    assert len(written(nf.LanguageModel(replace(CONFIG, max_length=12)), limit, prompt)) == limit
    assert bool(passes) == (limit > 1)


def test_an_end_token_that_comes_too_early_is_passed_over(passes):
    model = nf.LanguageModel(CONFIG)
    end = written(model, 9)[3]
    assert len(written(model, 60, end=end)) <= 3
    assert len(written(model, 60, end=end, min_new_tokens=12)) >= 12


@pytest.mark.parametrize(("every", "gives_up"), [(1, True), (11, False)])
def test_wrong_guesses_are_dropped_and_too_many_end_the_guessing(every, gives_up, passes, monkeypatch):
    likeliest = speculative.Scorer.__call__

    def mistaken(scorer, hidden, count):
        found = likeliest(scorer, hidden, count)
        wrong = hidden.run.backend.precision == "int8" and passes.count("int8") % every == 0
        return found._replace(ids=(found.ids + wrong) % CONFIG.vocab_size)

    monkeypatch.setattr(speculative.Scorer, "__call__", mistaken)
    written(nf.LanguageModel(CONFIG), 100)
    assert passes.count("int8") == 12 if gives_up else passes.count("int8") > 80


def test_weights_that_are_packed_during_a_recorded_pass_are_not_packed_at_each_repeat(passes, monkeypatch):
    jobs, repeat = set(), Recording.repeat

    def noting(recording):
        jobs.update(type(job).__name__ for _, job in recording.launches)
        repeat(recording)

    monkeypatch.setattr(Recording, "repeat", noting)
    nf.generate(nf.LanguageModel(CONFIG), [PROMPT], max_new_tokens=20)
    assert "Int8Job" in jobs
    assert not {name for name in jobs if "Panels" in name}


def test_sampling_does_not_guess(passes):
    written(nf.LanguageModel(CONFIG), 20, temperature=1.0)
    assert passes == ["float32"] * 19


def test_a_stream_gives_the_same_tokens(passes):
    model = nf.LanguageModel(CONFIG)
    assert list(stream(NativeEngine(model), PROMPT, limit=30, end=None, strategy=Strategy())) == written(
        model, 30
    )


def test_batches_beams_int8_and_a_users_own_code_do_not_guess(passes):
    model = nf.LanguageModel(CONFIG)
    nf.generate(model, [PROMPT, PROMPT], max_new_tokens=9)
    nf.generate(model, [PROMPT], max_new_tokens=9, beams=2)
    nf.generate(model, [PROMPT], max_new_tokens=9, precision="int8")
    model.decoder.blocks.append(lambda x: x)
    nf.generate(model, [PROMPT], max_new_tokens=9)
    assert not passes
