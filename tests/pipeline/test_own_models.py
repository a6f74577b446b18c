"""`model=build`, and a task that we do not ship."""

import json
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.data import cache
from numbaformer.pretrained.family import Head, HubHead
from numbaformer.server.service import Service
from numbaformer.tasks.base import TASKS, Corpus, Dataset, Task
from numbaformer.tasks.schemas.plain import stream_plain
from numbaformer.training.examples import Examples
from tests.pretrained.checkpoints import assert_close, make
from tests.server.clients import post

ROWS = [(f"it was {word} number {i}", word) for i in range(30) for word in ("good", "bad")]
TINY = {"width": 16, "heads": 2, "ffn_width": 16, "layers": 1, "progress": False}


class Gate(nf.Module):
    def __init__(self, width):
        self.gate = nn.Linear(width, width, np.random.default_rng(0))

    def __call__(self, x):
        return x * ops.activate(self.gate(x), "sigmoid")


def build(config, labels):
    model = nf.Classifier(replace(config, encoder_layers=config.encoder_layers + 1), labels)
    model.encoder.blocks[1] = Gate(config.width)
    return model


def train(out, **options):
    return nf.train("classify", ROWS, out=out, **{**TINY, "steps": 6, "model": build, **options})


def test_it_is_loaded_saved_and_exported_by_its_function(tmp_path):
    trained = train(tmp_path / "run")
    expected = trained.predict_details(["it was good"])
    trained.save(tmp_path / "copy")
    nf.export.to_onnx(trained, tmp_path / "onnx")
    for name in ("run", "copy"):
        assert nf.load(tmp_path / name, model=build).predict_details(["it was good"]) == expected
    [exported] = nf.load(tmp_path / "onnx").predict_details(["it was good"])
    assert exported["probabilities"] == pytest.approx(expected[0]["probabilities"], abs=1e-5)


def test_it_resumes_only_with_its_function(tmp_path):
    train(tmp_path / "run")
    before = (tmp_path / "run" / "checkpoint.safetensors").read_bytes()
    for call in (lambda: nf.load(tmp_path / "run"), lambda: train(tmp_path / "run", model=None, resume=True)):
        with pytest.raises(nf.InputError, match=r"built by your own code.*model=build"):
            call()
    assert (tmp_path / "run" / "checkpoint.safetensors").read_bytes() == before
    train(tmp_path / "run", steps=9, resume=True)
    steps = [
        json.loads(line)["step"] for line in (tmp_path / "run" / "history.jsonl").read_text().splitlines()
    ]
    assert steps == list(range(1, 10))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nf.LanguageModel, "gave a LanguageModel, but classify needs the methods of a Classifier"),
        (lambda config: None, "must give an nf.Model with a config"),
        (lambda config: nf.Classifier(config, ["a", "b", "c"]), "a model of 3 labels"),
        (lambda config, labels: nf.Classifier(replace(config, vocab_size=9), labels), "keep the vocab_size"),
        ("bert", "must be a function from a Config to a model"),
    ],
)
def test_a_function_that_does_not_suit_the_task_is_refused_before_anything_is_written(
    model, message, tmp_path
):
    with pytest.raises(nf.InputError, match=message):
        train(tmp_path / "run", model=model)
    assert not (tmp_path / "run").exists()


def test_another_function_than_the_one_that_trained_it_is_refused(tmp_path):
    train(tmp_path / "own")
    with pytest.raises(nf.InputError, match=r"weight encoder\.blocks\.1\.gate\.bias is not in the model"):
        nf.load(tmp_path / "own", model=nf.Classifier)
    train(tmp_path / "usual", model=None)
    with pytest.raises(nf.InputError, match="takes no model="):
        nf.load(tmp_path / "usual", model=build)


