"""What must hold for any configuration."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbaformer as nf

seeded = settings(
    max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
sequence = st.lists(st.integers(0, 30), min_size=1, max_size=40)


@st.composite
def configs(draw):
    key_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    return nf.Config(
        vocab_size=31,
        width=key_heads * group * draw(st.integers(4, 9)),
        heads=key_heads * group,
        key_heads=key_heads,
        ffn_width=draw(st.integers(1, 33)),
        encoder_layers=draw(st.integers(0, 2)),
        decoder_layers=draw(st.integers(1, 2)),
        activation=draw(st.sampled_from(["relu", "gelu", "gelu_tanh"])),
        norm=draw(st.sampled_from(["post", "pre"])),
        positions=draw(st.sampled_from(["sinusoidal", "learned"])),
        window=draw(st.none() | st.integers(1, 9)),
        tie_embeddings=draw(st.booleans()),
        max_length=80,
    )


def logits(model, sources, targets):
    run = nf.Run()
    return model(run.tokens(sources), run.tokens(targets)).sequences()


@seeded
@given(configs(), sequence, sequence, sequence)
def test_the_future_cannot_change_the_past(config, source, past, future):
    model, other = nf.Seq2Seq(config), [(token + 1) % 31 for token in future]
    (one,), (two,) = logits(model, [source], [past + future]), logits(model, [source], [past + other])
    np.testing.assert_array_equal(one[: len(past)], two[: len(past)])
    assert not np.allclose(one[len(past)], two[len(past)])


@seeded
@given(configs(), st.lists(st.tuples(sequence | st.just([]), sequence | st.just([])), min_size=2, max_size=5))
def test_a_sequence_gives_the_same_result_alone_and_in_any_batch(config, pairs):
    model = nf.Seq2Seq(config)
    for (source, target), together in zip(pairs, logits(model, *zip(*pairs, strict=True)), strict=True):
        assert np.isfinite(together).all()
        np.testing.assert_allclose(together, logits(model, [source], [target])[0], atol=1e-4)


@seeded
@given(configs(), st.lists(sequence, min_size=1, max_size=3), st.data())
def test_cached_decoding_in_pieces_and_reordered_equals_a_full_pass(config, sources, data):
    model, run, written = nf.Seq2Seq(config), nf.Decoding(), [[] for _ in sources]
    memory = model.encode(nf.Run().tokens(sources))
    for _ in range(4):
        ceil_div = [data.draw(st.lists(st.integers(0, 30), max_size=12)) for _ in sources]
        written = [old + new for old, new in zip(written, ceil_div, strict=True)]
        cached = model.logits(model.decode(run.tokens(ceil_div), memory)).sequences()
        for found, whole in zip(cached, logits(model, sources, written), strict=True):
            np.testing.assert_allclose(found, whole[len(whole) - len(found) :], atol=1e-4)
        rows = data.draw(st.lists(st.integers(0, len(sources) - 1), min_size=1, max_size=4))
        run.reorder(rows)
        sources, written = [sources[row] for row in rows], [written[row] for row in rows]


@settings(seeded, max_examples=60)
@given(
    configs(), st.booleans(), sequence, st.lists(sequence | st.just([]), min_size=2, max_size=5), st.data()
)
def test_reading_a_shared_prefix_once_changes_no_loss_and_no_gradient(config, rotary, prefix, endings, data):
    config = replace(config, dropout=0.0)
    config = replace(config, positions="rotary", head_width=6) if rotary else config
    inputs = [prefix + ending for ending in endings]
    firsts = [data.draw(st.integers(len(prefix) // 2, len(ids))) for ids in inputs]  # that are learned
    targets = [[-1] * first + ids[first:] for ids, first in zip(inputs, firsts, strict=True)]

    def backward(shares_prefix):
        model, run = nf.LanguageModel(config), nf.Training()
        run.shares_prefix = shares_prefix
        (loss := model.loss(run, inputs, targets)).backward()
        return np.concatenate([[float(loss)], *(p.gradient().ravel() for p in model.parameters().values())])

    np.testing.assert_allclose(backward(True), backward(False), atol=2e-5, rtol=1e-4)


def test_reordering_beams_copies_no_key(monkeypatch):
    model = nf.LanguageModel(nf.Config(vocab_size=9, width=8, heads=2, ffn_width=8, decoder_layers=1))
    run, copied = nf.Decoding(cache=nf.KVCache(reserve=64)), []
    model.decode(run.tokens([[1, 2, 3, 4], [5, 6]]))
    copy_rows = run.backend.copy_rows
    monkeypatch.setattr(run.backend, "copy_rows", lambda *a: (copied.append(len(a[0].buffer)), copy_rows(*a)))
    for parents in ([0, 0, 1], [2, 0, 0]):
        run.reorder(parents)
        model.decode(run.tokens([[1], [2], [3]]))
    assert copied == [3, 3]  # only the new tokens, into the cache


def test_each_layer_of_a_stack_starts_from_its_own_weights():
    weights = nf.LanguageModel(nf.Config(vocab_size=5, width=8, heads=2, ffn_width=8)).weights()
    assert len({weights[f"decoder.blocks.{i}.feed_forward.expand.weight"].tobytes() for i in range(6)}) == 6


def test_weights_survive_a_save_and_a_tied_one_is_stored_once(tmp_path):
    config = nf.Config(vocab_size=9, width=8, heads=2, ffn_width=8, encoder_layers=1, decoder_layers=1)
    saved, loaded = nf.Seq2Seq(config, seed=1), nf.Seq2Seq(config, seed=2)
    logits(loaded, [[1]], [[2]])  # so that the back end holds packed copies of the old weights
    nf.save_weights(saved, tmp_path / "model.safetensors")
    nf.load_weights(loaded, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(logits(loaded, [[1]], [[2, 3]]), logits(saved, [[1]], [[2, 3]]))
    assert [name for name, values in saved.weights().items() if values.shape == (9, 8)] == ["embedding.table"]
    with pytest.raises(nf.InputError, match=r"model\.safetensors: weight decoder\S+ is not in the model"):
        nf.load_weights(nf.LanguageModel(config), tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 10, "heads": 4}, "width 10 is not divisible by 4 heads"),
        ({"key_heads": 3}, "8 heads are not divisible by 3 key_heads"),
        ({"dropout": 1}, "dropout must be at least 0 and below 1"),
        ({"width": 8.0}, "width must be a whole number"),
        (
            {"activation": "swish"},
            "activation must be one of relu, gelu, gelu_tanh, silu, swiglu, geglu, geglu_tanh, not 'swish'",
        ),
    ],
)
def test_a_bad_configuration_is_refused(settings, message):
    with pytest.raises(nf.InputError, match=message):
        nf.Config(vocab_size=10, **settings)


@pytest.mark.parametrize("kind", [nf.Classifier, nf.Tagger])
@pytest.mark.parametrize("labels", [3, np.int64(3), "ab", ["a"], ["a", "a"]])
def test_labels_that_are_not_different_names_are_refused(kind, labels):
    with pytest.raises(nf.InputError, match="labels must be two or more different names"):
        kind(nf.Config(vocab_size=9, width=8, heads=2, ffn_width=8, encoder_layers=1), labels)
