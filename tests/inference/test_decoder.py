"""Sequences join, fork, lose tokens and leave, and each gets what a whole pass gives it alone."""

from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf

CONFIG = nf.Config(vocab_size=30, width=16, heads=2, ffn_width=24, encoder_layers=1, decoder_layers=2)


def with_running_sum(config):
    model = nf.LanguageModel(config)
    model.decoder.blocks.insert(1, nf.custom_op(lambda x: np.cumsum(x, 0), None))
    return model


MODELS = {
    "language model": lambda: nf.LanguageModel(replace(CONFIG, positions="rotary", key_heads=1)),
    "translator": lambda: nf.Seq2Seq(CONFIG),
    "lstm translator": lambda: nf.Seq2Seq(replace(CONFIG, positions="none", recurrence="lstm")),
    "custom op": lambda: with_running_sum(CONFIG),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_operations_gives_each_sequence_its_own_result(name, seed, device):
    model, rng = MODELS[name]().to(device), np.random.default_rng(seed)
    decoder, texts, sources = nf.Decoder(model), {}, {}

    def some_ids():
        return rng.integers(30, size=rng.integers(1, 9)).tolist()

    def check(sequences, hidden):
        for sequence, found in zip(sequences, model.logits(hidden).numpy(), strict=True):
            run = nf.Run(device)
            source = [run.tokens([sources[sequence]])] if "translator" in name else []
            np.testing.assert_allclose(
                found, model(*source, run.tokens([texts[sequence]])).numpy()[-1], atol=2e-4
            )

    for action in rng.choice(["admit", "step", "step", "extend", "fork", "truncate", "free"], 60):
        chosen = rng.permutation(list(texts))[: rng.integers(1, 4)].tolist()
        if action == "admit" or not chosen:
            prompts, given = [some_ids(), some_ids()], [some_ids(), some_ids()]
            sequences, hidden = decoder.admit(prompts, given if "translator" in name else None)
            texts |= zip(sequences.tolist(), prompts, strict=True)
            sources |= zip(sequences.tolist(), given, strict=True)
            check(sequences.tolist(), hidden)
        elif action == "step":
            for ids in rng.integers(30, size=(4, len(chosen))).tolist():
                texts |= {each: [*texts[each], token] for each, token in zip(chosen, ids, strict=True)}
                check(chosen, decoder.step(chosen, ids))
        elif action == "extend":
            more = [some_ids() for _ in chosen]
            texts |= {each: texts[each] + ids for each, ids in zip(chosen, more, strict=True)}
            check(chosen, decoder.extend(chosen, more))
        elif action == "fork":
            for child, parent in zip(decoder.cache.fork(chosen * 2).tolist(), chosen * 2, strict=True):
                texts[child], sources[child] = texts[parent], sources[parent]
        elif action == "truncate":
            texts |= {each: texts[each][: rng.integers(len(texts[each]) + 1)] for each in chosen}
            decoder.cache.truncate(chosen, [len(texts[each]) for each in chosen])
        else:
            decoder.cache.free(chosen)
            texts = {each: ids for each, ids in texts.items() if each not in chosen}


def test_the_cache_stays_small_however_many_sequences_pass_through_it():
    decoder = nf.Decoder(nf.Seq2Seq(CONFIG))
    staying, _ = decoder.admit([[1]], [[4, 5, 6]])
    for _ in range(200):
        passing, _ = decoder.admit([[1, 2, 3]], [[7] * 9])
        decoder.step(passing, [5])
        decoder.cache.free(passing)
    decoder.step(staying, [3])
    assert decoder.cache.capacity < 20
    assert decoder.cache.memories[0].pairs.buffer.shape[0] == 3 + 9


def test_a_refused_step_leaves_every_sequence_as_it_was():
    model = nf.LanguageModel(CONFIG)
    decoder = nf.Decoder(model)
    sequences, _ = decoder.admit([[1, 2], [3]])
    mistakes = {
        "token id 30": lambda: decoder.step(sequences, [4, 30]),
        "token id -1": lambda: decoder.admit([[-1]]),
        "each sequence once": lambda: decoder.step([0, 0], [4, 5]),
        "has the sequences": lambda: decoder.step([2], [4]),
        "an id for each": lambda: decoder.step(sequences, [4]),
        "at least one new token": lambda: decoder.extend(sequences, [[4], []]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(nf.InputError, match=message):
            mistake()
    expected = model(nf.Run().tokens([[1, 2, 4]])).numpy()[-1]
    np.testing.assert_allclose(model.logits(decoder.step(sequences, [4, 5])).numpy()[0], expected, atol=1e-5)


def test_a_step_after_the_weights_change_uses_the_new_ones():
    model, other = nf.LanguageModel(CONFIG), nf.LanguageModel(CONFIG, seed=1)
    decoder = nf.Decoder(model)
    sequences, _ = decoder.admit([[1]])
    for _ in range(3):
        decoder.step(sequences, [2])
    model.load_weights(other.weights())
    decoder.cache.truncate(sequences, 0)
    found = model.logits(decoder.step(sequences, [2])).numpy()
    np.testing.assert_allclose(found, other(nf.Run().tokens([[2]])).numpy(), atol=1e-5)