@pytest.fixture
def own_task():
    @dataclass(frozen=True)
    class IsQuestion(Task):
        """Learns from plain lines whether a text lost a question mark."""

        name, model_class = "is-question", nf.Classifier
        labels: list[str]

        @classmethod
        def read(cls, job):
            parts = job.loader.split(
                lambda data, report: stream_plain(data, job.loader.reading, report), "lines"
            )
            return Corpus(parts, lambda: parts["training"], {"labels": ["no", "yes"]}, "lines")

        @classmethod
        def tokenise(cls, job, corpus, tokenizer, writer):
            for role, lines in corpus.parts.items():
                for line in lines:
                    ids = np.array(tokenizer.encode(line.rstrip("?")))
                    writer.append_sequences(role, ids, np.array([len(ids)]), tokenizer.vocab_size)
                    writer.append(f"{role} labels", np.array([line.endswith("?")], int))
            return cls(tokenizer, job.max_length, **corpus.fields)

        def dataset(self, job, arrays):
            def examples(role):
                ids, labels = cache.sequences(arrays, role), arrays[f"{role} labels"].tolist()
                return Examples(ids, labels, np.ones(len(labels), int), ids.lengths())

            return Dataset(examples("training"), examples("validation"), "some lines", "")

        def predict(self, engine, texts, lines, /):
            best = engine.logits(self.tokenizer.encode_batch(texts)).argmax(1)
            return [{"prediction": self.labels[i], "confidence": 1.0} for i in best]

        def evaluate(self, engine, data, reading):
            return {}

    yield IsQuestion.name
    del TASKS[IsQuestion.name]


def test_a_task_is_one_class_that_nothing_else_names(own_task, tmp_path):
    (tmp_path / "lines.txt").write_text("why is it so?\nit is so\n" * 40)
    nf.train(own_task, tmp_path / "lines.txt", out=tmp_path / "run", steps=60, **TINY)
    assert nf.load(tmp_path / "run").predict(["why is it so", "it is so"]) == ["yes", "no"]


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_a_task_that_declares_nothing_else_is_adapted_exported_and_served(own_task, family, tmp_path):
    make(tmp_path / "base", family, "Model")
    (tmp_path / "lines.txt").write_text("why is it so?\nit is so\n" * 10)
    options = {"from_": tmp_path / "base", "lora": 2, "steps": 3, "progress": False}
    tuned = nf.train(own_task, tmp_path / "lines.txt", out=tmp_path / "run", **options)
    loaded, ids = nf.load(tmp_path / "run"), [tuned.tokenizer.encode("it is so")]
    np.testing.assert_allclose(loaded.engine.logits(ids), tuned.engine.logits(ids), atol=1e-6)
    nf.export.to_onnx(loaded, tmp_path / "onnx")
    expected = tuned.predict_details(["it is so"])
    with closing(Service(nf.load(tmp_path / "onnx"), "own")) as service:
        assert post(service, "/predict", {"texts": ["it is so"]}) == (200, {"results": expected})
    with pytest.raises(nf.InputError, match="names no head that transformers knows"):
        loaded.to_transformers(tmp_path / "back")


def test_a_task_that_declares_a_head_loads_its_checkpoints_and_writes_them_back(tmp_path):
    @dataclass(frozen=True)
    class Choose(Task):
        name, model_class = "choose", nf.Scorer
        hub_head = HubHead("choose", usual=Head("ForMultipleChoice", {"head": "classifier"}))
        read = tokenise = dataset = predict = evaluate = None

    try:
        theirs = make(tmp_path / "base", "Bert", "ForMultipleChoice")
        pipe = nf.load(tmp_path / "base")
        pipe.to_transformers(tmp_path / "back")
        back = nf.load(tmp_path / "back")
    finally:
        del TASKS[Choose.name]
    expected = theirs(torch.tensor([[[2, 9, 40, 3]]])).logits
    for each in (pipe, back):
        assert each.task.name == "choose"
        assert_close(each.engine.logits([[2, 9, 40, 3]]), expected)
