import numpy as np
import pytest

import numbaformer as nf
from numbaformer import reference
from numbaformer.nn.embedding import sinusoids
from tests.pipeline.untrained import untrained

TEXT = "Why do the students work here?"


def close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=2e-5)


def check_stack(model, name, ids, states, own, cross=(), memory=None):
    """Recompute a stack from its weights in float64, and compare every array on the way."""
    config, w = model.config, model.weights()

    def linear(x, layer):
        return reference.linear(x, w[f"{layer}.weight"], w[f"{layer}.bias"])[0]

    def norm(x, layer, when):
        return (
            reference.layer_norm(x, w[f"{layer}.weight"], w[f"{layer}.bias"])[0] if config.norm == when else x
        )

    def attend(seen, layer, queries, pairs, turn=False, **rule):
        q, k, v = (x.reshape(len(x), -1, 4).swapaxes(0, 1)[None] for x in (queries, *np.split(pairs, 2, 1)))
        if turn:
            q, k = (reference.rotate(x, np.arange(len(ids))[:, None] * [1, 0.01])[0] for x in (q, k))
        gathered, weights = reference.attention(q, k, v, **rule)[0], reference.attention_weights(q, k, **rule)
        for field, expected in {"queries": q, "keys": k, "values": v, "weights": weights}.items():
            close(getattr(seen, field), expected[0])
        close(seen.gathered, gathered[0])
        return linear(gathered[0].swapaxes(0, 1).reshape(-1, 16), f"{layer}.output")

    rotary = config.positions == "rotary"
    x = 4 * w["embedding.table"][ids] + (0 if rotary else sinusoids(len(ids), 16))
    assert (len(states), len(own), len(cross)) == (3, 2, 0 if memory is None else 2)
    for i in range(2):
        block, rule = f"{name}.blocks.{i}", {"causal": name == "decoder", "window": config.window}
        close(states[i], x)
        qkv = linear(norm(x, f"{block}.attention_norm", "pre"), f"{block}.attention.query_key_value")
        x = x + attend(own[i], f"{block}.attention", qkv[:, :16], qkv[:, 16:], rotary, **rule)
        x = norm(x, f"{block}.attention_norm", "post")
        if cross:
            layer = f"{block}.cross_attention"
            queries = linear(norm(x, f"{block}.cross_norm", "pre"), f"{layer}.query")
            x = x + attend(cross[i], layer, queries, linear(memory, f"{layer}.key_value"))
            x = norm(x, f"{block}.cross_norm", "post")
        wide = linear(norm(x, f"{block}.feed_forward_norm", "pre"), f"{block}.feed_forward.expand").clip(0)
        x = norm(x + linear(wide, f"{block}.feed_forward.contract"), f"{block}.feed_forward_norm", "post")
    close(states[2], x := norm(x, f"{name}.norm", "pre"))
    return x


@pytest.mark.parametrize("shape", [{}, {"norm": "pre", "positions": "rotary", "key_heads": 2, "window": 3}])
def test_every_array_agrees_with_the_reference(shape):
    pipe = untrained("translate", **shape)
    seen = pipe.inspect(TEXT, "为什么学生们要在这里工作？")
    memory = check_stack(pipe.model, "encoder", seen.ids, seen.encoder_states, seen.encoder)
    read = seen.target_ids[:-1]
    check_stack(pipe.model, "decoder", read, seen.decoder_states, seen.decoder, seen.cross, memory)
    assert "".join(seen.target_tokens).replace(" ", "") == "<s>为什么学生们要在这里工作？</s>"

    pipe = untrained("lm", **shape)
    seen = pipe.inspect(TEXT)
    check_stack(pipe.model, "decoder", seen.ids, seen.decoder_states, seen.decoder)
    assert seen.encoder == seen.cross == seen.encoder_states == seen.target_tokens == []


@pytest.mark.parametrize(
    ("family", "head", "text"),
    [
        ("Bert", "Model", ("it is", "so good")),
        ("GPT2", "LMHeadModel", "a 好"),
        ("Llama", "ForCausalLM", "a cat"),
    ],
)
def test_a_checkpoint_shows_what_transformers_does(tmp_path, family, head, text):
    import torch

    from tests.pretrained.checkpoints import assert_close, make

    theirs = make(tmp_path, family, head)
    theirs.set_attn_implementation("eager")
    seen = nf.load(tmp_path).inspect(text)
    inputs = {"input_ids": torch.tensor([seen.ids])}
    if family == "Bert":
        assert " ".join(seen.tokens) == "[CLS] i ##t i ##s [SEP] s ##o g ##o ##o ##d [SEP]"
        inputs["token_type_ids"] = torch.tensor([[0] * 6 + [1] * 7])
    if family == "GPT2":
        assert seen.tokens == ["a", " ", "好 1/3", "好 2/3", "好 3/3"]
    out = theirs(**inputs, output_attentions=True, output_hidden_states=True)
    assert_close([layer.weights for layer in seen.encoder + seen.decoder], torch.cat(out.attentions))
    assert_close(seen.encoder_states + seen.decoder_states, torch.cat(out.hidden_states))


def test_a_translator_follows_its_own_translation_and_is_left_as_it_was():
    pipe = untrained("translate", tie_embeddings=False)
    blocks, names = list(pipe.model.decoder.blocks), list(pipe.model.parameters())
    seen = pipe.inspect(TEXT)
    assert [pipe.tokenizer.decode(seen.target_ids)] == pipe.predict([TEXT]) != [""]
    assert seen.cross[0].weights.shape == (4, len(seen.target_ids) - 1, len(seen.ids))
    assert (pipe.model.decoder.blocks, list(pipe.model.parameters())) == (blocks, names)


@pytest.mark.parametrize(
    ("task", "text", "tokens"),
    [
        ("mlm", "I [MASK].", "[CLS]|I|[MASK]|.|[SEP]"),
        ("mlm", "I.", "[CLS]|I|.|[SEP]"),
        ("classify", "I\t.", "[CLS]|I|[SEP]|.|[SEP]"),
        ("tag", "I.", "[CLS]| |I| |.|[SEP]"),
        ("lm", "é\n\ufffd.", "é 1/2|é 2/2|\n|\ufffd|\ufffd|\ufffd|."),
    ],
)
def test_the_tokens_are_those_that_predict_reads(task, text, tokens):
    assert "|".join(untrained(task).inspect(text).tokens) == tokens


@pytest.mark.parametrize(
    ("task", "arguments", "cause"),
    [
        ("translate", [" "], "the text is empty"),
        ("translate", ["I", ""], "the target is empty"),
        ("translate", ["I " * 30], "tokens, but the model reads at most 20"),
        ("translate", ["I", "I " * 30], "the target has 31 tokens"),
        ("translate", [("I", "work")], "give one text"),
        ("translate", [7], "not a string"),
        ("translate", ["I", 7], "not a string"),
        ("lm", ["a\udcff"], "character 2 of the text is not valid"),
        ("lm", ["I", "我"], "only a translator takes a target"),
        ("classify", ["I"], "takes a pair"),
        ("tag", ["." * 15], "32 tokens, but the model reads at most 20"),
    ],
)
def test_what_cannot_be_inspected_is_refused(task, arguments, cause):
    with pytest.raises(nf.InputError, match=cause):
        untrained(task, max_length=20).inspect(*arguments)
