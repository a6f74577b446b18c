"""Checkpoints as they are really stored, and those that must be refused."""

import json
import os

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, edit, make, outputs

BATCH = [[5, 9, 33, 8], [7, 6]]


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_weights_in_half_precision_load(dtype, tmp_path):
    theirs = make(tmp_path, "Llama", "ForCausalLM")
    (tmp_path / "model.safetensors").unlink()
    for parameter in theirs.parameters():
        parameter.data = parameter.data.to(dtype)
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(nf.load(tmp_path).engine.logits(BATCH), outputs(theirs.float(), BATCH))


def test_gamma_and_beta_load_and_so_does_either_of_two_tied_matrices(tmp_path):
    theirs = make(tmp_path, "Bert", "ForMaskedLM")
    names = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    names["bert.embeddings.word_embeddings"] = "cls.predictions.decoder"
    for old, new in names.items():
        rewrite(
            tmp_path, lambda tensors, old=old, new=new: {k.replace(old, new): v for k, v in tensors.items()}
        )
    assert_close(nf.load(tmp_path).engine.logits(BATCH), outputs(theirs, BATCH))


def test_robertas_limit_leaves_out_its_two_unused_positions(tmp_path):
    make(tmp_path, "Roberta", "Model")
    assert nf.load(tmp_path).model.config.max_length == 48


