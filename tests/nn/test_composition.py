"""Layers call their children, whatever those are."""

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.testing import check_export, check_gradients

SHAPE = {"width": 16, "heads": 4, "ffn_width": 24, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.2}
CONFIG = nf.Config(vocab_size=20, **SHAPE)
SOURCES, TARGETS = [[3, 4, 5], [6]], [[1, 7, 8, 2], [1, 9, 2]]
CHILDREN = [
    "attention.query_key_value", "attention.output", "cross_attention.query", "cross_attention.key_value",
    "cross_attention.output", "feed_forward.expand", "feed_forward.contract",
]  # fmt: skip


class LoRA(nf.Module):
    """It has no `weight`, and takes nothing but x."""

    def __init__(self, layer):
        rng, (outputs, inputs) = np.random.default_rng(1), layer.weight.shape
        self.layer = layer
        self.down, self.up = nn.Linear(inputs, 2, rng, bias=False), nn.Linear(2, outputs, rng, bias=False)

    def __call__(self, x):
        return self.layer(x) + self.up(self.down(x))


def wrapped_and_merged(build, owner_of, name):
    wrapped, merged = build(), build()
    setattr(owner_of(wrapped), name, lora := LoRA(getattr(owner_of(wrapped), name)))
    weight = getattr(owner_of(merged), name).weight
    weight.assign(weight.numpy() + lora.up.weight.numpy() @ lora.down.weight.numpy())
    return wrapped, merged, lora


def assert_train_alike(wrapped, merged, lora, inputs, targets):
    losses = [model.loss(nf.Training(seed=3), inputs, targets) for model in (wrapped, merged)]
    losses[0].backward()
    assert float(losses[0]) == pytest.approx(float(losses[1]), rel=1e-5)
    assert abs(lora.up.weight.gradient()).max() > 0


@pytest.mark.parametrize("child", CHILDREN)
def test_a_wrapper_trains_decodes_and_exports_as_its_merged_weights_do(child):
    layer, name = child.split(".")
    wrapped, merged, lora = wrapped_and_merged(
        lambda: nf.Seq2Seq(CONFIG), lambda model: getattr(model.decoder.blocks[0], layer), name
    )
    assert_train_alike(wrapped, merged, lora, SOURCES, TARGETS)
    written = [
        nf.generate(model, [[1]] * 2, SOURCES, max_new_tokens=9, beams=2) for model in (wrapped, merged)
    ]
    assert written[0] == written[1]
    check_export(wrapped)


@pytest.mark.parametrize(("kind", "targets"), [(nf.Classifier, [2, 0]), (nf.Tagger, [[0, -1, 2], [1]])])
def test_a_wrapped_head_enters_the_loss(kind, targets):
    models = wrapped_and_merged(lambda: kind(CONFIG, ["a", "b", "c"]), lambda model: model, "head")
    assert_train_alike(*models, SOURCES, targets)


def test_a_model_with_its_own_logits_is_trained_on_them():
    class Capped(nf.LanguageModel):
        def logits(self, hidden):
            return 0.1 * ops.activate(super().logits(hidden), "tanh")

    model, ids = Capped(CONFIG), TARGETS[0]
    logits = model(nf.Run().tokens([ids[:-1]])).numpy()
    expected = -nf.reference.log_softmax(logits)[range(3), ids[1:]].mean()
    assert float(model.loss(nf.Run(), [ids])) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_block_adds_the_residual_for_a_layer_that_takes_none(norm):
    own, usual = (nf.LanguageModel(nf.Config(vocab_size=20, norm=norm, **SHAPE)) for _ in range(2))
    block = own.decoder.blocks[0]
    block.feed_forward = lambda x, inner=block.feed_forward: inner(x)
    found, expected = (model(nf.Run().tokens(SOURCES)).numpy() for model in (own, usual))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_heads_size_need_not_follow_from_the_width():
    model = nf.Seq2Seq(nf.Config(vocab_size=20, **{**SHAPE, "heads": 3}, head_width=10, positions="rotary"))
    assert model.decoder.blocks[0].attention.output.weight.shape == (16, 30)
    check_gradients(model, SOURCES, TARGETS)
    check_export(model)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_dropout_inside_the_feed_forward_network_is_the_same_fused_or_not(activation):
    found = []
    for is_fused in (True, False):
        mlp = nf.nn.MLP(8, 24, np.random.default_rng(0), activation, dropout=0.2, activation_dropout=0.4)
        expand, run = mlp.expand, nf.Training()
        mlp.expand = expand if is_fused else lambda x, expand=expand: expand(x)
        x = run.tensor([np.random.default_rng(1).normal(size=(9, 8))])
        run.backward(out := mlp(x, residual=x))
        found.append(np.concatenate([out.numpy(), x.grad(), expand.weight.gradient()]))
    np.testing.assert_allclose(*found, atol=1e-5)


def test_the_layers_of_a_head_give_their_weights_the_names_that_files_hold():
    config = nf.Config(vocab_size=9, width=8, heads=2, encoder_layers=0, pooler="tanh", head_transform=True)
    layers = [
        name.removesuffix(".weight") for name in nf.Scorer(config).parameters() if name.endswith("weight")
    ]
    assert layers == ["pooler", "transform", "transform_norm", "head"]


def test_attention_takes_rope_as_a_module_or_as_its_table():
    table, x = nf.nn.rotations(4, 4), nf.Run().tensor([np.arange(24).reshape(3, 8) / 10])
    by_table, by_module, without = (
        nf.nn.MultiHeadAttention(8, 2, np.random.default_rng(0), rotations=each)(x).numpy().tolist()
        for each in (table, nf.nn.RoPE(table), None)
    )
    assert by_table == by_module != without
