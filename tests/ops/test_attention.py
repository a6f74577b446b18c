"""Attention's scale and its relative position bias, against transformers' T5."""

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention, T5Config

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.testing import check_export, check_gradients

WIDTH, HEADS, HEAD_SIZE, REACH = 10, 3, 5, 12


class T5SelfAttention(nf.Module):
    def __init__(self, causal):
        rng, self.causal = np.random.default_rng(0), causal
        buckets = T5Attention._relative_position_bucket(torch.arange(-REACH, REACH + 1), not causal, 8, REACH)
        self.qkv = nn.Linear(WIDTH, 3 * HEADS * HEAD_SIZE, rng, bias=False)
        self.output = nn.Linear(HEADS * HEAD_SIZE, WIDTH, rng, bias=False)
        self.bias = ops.PositionBias(nf.Parameter(rng.normal(size=(8, HEADS))), buckets.numpy())

    def __call__(self, x):
        return self.output(
            ops.self_attention(self.qkv(x), heads=HEADS, causal=self.causal, scale=1.0, bias=self.bias)
        )


def test_the_result_and_the_biass_gradient_are_t5s(device):
    ours, x = T5SelfAttention(causal=False).to(device), np.random.default_rng(1).normal(size=(30, WIDTH))
    sizes = {"d_model": WIDTH, "num_heads": HEADS, "d_kv": HEAD_SIZE, "dropout_rate": 0.0}
    config = T5Config(relative_attention_num_buckets=8, relative_attention_max_distance=REACH, **sizes)
    config._attn_implementation = "eager"
    theirs, weights = T5Attention(config, has_relative_attention_bias=True, layer_idx=0), ours.weights()
    arrays = [*np.split(weights["qkv.weight"], 3), weights["output.weight"], weights["bias.table"]]
    for layer, values in zip(
        [theirs.q, theirs.k, theirs.v, theirs.o, theirs.relative_attention_bias], arrays, strict=True
    ):
        layer.weight.data = torch.tensor(values)
    out, expected = (
        ours(nf.Training(device).tensor([x])),
        theirs(torch.tensor(x[None], dtype=torch.float32))[0][0],
    )
    np.testing.assert_allclose(out.numpy(), expected.detach(), atol=1e-5)
    ops.total(out * out).backward()
    (expected * expected).sum().backward()
    np.testing.assert_allclose(
        ours.bias.table.gradient(), theirs.relative_attention_bias.weight.grad, atol=1e-4
    )


@pytest.mark.parametrize("opset", [18, 23])
def test_a_decoder_with_the_bias_trains_exports_and_writes_what_whole_passes_do(opset):
    config = nf.Config(vocab_size=20, width=WIDTH, heads=1, ffn_width=8, decoder_layers=1, norm="pre")
    model, ids = nf.LanguageModel(config), [3, 4]
    model.decoder.blocks.append(T5SelfAttention(causal=True))
    check_gradients(model, [[1, 2, 3, 4], [5, 7]])
    check_export(model, opset=opset)
    decoder = nf.Decoder(model)
    sequences, hidden = decoder.admit([ids])
    for token in range(20):
        expected = model(nf.Run().tokens([ids])).numpy()[-1:]
        np.testing.assert_allclose(model.logits(hidden).numpy(), expected, atol=1e-4)
        ids.append(token)
        hidden = decoder.step(sequences, [token])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "scale must be a number above 0"),
        ({"bias": nf.Parameter(np.ones((3, 2)))}, "must be a PositionBias"),
        ({"bias": ops.PositionBias(nf.Parameter(np.ones((3, 2))), [0, 1, 3])}, r"calls for \(4, 2\)"),
        ({"bias": ops.PositionBias(nf.Parameter(np.ones((3, 1))), [0])}, r"calls for \(3, 2\)"),
    ],
)
def test_a_bad_scale_or_bias_is_refused(options, message):
    with pytest.raises(nf.InputError, match=message):
        ops.self_attention(nf.Run().tensor([np.ones((2, 12))]), heads=2, **options)
