"""A quantised model's KV cache is in 16 bits, and all that uses a cache works on it."""

import numpy as np
import pytest

import numbaformer as nf

CONFIG = nf.Config(
    vocab_size=50,
    width=192,
    heads=3,
    key_heads=1,
    ffn_width=64,
    decoder_layers=2,
    positions="rotary",
    max_length=700,
)
TEXT = np.random.default_rng(0).integers(50, size=600).tolist()


@pytest.fixture(scope="module")
def model():
    return nf.LanguageModel(CONFIG)


def cache_bytes(decoder):
    return sum(layer.nbytes for layer in decoder.cache.layers)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_it_is_little_over_half_as_large_and_gives_what_a_whole_pass_does(model, precision):
    exact, decoder = nf.Decoder(model), nf.Decoder(model, precision)
    exact.admit([TEXT[:590]])
    sequences, hidden = decoder.admit([TEXT[:590]])
    assert cache_bytes(decoder) < 0.65 * cache_bytes(exact)

    found = [hidden.numpy()[0], *(decoder.step(sequences, [token]).numpy()[0] for token in TEXT[590:])]
    whole = model.decode(nf.Run(precision=precision).tokens([TEXT])).numpy()[589:]
    np.testing.assert_allclose(found, whole, atol=0.02 * abs(whole).max())


def test_a_prompt_gives_the_same_bits_whole_in_chunks_and_in_a_batch(model):
    whole = nf.Decoder(model, "int8").admit([TEXT])[1].numpy()[0]
    decoder = nf.Decoder(model, "int8")
    sequences, _ = decoder.admit([TEXT[:37], TEXT[5:9]])
    decoder.extend(sequences, [TEXT[37:321], TEXT[:3]])
    np.testing.assert_array_equal(decoder.extend(sequences[:1], [TEXT[321:]]).numpy()[0], whole)


def test_a_fork_and_a_verified_draft_get_the_bits_of_plain_steps_across_a_part_of_the_keys(model):
    decoder, draft = nf.Decoder(model, "int8"), TEXT[510:515]
    sequences, _ = decoder.admit([TEXT[:510]])
    forks = decoder.cache.fork([sequences[0]] * 3)
    steps = [decoder.step(sequences, [token]).numpy()[0] for token in draft]
    np.testing.assert_array_equal(decoder.verify(forks[:1], np.array(draft)).numpy(), steps)
    np.testing.assert_array_equal(decoder.step(forks[1:], draft[:1] * 2).numpy(), steps[:1] * 2)


def test_a_long_source_is_attended_to_in_16_bits_and_later_sources_may_join_it():
    shape = {"width": 128, "heads": 2, "ffn_width": 64, "encoder_layers": 1, "decoder_layers": 1}
    model, sources = nf.Seq2Seq(nf.Config(vocab_size=50, max_length=1200, **shape)), [TEXT * 2, TEXT[:9]]
    exact, decoder = nf.Decoder(model), nf.Decoder(model, "int8")
    found = []
    for each in (exact, decoder):
        sequences = np.concatenate([each.admit([[1, 2]], [source])[0] for source in sources])
        found.append(each.step(sequences, [3, 4]).numpy())
    assert decoder.cache.memories[0].pairs.buffer.nbytes < 0.6 * exact.cache.memories[0].pairs.buffer.nbytes
    np.testing.assert_allclose(found[1], found[0], atol=0.03 * abs(found[0]).max())

    expected, rounded = (
        model.encode(nf.Run(precision=each).tokens(sources[:1])) for each in ("float32", "int8")
    )
    np.testing.assert_allclose(rounded.numpy(), expected.numpy(), atol=0.03 * abs(expected.numpy()).max())


def test_a_draft_in_int8_leaves_a_float32_models_cache_as_it_is(model):
    decoder, alone = nf.Decoder(model), nf.Decoder(model)
    sequences, _ = decoder.admit([TEXT[:20]])
    nf.Decoder(model, "int8", decoder.cache).step(sequences, [3])
    decoder.cache.truncate(sequences, [20])
    expected = alone.step(alone.admit([TEXT[:20]])[0], [4]).numpy()
    np.testing.assert_array_equal(decoder.step(sequences, [4]).numpy(), expected)
