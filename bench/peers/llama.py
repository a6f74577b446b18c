"""The models of `bench.races.llama`: a random Llama, and any Llama as the GGUF files that llama.cpp reads."""

import ctypes
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np

import numbaformer as nf
from numbaformer.core.tensor_files import Pending, write_tensors

_BILLION = {  # the blocks of Llama 3.2 1B
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def write_random(like: Path, folder: Path) -> Path:
    """A billion weights, with the vocabulary of the checkpoint `like`."""
    config, rng = json.loads((like / "config.json").read_text()) | _BILLION, np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "mlp.down_proj": (width, inner),
    }
    block |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    block |= {f"self_attn.{name}_proj": (keys if name in "kv" else width, width) for name in "qkvo"}
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {
        f"layers.{i}.{name}": block[name] for i in range(config["num_hidden_layers"]) for name in block
    }

    def pending(shape: tuple[int, ...]) -> Pending:
        def draw() -> np.ndarray:
            values = rng.standard_normal(shape, np.float32) * 0.02 if len(shape) == 2 else np.ones(shape)
            return values.astype(ml_dtypes.bfloat16)

        return Pending(shape, draw, "BF16")

    folder.mkdir()
    shutil.copy(like / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(config))
    write_tensors(folder / "model.safetensors", {f"model.{k}.weight": pending(v) for k, v in shapes.items()})
    return folder


def write_gguf(folder: Path, out: Path) -> Path:
    """In float16, which holds nearly every bfloat16 weight exactly."""
    return nf.load(folder).to_gguf(out)


def quantised(path: Path, kind: str) -> Path:
    """By llama.cpp itself, with its defaults."""
    import llama_cpp

    out, settings = path.with_suffix(f".{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(path), bytes(out), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantise {path}")
    return out
