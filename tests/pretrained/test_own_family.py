"""A user's own family, in one file that nothing else names."""

import subprocess
import sys

import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.pretrained.families import qwen
from numbaformer.pretrained.families.llama import Llama
from numbaformer.pretrained.family import FAMILIES
from tests.pretrained.checkpoints import assert_close, make, outputs


class NormalisedHeads(nf.Module):
    def __init__(self, layer, config):
        self.weight, self.config = layer.weight, config
        self.query_norm, self.key_norm = (nn.RMSNorm(config.head_size).weight for _ in range(2))

    def __call__(self, x):
        config, qkv = self.config, ops.linear(x, self.weight)
        keys, values = qkv.width - 2 * config.key_width, qkv.width - config.key_width
        return ops.concatenate(
            ops.rms_norm(qkv[..., :keys], self.query_norm, eps=config.norm_eps, heads=config.heads),
            ops.rms_norm(qkv[..., keys:values], self.key_norm, eps=config.norm_eps, heads=config.key_heads),
            qkv[..., values:],
        )


class OwnQwen3(Llama):
    def decoder(self, config, rng, cross):
        stack = super().decoder(config, rng, cross)
        for block in stack.blocks:
            block.attention.query_key_value = NormalisedHeads(block.attention.query_key_value, config)
        return stack

    class_name = "Qwen3"
    names = Llama.names | {
        "decoder.blocks.{}.attention.query_key_value.query_norm": "layers.{}.self_attn.q_norm.weight",
        "decoder.blocks.{}.attention.query_key_value.key_norm": "layers.{}.self_attn.k_norm.weight",
    }


def test_it_loads_decodes_fine_tunes_exports_and_goes_back_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "qwen3", qwen.Qwen3)  # so that ours is back for the other tests

    class Registered(OwnQwen3):
        model_type = "qwen3"

    theirs, ids = make(tmp_path / "base", "Qwen3", "ForCausalLM"), [9, 40, 7, 81]
    ours = nf.load(tmp_path / "base").model
    assert isinstance(ours.decoder.blocks[0].attention.query_key_value, NormalisedHeads)
    assert_close(ours(nf.Run().tokens([ids])).numpy(), outputs(theirs, [ids]))
    written = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, 4:].tolist()
    assert nf.generate(ours, [ids], max_new_tokens=12) == [written]

    nf.train(
        "lm", [("a cat sat",)] * 40, out=tmp_path / "run", from_=tmp_path / "base", steps=3, progress=False
    )
    tuned = nf.load(tmp_path / "run")
    tuned.to_transformers(tmp_path / "back")
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_close(tuned.model(nf.Run().tokens([ids])).numpy(), outputs(back, [ids]))
    assert nf.export.to_onnx(tuned, tmp_path / "onnx").error == pytest.approx(0, abs=1e-4)


def test_it_wins_though_ours_is_imported_later():
    program = """
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.families.llama import Llama

class Own(Llama):
    model_type = "qwen3"

print(type(family_of({"model_type": "qwen3"})).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "Own"
