"""LoRA, and its folders on their way to peft and back."""

import gc
import json
import shutil
import tomllib
import tracemalloc
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

import numbaformer as nf
from numbaformer import machine
from numbaformer.models import sizes as model_sizes
from numbaformer.pretrained.adapters import AdapterFile
from numbaformer.testing import check_export, check_gradients
from numbaformer.training import guards
from numbaformer.training.settings import Settings
from tests.pretrained.checkpoints import assert_close, edit, make
from tests.tasks.little_data import SMALL, assert_resumes_exactly, labelled

PAIRS, IDS = [(text, text[::-1]) for text, _ in labelled(24)], [5, 9, 33, 7, 8]
JOBS = [
    ("chat", "Llama", "ForCausalLM", "ForCausalLM"),
    ("chat", "Qwen3", "ForCausalLM", "ForCausalLM"),
    ("chat", "GPT2", "LMHeadModel", "LMHeadModel"),
    ("translate", "T5", *["ForConditionalGeneration"] * 2),
    ("translate", "Bart", *["ForConditionalGeneration"] * 2),
    ("classify", "Bert", "Model", "ForSequenceClassification"),
    ("classify", "ModernBert", "ForMaskedLM", "ForSequenceClassification"),
    ("embed", "MPNet", "Model", "Model"),
]


def their_outputs(model, translates=False):
    ids = torch.tensor([IDS])
    out = model.eval()(input_ids=ids, **{"decoder_input_ids": ids} if translates else {})[0]
    return out.reshape(-1, out.shape[-1])


def our_outputs(pipe):
    run = nf.Run()
    return pipe.model(*[run.tokens([IDS])] * (1 + (pipe.task.name == "translate"))).numpy()


@pytest.mark.parametrize(("task", "family", "head", "tuned"), JOBS)
def test_peft_loads_what_we_train_and_export_merges_it(task, family, head, tuned, tmp_path):
    make(base := tmp_path / "in", family, head)
    rows, run = labelled(24) if task == "classify" else PAIRS, tmp_path / "run"
    pipe = nf.train(task, rows, out=run, from_=base, lora=2, steps=6, lr=0.02, progress=False)
    kind, labels = getattr(transformers, family + tuned), {"num_labels": 3} if task == "classify" else {}
    before = their_outputs(kind.from_pretrained(base, **labels), task == "translate")
    theirs = peft.PeftModel.from_pretrained(kind.from_pretrained(base, **labels), run)
    expected = their_outputs(theirs, task == "translate")
    assert (expected - before).abs().max() > 0.05
    nf.load(run).to_transformers(tmp_path / "out")
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    pipe.save(tmp_path / "saved")
    for ours in (pipe, nf.load(run), nf.load(tmp_path / "saved")):
        assert_close(our_outputs(ours), expected)
    assert_close(
        their_outputs(kind.from_pretrained(tmp_path / "out"), task == "translate").detach(), expected
    )
    assert not (run / "model.safetensors").exists()
    assert not [
        name for name in load_file(run / "checkpoint.safetensors") if ".base." in name or "embedding" in name
    ]


@pytest.mark.parametrize(
    ("job", "rank", "epochs", "lr", "rows"),
    [
        (0, 8, 1, 3e-3, 4),
        (0, 32, 1, 1.5e-3, 4),
        (0, 8, None, 1e-3, 8),
        (3, 8, 2, 1.5e-3, 8),
        (5, 8, 1, 1e-3, 8),
    ],
)
def test_a_short_run_that_learns_answers_has_a_higher_rate(job, rank, epochs, lr, rows, tmp_path):
    task, family, head, _ = JOBS[job]
    make(base := tmp_path / "in", family, head)
    data = [(text, label if task == "classify" else text[::-1]) for text, label in labelled(200)]
    nf.train(task, data, out=tmp_path / "run", from_=base, lora=rank, epochs=epochs, progress=False)
    used = tomllib.loads((tmp_path / "run/run.toml").read_text())
    assert (used["lr"], used["batch_size"] * used["accumulate"]) == (lr, rows)


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Llama", "ForCausalLM", {"task_type": "CAUSAL_LM"}),  # peft's default is the queries and the values
        ("Qwen2", "ForCausalLM", {"target_modules": ["k_proj", "up_proj", "down_proj"], "use_rslora": True}),
        ("T5", "ForConditionalGeneration", {"task_type": "SEQ_2_SEQ_LM"}),
        ("Bert", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
    ],
)
def test_we_load_what_peft_writes(family, head, options, tmp_path):
    make(tmp_path / "in", family, "Model" if family == "Bert" else head)
    base = getattr(transformers, family + head).from_pretrained(tmp_path / "in")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options))
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(our_outputs(nf.load(tmp_path / "adapter")), their_outputs(theirs, family == "T5"))
    edit(tmp_path / "adapter", "adapter_config.json", use_dora=True)
    with pytest.raises(nf.InputError, match="use_dora"):
        nf.load(tmp_path / "adapter")


