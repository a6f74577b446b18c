"""What cannot fit in memory is refused at once, with its size."""

import json
from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf
from bench.workloads import Workload
from numbaformer import machine
from numbaformer.kernels.cpu.runtime import memory
from numbaformer.kernels.pool import Pool
from numbaformer.models.sizes import tape_bytes, weight_bytes
from tests.training.test_fit import train

CONFIG = nf.Config(vocab_size=50, width=32, heads=2, ffn_width=64, encoder_layers=2, decoder_layers=2)
NEEDS = r"needs at least [\d.,]+ [MG]B, but the machine has 70 MB"


@pytest.fixture(autouse=True)
def _container(tmp_path, monkeypatch):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("70000000\n")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"width": 2**16}, "--width"), ({"batch_size": 90, "ffn_width": 20_000}, "--accumulate")],
)
def test_a_run_is_refused_before_anything_is_written(options, advice, tmp_path):
    with pytest.raises(nf.InputError, match=rf"B for the model and .*B for a batch, {NEEDS}.*{advice}"):
        train(tmp_path / "large", steps=1, **options)
    assert not (tmp_path / "large" / "run.toml").exists()


@pytest.mark.parametrize("change", [{"ffn_width": 1_000_000}, {"max_length": 1_000_000, "width": 64}])
def test_a_model_is_refused_before_it_is_loaded(change, tmp_path):
    train(tmp_path / "run", steps=1)
    description = json.loads((path := tmp_path / "run" / "config.json").read_bytes())
    description["config"] |= change
    path.write_text(json.dumps(description))
    with pytest.raises(nf.InputError, match=rf"config.json: .*{NEEDS}"):
        nf.load(tmp_path / "run")


def test_a_hugging_face_model_is_refused_before_its_weights_are_sought(tmp_path):
    shape = {"n_embd": 1600, "n_head": 25, "n_layer": 48, "n_positions": 1024, "vocab_size": 50257}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **shape}))
    with pytest.raises(nf.InputError, match=r"48 layers .* needs at least 6\.2 GB"):
        nf.load(tmp_path)


def test_a_model_whose_moments_cannot_fit_is_refused_by_the_trainer():
    model = nf.LanguageModel(nf.Config(vocab_size=10_000, decoder_layers=0))
    with pytest.raises(nf.InputError, match="two moments each, needs at least 82 MB"):
        nf.Trainer(model, nf.AdamW())


def test_a_batch_is_refused_and_the_trainer_goes_on():
    trainer, rows = nf.Trainer(nf.Seq2Seq(CONFIG), nf.AdamW()), np.ones((300, 100), int)
    with pytest.raises(nf.InputError, match=f"a batch of 30,000 tokens {NEEDS}"):
        trainer.step(rows, rows)
    assert np.isfinite(float(trainer.step(rows[:2], rows[:2])))


@pytest.mark.parametrize("kind", [nf.Seq2Seq, nf.LanguageModel, nf.Encoder])
def test_a_model_is_refused_before_it_is_built(kind):
    with pytest.raises(nf.InputError, match=NEEDS):
        kind(nf.Config(vocab_size=50))


def test_a_search_is_refused_before_it_starts():
    with pytest.raises(nf.InputError, match=f"searching 2,000 sequences at once {NEEDS}"):
        nf.generate(nf.LanguageModel(CONFIG), [[1], [2]], max_new_tokens=100, beams=1000)


def test_beams_past_the_stated_limit_are_refused():
    model = nf.LanguageModel(CONFIG)
    assert len(nf.generate(model, [[1]], max_new_tokens=2, beams=1000)) == 1
    with pytest.raises(nf.InputError, match="from 1 to 1,000"):
        nf.generate(model, [[1]], max_new_tokens=2, beams=1001)


@pytest.mark.parametrize("kind", ["Seq2Seq", "LanguageModel", "Classifier"])
@pytest.mark.parametrize("cell", [None, "lstm", "rnn"])
def test_the_estimates_are_low_but_not_by_much(kind, cell, monkeypatch):
    config = replace(CONFIG, recurrence=cell, positions="")
    workload = Workload(kind, config, 100, 16)
    model, (inputs, targets) = workload.model(), workload.batch(np.random.default_rng(0))
    weights = sum(4 * parameter.size for parameter in model.parameters().values())
    assert 0.6 * weights < weight_bytes(config, 4 if kind == "Seq2Seq" else 2) <= weights
    monkeypatch.setattr(memory._borrower, "pool", pool := Pool(memory._aligned_bytes))
    nf.Trainer(model, nf.AdamW()).step(inputs, targets)
    taken = pool.reserved
    assert 0.3 * taken < tape_bytes(model) * sum(map(len, inputs)) <= taken
