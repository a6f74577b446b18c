"""Tiny random checkpoints, written by transformers itself. Nothing is downloaded."""

import json
import string

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

ENCODER = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40, "num_hidden_layers": 2}
SHAPES = {
    "Bert": {**ENCODER, "max_position_embeddings": 48},
    "Roberta": {**ENCODER, "max_position_embeddings": 50, "type_vocab_size": 1, "layer_norm_eps": 1e-3},
    "XLMRoberta": {**ENCODER, "max_position_embeddings": 50, "type_vocab_size": 1},
    "DistilBert": {"dim": 24, "n_heads": 3, "hidden_dim": 40, "n_layers": 2, "max_position_embeddings": 48},
    "GPT2": {
        "n_embd": 24,
        "n_head": 3,
        "n_layer": 2,
        "n_positions": 48,
        "bos_token_id": 4,
        "eos_token_id": 4,
    },
    "Llama": {
        **ENCODER,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 48,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
}
HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"
CLASSES = [(family, head) for family in list(SHAPES)[:4] for head in HEADS]
CLASSES += [("GPT2", "LMHeadModel"), ("Llama", "ForCausalLM")]
VOCAB_SIZE = 270  # more rows than the tokenizers have tokens


def make(folder, family, head, **changes):
    """The torch model, after saving it with a vocabulary in the older files."""
    torch.manual_seed(0)
    labels = {"id2label": {0: "O", 1: "B-x", 2: "I-x"}} if "Classification" in head else {}
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": VOCAB_SIZE, **SHAPES[family], **labels, **changes}
    )
    model = getattr(transformers, family + head)(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if family.endswith("Bert"):
        letters = string.ascii_lowercase + string.digits
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, "好"]
        (folder / "vocab.txt").write_text("\n".join([*tokens, *(f"##{c}" for c in letters)]) + "\n", "utf-8")
    else:
        tokens = [
            "<s>",
            "<pad>",
            "</s>",
            "<unk>",
            "<|endoftext|>",
            "<mask>",
            *sorted(ByteLevel.alphabet()),
            "Ġa",
        ]
        (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
        (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    return model


def edit(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def outputs(model, sequences):
    """The model's first output for each sequence by itself, end to end."""
    rows = []
    for ids in sequences:
        inputs = {"input_ids": torch.tensor([list(ids)])}
        if getattr(model.config, "type_vocab_size", 1) > 1:
            inputs["token_type_ids"] = (
                torch.arange(len(ids))[None] >= getattr(ids, "second", len(ids))
            ).long()
        out = model(**inputs)[0]
        rows.append(out.reshape(-1, out.shape[-1]))
    return torch.cat(rows)


def assert_close(found, expected, tolerance=1e-4):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(abs(expected).max(), 1e-3))
