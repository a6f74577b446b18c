"""Tiny random checkpoints, written by transformers itself. Nothing is downloaded."""

import json
import string

import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import numbaformer as nf
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.weights import as_checkpoint
from numbaformer.text.demo_sentences import sentence_pairs

LETTERS = string.ascii_letters + string.digits + ".,:?好"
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
SHAPES |= {
    "MPNet": {**ENCODER, "max_position_embeddings": 50},
    "ModernBert": {
        **ENCODER,
        "num_hidden_layers": 4,
        "max_position_embeddings": 48,
        "local_attention": 8,
        "pad_token_id": 1,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
    },
    "Qwen2": {**SHAPES["Llama"], "eos_token_id": 4, "tie_word_embeddings": True},
    "Qwen3": {**SHAPES["Llama"], "eos_token_id": 4, "head_dim": 10},
    "T5": {"d_model": 24, "d_kv": 6, "num_heads": 3, "d_ff": 40, "num_layers": 3, "num_decoder_layers": 2},
    "Bart": {
        "d_model": 24,
        "max_position_embeddings": 48,
        **{
            f"{side}_{name}": n
            for side in ("encoder", "decoder")
            for name, n in [("layers", 2), ("attention_heads", 3), ("ffn_dim", 40)]
        },
    },
}
SHAPES["T5"] |= {
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
}
SHAPES["Marian"] = {
    **SHAPES["Bart"],
    "pad_token_id": 269,
    "decoder_start_token_id": 269,
    "scale_embedding": True,
}
SHAPES["Marian"] |= {"activation_function": "swish"}
TRANSLATORS = [
    ("T5", "ForConditionalGeneration"),
    ("Bart", "ForConditionalGeneration"),
    ("Marian", "MTModel"),
]
DECODERS = [("GPT2", "LMHeadModel"), *((family, "ForCausalLM") for family in ("Llama", "Qwen2", "Qwen3"))]
HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"
CLASSES = [(family, head) for family in [*list(SHAPES)[:4], "MPNet", "ModernBert"] for head in HEADS]
CLASSES += DECODERS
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
            parameter += 0.15 * torch.randn_like(parameter) * parameter.requires_grad
        getattr(model, "final_logits_bias", torch.zeros(1)).normal_(0, 0.1)
    model.save_pretrained(folder)
    if family == "T5":
        pieces = [
            ("<pad>", 0),
            ("</s>", 0),
            ("<unk>", 0),
            ("▁", -2),
            ("▁the", -3),
            *((c, -5) for c in LETTERS),
        ]
        transformers.T5Tokenizer(
            vocab=[(piece, float(score)) for piece, score in pieces], extra_ids=9
        ).save_pretrained(folder)
    elif family == "Marian":
        write_sentencepieces(folder)
    elif family in ("MPNet", "ModernBert"):
        tokens = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *LETTERS, *(f"##{c}" for c in LETTERS)]
        transformers.MPNetTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(
            folder
        )
    elif family.endswith("Bert"):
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


def write_sentencepieces(folder):
    """As OPUS-MT has them: a model for each language, and one vocabulary, with a target's tag."""
    pieces = []
    for name, lines in zip(("source", "target"), zip(*sentence_pairs()[::20], strict=True), strict=True):
        with (folder / f"{name}.spm").open("wb") as file:
            options = {"vocab_size": 130, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines), model_writer=file, **options
            )
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.spm"))
        pieces += map(model.id_to_piece, range(3, len(model)))
    tokens = list(dict.fromkeys(["</s>", "<unk>", ">>cmn_Hans<<", *pieces]))
    tokens += [*(f"▁spare{i}" for i in range(VOCAB_SIZE - 1 - len(tokens))), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    edit(folder, "generation_config.json", bad_words_ids=[[VOCAB_SIZE - 1]])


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


def translator_logits(model, sources, targets):
    """The same for pairs."""
    rows = zip(sources, targets, strict=True)
    return torch.cat(
        [model(torch.tensor([s]), decoder_input_ids=torch.tensor([t])).logits[0] for s, t in rows]
    )


def assert_close(found, expected, tolerance=1e-4):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(abs(expected).max(), 1e-3))


def assert_same_gradients(ours, theirs):
    family = family_of(theirs.config.to_dict())
    [task] = [
        task
        for task, head in family.heads.items()
        if type(theirs).__name__ == family.class_name + head.ending
    ]
    gradients = {
        name: each.read()
        for name, each in as_checkpoint(family, HubHead(task), ours, nf.Parameter.gradient).items()
    }
    named = {
        name: p.grad for name, p in theirs.named_parameters(remove_duplicate=False) if p.grad is not None
    }
    gradients = {name: gradient for name, gradient in gradients.items() if name in named}
    assert len({id(named[name]) for name in gradients}) == len(set(map(id, named.values())))
    scale = max(float(each.abs().max()) for each in named.values())
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, named[name], rtol=0, atol=1e-4 * scale, err_msg=name)


def assert_same_both_ways(ours, theirs, batch):
    """Forward and backward, with no dropout."""
    run = nf.Training()
    run.dropout = lambda rate, layout: None
    found, expected = ours(run.tokens(batch)), outputs(theirs, batch)
    assert_close(found.numpy(), expected)

    upstream = torch.randn(expected.shape)
    expected.backward(upstream)
    run.backward(found, upstream.numpy())
    assert_same_gradients(ours, theirs)