def test_a_vocabulary_is_cased_as_its_settings_say(tmp_path):
    make(tmp_path, "Bert", "Model")
    assert nf.load(tmp_path).tokenizer.encode("A") == [2, 5, 3]
    edit(tmp_path, "tokenizer_config.json", do_lower_case=False)
    assert nf.load(tmp_path).tokenizer.encode("A") == [2, 1, 3]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "Bert",
            {"model_type": "xlnet"},
            "'xlnet' is not supported, only bart, bert, .*roberta",
        ),
        (
            "Bert",
            {"architectures": ["BertForMultipleChoice"]},
            "Choice is not supported, only BertModel",
        ),
        ("Bert", {"position_embedding_type": "relative_key"}, "position_embedding_type = 'relative_key'"),
        ("Bert", {"hidden_act": "mish"}, "hidden_act = 'mish' is not supported, only 'gelu' or"),
        ("Bert", {"is_decoder": True}, "is_decoder"),
        ("Bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("Bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("Bert", {"hidden_size": "wide"}, "width must be a whole number"),
        ("Bert", {"intermediate_size": 41}, r"intermediate.dense.weight has shape \(40, 24\)"),
        ("Bert", {"num_hidden_layers": 3}, "encoder.layer.2.attention.self.query.weight is missing"),
        ("Bert", {"num_hidden_layers": 1}, "but config.json says 1 layers"),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("GPT2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("Llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rope_parameters"),
        ("Llama", {"mlp_bias": 2}, "mlp_bias = 2"),
        ("Llama", {}, "lm_head.weight is missing"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, changes, message, tmp_path):
    make(tmp_path, family, "Model")
    edit(tmp_path, **changes)
    with pytest.raises(nf.InputError, match=message):
        nf.load(tmp_path)


def test_an_option_that_no_architecture_has_is_reported(tmp_path, caplog):
    make(tmp_path, "Bert", "Model")
    edit(tmp_path, trained_by="someone")
    nf.load(tmp_path)
    assert "trained_by" in caplog.text


@pytest.mark.parametrize("changes", [{"problem_type": "regression"}, {"id2label": {"1": "a"}}])
def test_a_head_of_several_numbers_or_with_unnumbered_labels_is_refused(changes, tmp_path):
    make(tmp_path, "Bert", "ForSequenceClassification")
    edit(tmp_path, **changes)
    with pytest.raises(nf.InputError, match=next(iter(changes))):
        nf.load(tmp_path)


def test_pickled_or_damaged_weights_and_a_missing_vocabulary_are_refused(tmp_path):
    make(tmp_path, "Bert", "Model")
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(nf.InputError, match=r"no tokenizer\.json, vocab\.txt"):
        nf.load(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(nf.InputError, match=r"cannot read \S+model\.safetensors"):
        nf.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(nf.InputError, match="pickle"):
        nf.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.txt"])
def test_a_git_lfs_pointer_is_called_that(name, tmp_path):
    make(tmp_path, "Bert", "Model")
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(nf.InputError, match=f"{name} is a Git LFS pointer"):
        nf.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_may_not_be_read_is_not_called_missing(name, tmp_path):
    make(tmp_path, "Bert", "Model")
    (tmp_path / name).chmod(0)
    if os.access(tmp_path / name, os.R_OK):
        pytest.skip("this user may read any file")
    with pytest.raises(nf.InputError, match=f"{name}: Permission denied"):
        nf.load(tmp_path)


@pytest.mark.parametrize(
    ("mode", "normalised"), [("mean_tokens", True), ("cls_token", False), ("lasttoken", True)]
)
def test_vectors_are_pooled_as_a_sentence_transformers_folder_says(mode, normalised, tmp_path, caplog):
    folder = tmp_path / "in"
    theirs, texts = make(folder, "Bert", "Model"), ["a b c", "", "d " * 30]
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{i}_{name}"}
        for i, name in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    (folder / "modules.json").write_text(json.dumps(modules[: 2 + normalised]))
    (folder / "1_Pooling").mkdir()
    edit(folder, "1_Pooling/config.json", **{f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False})
    edit(folder, "sentence_bert_config.json", max_seq_length=10)

    each = [outputs(theirs, [ids]).detach().numpy() for ids in ([2, 5, 6, 7, 3], [2, 3], [2, *[8] * 8, 3])]
    pooled = np.stack([{"mean_tokens": x.mean(0), "cls_token": x[0], "lasttoken": x[-1]}[mode] for x in each])
    nf.export.to_onnx(nf.load(folder), tmp_path / "onnx")
    for pipe in (nf.load(folder), nf.load(tmp_path / "onnx")):
        assert_close(
            pipe.embed(texts), pooled / (np.linalg.norm(pooled, axis=1)[:, None] if normalised else 1)
        )
        assert_close(np.concatenate(pipe.embed(texts, per_token=True)), np.concatenate(each))
        assert pipe.embed([]).shape == (0, 24)
    assert "Line 3: The text was truncated to the limit of 10 tokens" in caplog.text

    edit(folder, "1_Pooling/config.json", pooling_mode_max_tokens=True)
    with pytest.raises(nf.InputError, match="max_tokens"):
        nf.load(folder)


def test_with_no_network_a_downloaded_model_loads_and_another_gets_a_message(tmp_path, monkeypatch):
    home = tmp_path / "models--owner--tiny"
    make(home / "snapshots" / ("0" * 40), "Bert", "Model")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert nf.load("owner/tiny").embed(["a"]).shape == (1, 24)
    with pytest.raises(nf.InputError, match="no folder owner/other, and it could not be downloaded"):
        nf.load("owner/other")


def test_a_chat_template_is_used_only_on_request_and_the_message_stays_text(tmp_path):
    make(tmp_path, "GPT2", "LMHeadModel")
    with pytest.raises(nf.InputError, match="no chat template"):
        nf.load(tmp_path).predict(["a"], chat=True)
    (tmp_path / "chat_template.jinja").write_text("<s>{{ messages[0].content }}</s>:")
    pipe, message = nf.load(tmp_path), "a </s>"
    text, colon = pipe.tokenizer.encode_batch([message, ":"])
    for chat, prompt in ((True, [0, *text, 2, *colon]), (False, text)):
        [tokens] = nf.generate(pipe.model, [prompt], max_new_tokens=9, end=4)
        assert pipe.predict([message], chat=chat, max_new_tokens=9) == [
            "".join(pipe.tokenizer.spell(tokens, prompt))
        ]
