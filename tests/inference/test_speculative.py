from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference import speculative
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scheduler import Budget, Scheduler
from numbaformer.inference.search import generate, stream
from numbaformer.kernels import get_backend

CONFIG = nf.Config(
    vocab_size=70, width=48, heads=3, ffn_width=300, decoder_layers=2, tie_embeddings=False, max_length=400
)
PROMPT = [9, 8, 7]


@pytest.fixture
def drafts(monkeypatch):
    """Makes any model large enough to draft for. Lists the draft before each verification."""
    seen, draft = [], speculative.Int8Drafter.draft

    def noting(*arguments):
        seen.append(draft(*arguments))
        return seen[-1]

    monkeypatch.setattr(speculative, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(type(get_backend("cpu")), "has_quick_int8", True)
    monkeypatch.setattr(speculative.Int8Drafter, "draft", noting)
    return seen


def written(model, limit, prompt=PROMPT, end=None, precision="float32", **sampling):
    """A search's result, having checked that it has the very bits of one that does not speculate."""
    expected, found = (
        generate(
            NativeEngine(model, precision),
            [prompt],
            limits=limit,
            end=end,
            sampling=SamplingParameters(speculate=on, **sampling),
        )
        for on in (False, True)
    )
    assert found == expected
    return expected[0].tokens


@pytest.mark.parametrize(
    "shape",
    [{}, {"norm": "post"}, {"positions": "rotary", "activation": "swiglu", "window": 5, "key_heads": 1}],
)
def test_speculation_changes_no_bit_and_saves_most_passes_as_the_cache_grows(shape, drafts):
    written(nf.LanguageModel(replace(CONFIG, **shape)), 300)
    assert 300 / 5 <= len(drafts) < 300 / 3


@pytest.mark.parametrize("limit", [1, 2, 5, 6, 7, 40])
@pytest.mark.parametrize("prompt", [[4], PROMPT, list(range(11))])
def test_drafts_stop_at_the_limit_and_at_the_end_of_the_context(limit, prompt, drafts):
    assert len(written(nf.LanguageModel(replace(CONFIG, max_length=12)), limit, prompt)) == limit
    assert bool(drafts) == (limit > 1)


def test_an_end_token_that_comes_too_early_is_passed_over(drafts):
    model = nf.LanguageModel(CONFIG)
    end = written(model, 9)[3]
    assert len(written(model, 60, end=end)) <= 3
    assert len(written(model, 60, end=end, min_new_tokens=12)) >= 12


@pytest.mark.parametrize(("every", "gives_up"), [(1, True), (3, False)])
def test_wrong_drafts_are_dropped_and_too_many_end_the_drafting(every, gives_up, drafts, monkeypatch):
    draft = speculative.Int8Drafter.draft

    def mistaken(self, text, count):
        ids = draft(self, text, count)
        ids[:] = [(token + (len(drafts) % every == 0)) % CONFIG.vocab_size for token in ids]
        return ids

    monkeypatch.setattr(speculative.Int8Drafter, "draft", mistaken)
    written(nf.LanguageModel(CONFIG), 100)
    drafted = sum(map(len, drafts))
    assert drafted == 12 if gives_up else drafted > 80


def test_a_lookup_drafts_what_last_followed_the_same_three_tokens():
    drafter, text = speculative.LookupDrafter("int8"), [1, 2]
    assert drafter.draft(text, 4) == []
    text += [3, 4, 5, 6, 7, 8, 9, 2, 3]
    assert drafter.draft(text, 4) == []
    text += [1, 2, 3]
    assert (drafter.draft(text, 4), drafter.draft(text, 0)) == ([4, 5, 6, 7], [])
    assert drafter.draft([*text, 1, 2, 3], 4) == [1, 2, 3, 1]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("max_length", [400, 30])
def test_lookups_change_no_bit_whether_they_are_right_or_wrong(precision, max_length, drafts, monkeypatch):
    seen, draft = [], speculative.LookupDrafter.draft

    def noting(self, text, count):
        seen.append([(token + (len(seen) % 3 == 0)) % 6 for token in draft(self, text, count)])
        return seen[-1]

    monkeypatch.setattr(speculative.LookupDrafter, "draft", noting)
    model = nf.LanguageModel(replace(CONFIG, vocab_size=6, max_length=max_length, positions="rotary"))
    written(model, 300, np.array([1, 2, 3, 4, 1, 2, 3]), precision=precision)
    assert [] in seen
    assert len(seen) < 250
    assert not drafts


def test_a_stream_gives_the_same_tokens(drafts):
    model = nf.LanguageModel(CONFIG)
    tokens = stream(NativeEngine(model), Request(PROMPT, 30, Rules()))
    assert list(tokens) == written(model, 30)


def test_a_users_own_block_is_drafted_for(drafts):
    model = nf.LanguageModel(CONFIG)
    model.decoder.blocks.append(lambda x: nf.ops.add(x, x))
    written(model, 30)
    assert any(drafts)


def test_batches_beams_sampling_and_models_that_mix_tokens_otherwise_do_not_draft(drafts):
    model = nf.LanguageModel(replace(CONFIG, max_length=8))
    nf.generate(model, [PROMPT, PROMPT], max_new_tokens=9)
    for options in ({"beams": 2}, {"temperature": 1.0}, {"speculate": False}):
        nf.generate(model, [PROMPT], max_new_tokens=9, **options)
    model.decoder.blocks.append(nf.custom_op(lambda x: np.cumsum(x, 0), None))
    written(model, 9)
    written(nf.LanguageModel(replace(CONFIG, positions="none", recurrence="lstm")), 9)
    assert not any(drafts)


@pytest.mark.parametrize("joins_at", [3, 4, 5])
def test_a_text_drafts_while_it_is_alone_and_keeps_its_bits_when_another_joins(joins_at, drafts):
    engine, rules = NativeEngine(nf.LanguageModel(CONFIG)), Rules()
    first, second = Request(PROMPT, 40, rules), Request([1, 2], 6, rules)
    scheduler = Scheduler(engine.continuous_runner(1, 0), Budget())
    scheduler.waiting.append(first)
    for _ in range(joins_at):
        scheduler.step()
    before = sum(map(len, drafts))
    scheduler.waiting.append(second)
    while scheduler.is_busy:
        scheduler.step()
    assert 0 < before < sum(map(len, drafts))
    expected = generate(engine, [PROMPT, [1, 2]], limits=[40, 6], end=None)
    assert [(each.tokens, each.log_prob, False) for each in (first, second)] == expected