def test_the_wrapper_has_right_gradients_and_none_for_its_base():
    random = np.random.default_rng(0)
    layer = nf.nn.LoRA(nf.nn.Linear(6, 9, random), 2, random, [5, 2, 2])
    layer.base.weight.trainable = layer.base.bias.trainable = False
    for up in layer.up:
        up.assign(random.normal(size=up.shape))
    check_gradients(layer, [random.normal(size=(4, 6))])
    check_export(layer, input_width=6)
    assert layer.base.weight.grad is None


@pytest.mark.parametrize(("task", "family", "head"), [job[:3] for job in JOBS])
def test_a_bfloat16_base_stays_that_size_and_trains_the_same_adapter(
    task, family, head, tmp_path, monkeypatch
):
    make(tmp_path / "narrow", family, head)
    shutil.copytree(tmp_path / "narrow", tmp_path / "wide")
    tensors, held, restore = load_file(tmp_path / "narrow/model.safetensors"), [], AdapterFile.restore

    def count_and_restore(self):
        frozen = [each for each in self._model.parameters().values() if each.is_matrix and not each.trainable]
        assert all(each.data is None for each in frozen)
        held.append(sum(form.panels.nbytes for each in frozen for _, form in each.packed.values()))
        restore(self)

    monkeypatch.setattr(AdapterFile, "restore", count_and_restore)
    rows, found = labelled(24) if task == "classify" else PAIRS, []
    for name, kind in (("narrow", bfloat16), ("wide", np.float32)):
        rounded = {key: values.astype(bfloat16).astype(kind) for key, values in tensors.items()}
        save_file(rounded, tmp_path / name / "model.safetensors")
        pipe = nf.train(task, rows, out=tmp_path / f"{name} run", from_=tmp_path / name, lora=2, steps=4)
        found.append((pipe.model.weights(), our_outputs(pipe), our_outputs(nf.load(tmp_path / name))))
    np.testing.assert_equal(*found)
    assert 2 * held[0] == held[1] > 0


def test_an_adapter_lies_on_any_model_and_notices_another(tmp_path):
    nf.train("classify", labelled(30), out=tmp_path / "base", steps=1, **SMALL)
    for name, base in (("one", "base"), ("two", "one")):
        pipe = nf.train("classify", labelled(60), out=tmp_path / name, from_=tmp_path / base, lora=2, steps=9)
    assert_close(our_outputs(nf.load(tmp_path / "two")), our_outputs(pipe), 1e-6)
    assert_close(our_outputs(nf.quantize(tmp_path / "two", tmp_path / "small")), our_outputs(pipe), 0.05)
    assert json.loads((tmp_path / "one/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "base"
    )
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(nf.InputError, match=r"base model .* is gone"):
        nf.load(tmp_path / "one")
    nf.train("classify", labelled(30), out=tmp_path / "base", steps=2, **SMALL)
    with pytest.raises(nf.InputError, match="have changed"):
        nf.load(tmp_path / "one")


def test_it_resumes_exactly(tmp_path, monkeypatch):
    make(tmp_path / "in", "Llama", "ForCausalLM")
    assert_resumes_exactly("chat", PAIRS, tmp_path, monkeypatch, from_=tmp_path / "in", lora=2, steps=10)


def test_in_int8_a_model_or_its_adapter_needs_room_only_for_int8(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 12}
    make(base := tmp_path / "in", "Llama", "ForCausalLM", **sizes)
    exact = nf.train("chat", PAIRS, out=tmp_path / "run", from_=base, lora=2, steps=2).model.weights()
    whole = sum(values.nbytes for values in exact.values())
    for module in (machine, model_sizes):
        monkeypatch.setattr(module, "memory_size", lambda: whole * 3 // 4)
    for folder in (base, tmp_path / "run"):
        with pytest.raises(nf.InputError, match="or to predict, --precision int8"):
            nf.load(folder)
        nf.quantize(folder, tmp_path / f"small {folder.name}").predict(["hi"], max_new_tokens=2)
        tracemalloc.start()
        pipe = nf.load(folder, precision="int8")
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < whole / 2
    np.testing.assert_equal(pipe.model.weights(), exact)


def test_a_narrow_base_leaves_room_for_the_batch_but_must_fit_once_merged(monkeypatch):
    config = nf.Config(vocab_size=50_000, width=512, heads=8, ffn_width=2048, encoder_layers=0)
    weights = model_sizes.weight_bytes(config, config.decoder_layers)
    tokens = weights // 4 // model_sizes.token_bytes(config)
    run = config, Settings(lora=8, batch_tokens=tokens), SimpleNamespace(tokens=np.full(tokens, 9), shared=0)
    for memory, is_narrow, fits in ((1.1, True, True), (1.1, False, False), (0.9, True, False)):
        for module in (machine, guards):
            monkeypatch.setattr(module, "memory_size", partial(int, memory * weights))
        with nullcontext() if fits else pytest.raises(nf.InputError, match="needs at least"):
            guards.check_memory(*run, is_narrow)
