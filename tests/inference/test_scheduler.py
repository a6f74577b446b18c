import numpy as np
import pytest

import numbaformer as nf
from numbaformer.inference import search
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.scheduler import Request, Scheduler

SHAPE = {"vocab_size": 300, "width": 64, "ffn_width": 96, "heads": 4, "decoder_layers": 2, "max_length": 900}
MODELS = {
    "llama": {"positions": "rotary", "key_heads": 2, "activation": "swiglu"},
    "lstm": {"recurrence": "lstm"},
}
PROMPT = np.random.default_rng(0).integers(300, size=800).tolist()


def submit(scheduler, prompt, limit):
    """The list that its tokens join, and then None or an error."""
    found = []
    scheduler.waiting.append(Request(prompt, limit, lambda token: not found.append(token), found.append))
    return found


@pytest.mark.parametrize(
    ("kind", "precision"), [("llama", "float32"), ("llama", "int8"), ("llama", "int4"), ("lstm", "float32")]
)
def test_a_text_gets_the_bits_that_it_would_alone(kind, precision, monkeypatch):
    model, seen = nf.LanguageModel(nf.Config(**SHAPE, **MODELS[kind])), []
    candidates = search.Search.candidates
    monkeypatch.setattr(search.Search, "candidates", lambda *a: seen.append(found := candidates(*a)) or found)
    prompts = [PROMPT[:n] for n in (1, 2, 3, 129, 130, 700, 131, 800)] + [
        PROMPT[n:] for n in range(770, 799, 3)
    ]
    engine = NativeEngine(model, precision)
    expected = [[*search.generate(engine, [each], limits=9, end=None)[0].tokens, None] for each in prompts]
    alone, seen[:] = sorted(log_probs.item() for _, log_probs in seen), []

    scheduler, found = Scheduler(nf.Decoder(model, precision), 4000), []
    for prompt in prompts:
        found.append(submit(scheduler, prompt, 9))
        scheduler.step()
    while scheduler.is_busy:
        scheduler.step()
    assert found == expected
    assert sorted(log_probs.item() for _, log_probs in seen) == alone
    assert (scheduler.cache.lengths >= 0).sum() == len(scheduler.kept)


def test_a_long_prompt_stalls_nobody_and_what_does_not_fit_waits():
    scheduler = Scheduler(nf.Decoder(nf.LanguageModel(nf.Config(**SHAPE))), 900)
    early = submit(scheduler, [1, 2], 30)
    scheduler.step()
    long, short, late, bad = (submit(scheduler, each, 5) for each in (PROMPT, [3, 4], PROMPT[1:], [5, 6]))
    scheduler.waiting[-1].is_cancelled, before = True, len(early)
    for _ in range(3):
        scheduler.step()
    assert (len(early) - before, long, len(short) > 0, len(scheduler.waiting)) == (3, [], True, 2)
    while scheduler.is_busy:
        scheduler.step()
    assert (len(long), len(late), bad) == (6, 6, [None])
