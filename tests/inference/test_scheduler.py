import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference import search
from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.prefix_cache import PrefixCache
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scheduler import Budget, Scheduler

SHAPE = {"vocab_size": 300, "width": 64, "ffn_width": 96, "heads": 4, "decoder_layers": 2, "max_length": 900}
MODELS = {
    "llama": {"positions": "rotary", "key_heads": 2, "activation": "swiglu"},
    "lstm": {"recurrence": "lstm"},
}
PROMPT = np.random.default_rng(0).integers(300, size=800).tolist()


def serving(model, tokens, precision="float32"):
    decoder = nf.Decoder(model, precision)
    runner = ContinuousRunner(decoder, PrefixCache(decoder.cache, tokens // 2))
    return Scheduler(runner, Budget(32, tokens), is_interactive=True)


def submit(scheduler, prompt, limit, **sampling):
    scheduler.waiting.append(request := Request(prompt, limit, Rules(SamplingParameters(**sampling))))
    return request


@pytest.mark.parametrize(
    ("kind", "precision"), [("llama", "float32"), ("llama", "int8"), ("llama", "int4"), ("lstm", "float32")]
)
def test_a_text_gets_the_bits_that_it_would_alone(kind, precision):
    model = nf.LanguageModel(nf.Config(**SHAPE, **MODELS[kind]))
    prompts = [PROMPT[:n] for n in (1, 2, 3, 129, 130, 700, 131, 800)]
    prompts += [PROMPT[n:] for n in range(770, 799, 3)]
    ways = [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5}, {"repetition_penalty": 2.0}]
    scheduler, requests = serving(model, 4000, precision), []
    for i, prompt in enumerate(prompts):
        requests.append(submit(scheduler, prompt, 9, **ways[i % 4]))
        scheduler.step()
    while scheduler.is_busy:
        scheduler.step()
    engine = NativeEngine(model, precision)
    for each in requests:
        alone = search.generate(engine, [each.prompt], limits=9, end=None, sampling=each.rules.sampling)
        assert alone == [(each.tokens, each.log_prob, False)]
    assert (scheduler.runner.cache.lengths >= 0).sum() == len(scheduler.runner.prefixes)


def test_a_long_prompt_stalls_nobody_and_what_does_not_fit_waits():
    scheduler = serving(nf.LanguageModel(nf.Config(**SHAPE)), 900)
    early = submit(scheduler, [1, 2], 30)
    scheduler.step()
    long, short, late, bad = (submit(scheduler, each, 5) for each in (PROMPT, [3, 4], PROMPT[1:], [5, 6]))
    bad.is_cancelled, before = True, len(early.tokens)
    for _ in range(6):  # prefill and decode take turns
        scheduler.step()
    assert (len(early.tokens) - before, long.tokens, len(scheduler.waiting)) == (3, [], 2)
    assert short.tokens
    while scheduler.is_busy:
        scheduler.step()
    assert (len(long.tokens), len(late.tokens), bad.tokens, bad.finish_reason) == (5, 5, [], "cancelled")


def test_a_waiting_text_takes_the_place_of_one_that_finishes():
    engine = NativeEngine(nf.LanguageModel(nf.Config(**SHAPE)))
    scheduler = Scheduler(engine.continuous_runner(2, 0), Budget(rows=2))
    long, *short = (submit(scheduler, [1, 2], limit) for limit in (20, 3, 3, 3))
    while not all(each.finish_reason for each in short):
        scheduler.step()
    assert not long.finish_reason


def test_a_text_that_outgrows_the_context_changes_no_other():
    engine = NativeEngine(nf.LanguageModel(nf.Config(**SHAPE | {"max_length": 12})))
    prompts = [PROMPT[:2], PROMPT[:7], PROMPT[:11]]
    alone = [search.generate(engine, [prompt], limits=30, end=None)[0].tokens for prompt in prompts]
    assert [each.tokens for each in search.generate(engine, prompts, limits=30, end=None)] == alone
