"""Each architecture and head beside transformers' own."""

import numpy as np
import pytest
import transformers

import numbaformer as nf
from tests.pretrained.checkpoints import (
    CLASSES,
    DECODERS,
    assert_close,
    assert_same_both_ways,
    make,
    outputs,
)

random = np.random.default_rng(0)
BATCH = [random.integers(5, 100, 48).tolist(), nf.Paired(random.integers(5, 100, 9).tolist(), 4), [7]]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
OPTIONS = [
    ("Bert", "ForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    ("GPT2", "LMHeadModel", {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu"}),
    ("Llama", "ForCausalLM", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("Llama", "ForCausalLM", {"head_dim": 10, "mlp_bias": True}),
    ("Llama", "ForCausalLM", {"head_dim": 16, "rope_parameters": LLAMA3}),
    ("ModernBert", "ForSequenceClassification", {"classifier_pooling": "mean", "classifier_bias": True}),
]


@pytest.mark.parametrize(
    ("family", "head", "changes"), [*((*each, {}) for each in CLASSES), *OPTIONS], ids=str
)
def test_outputs_and_gradients_match_transformers(family, head, changes, tmp_path, caplog):
    theirs = make(tmp_path, family, head, **changes)
    caplog.clear()
    ours = nf.load(tmp_path).model
    assert not caplog.records, "every option that transformers writes is known"
    assert_same_both_ways(ours, theirs, BATCH)


@pytest.mark.parametrize(("family", "head"), CLASSES)
def test_both_exports_give_transformers_outputs(family, head, tmp_path):
    expected = outputs(make(tmp_path / "in", family, head), BATCH)
    nf.load(tmp_path / "in").save(tmp_path / "saved")
    pipe = nf.load(tmp_path / "saved")

    nf.export.to_onnx(pipe, tmp_path / "onnx")
    engine = nf.load(tmp_path / "onnx").engine
    assert_close(engine.embeddings(BATCH) if head == "Model" else engine.logits(BATCH), expected)

    pipe.to_transformers(tmp_path / "out")
    again, report = getattr(transformers, family + head).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert (
        [key for key in report["missing_keys"] if "pooler" not in key]
        == list(report["unexpected_keys"])
        == []
    )
    assert_close(outputs(again, BATCH).detach(), expected, 1e-6)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "GPT2", "Qwen2", "MPNet"])
def test_the_older_vocabulary_files_give_transformers_ids(family, tmp_path):
    make(tmp_path, family, "Model")
    ours, theirs = (
        nf.load(tmp_path).tokenizer,
        getattr(transformers, f"{family}Tokenizer").from_pretrained(tmp_path),
    )
    first, second = "Héllo a World, 你好!", "it's 42"
    assert ours.encode(first) == theirs(first)["input_ids"]
    expected = theirs(first, second, return_token_type_ids=True)
    ids, _, start = ours.add_special_tokens(*ours.encode_batch([first, second], special_tokens=False))
    assert ids == expected["input_ids"]
    if family == "Bert":
        assert start == expected["token_type_ids"].index(1)
    literal = ours.encode("[SEP] </s> <|endoftext|> [MASK] <mask>", special_tokens=False)
    assert not set(literal) & set(ours.special_tokens.values()) - {ours.unknown_id}


@pytest.mark.parametrize(("family", "head"), DECODERS)
def test_greedy_and_cached_generation_matches_transformers(family, head, tmp_path):
    theirs, prompts = make(tmp_path, family, head), [BATCH[1], BATCH[2]]
    found = nf.generate(nf.load(tmp_path).model, prompts, max_new_tokens=20)
    for prompt, tokens in zip(prompts, found, strict=True):
        logits = outputs(theirs, [[*prompt, *tokens[:-1]]])
        assert logits.argmax(1)[len(prompt) - 1 :].tolist() == tokens


def test_fine_tuning_keeps_each_of_the_checkpoints_dropouts(tmp_path):
    rates = {"dropout": 0.125, "attention_dropout": 0.25, "seq_classif_dropout": 0.5}
    make(tmp_path / "in", "DistilBert", "Model", **rates)
    rows = [("aa b", "x"), ("c dd", "y")] * 4
    pipe = nf.train(
        "classify", rows, valid=rows, out=tmp_path / "run", from_=tmp_path / "in", steps=1, progress=False
    )
    run, seen = nf.Training(), []
    run.dropout = lambda rate, layout: seen.append(rate)
    pipe.model(run.tokens(BATCH))
    # The embeddings; in each block the attention weights and the feed-forward output; then the head.
    assert [rate for rate in seen if rate] == [0.125, 0.25, 0.125, 0.25, 0.125, 0.5]
