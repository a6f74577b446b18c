"""Whole exports: the graph that searches, and the files for other clients."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import numbaformer as nf
from numbaformer.export import ExportError, beam_search, greedy_search, to_onnx
from numbaformer.text.words import without_word_cuts
from tests.export.conftest import PAIRS
from tests.export.models import Graph
from tests.pretrained.checkpoints import make

TEXTS = [text for text, _ in PAIRS[::40]] + ["we " * 9 + "we"]


def padded(rows):
    """Padding on the left, on the right and in between, by turns."""
    random, width = np.random.default_rng(0), max(map(len, rows)) + 2
    mask = np.array([random.permutation(np.arange(width) < len(row)) for row in rows]).astype(np.int64)
    ids = np.zeros_like(mask)
    ids[mask == 1] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("task", ["translate", "lm"])
def test_the_search_graph_writes_what_predict_does(pipes, task, opset, tmp_path):
    """The language model's 100 tokens outgrow its context several times, each row at its own step."""
    pipe, tokenizer = pipes[task], pipes[task].tokenizer
    to_onnx(pipe, tmp_path, opset)
    graph, feeds = Graph(tmp_path / "generate.onnx"), padded(tokenizer.encode_batch(TEXTS))
    assert list(graph.inputs) == ["input_ids", "attention_mask", "max_new_tokens"]
    start = feeds["input_ids"].shape[1] if task == "lm" else 0
    for options in ({}, {"max_new_tokens": 3}):
        sequences = graph(**feeds, **options)["sequences"]
        assert [tokenizer.decode(row[start:]) for row in sequences] == pipe.predict(TEXTS, **options)
    assert {node.domain for node in onnx.load(tmp_path / "generate.onnx").graph.node} == {""}


def test_a_finished_row_is_filled_with_its_end_token(tmp_path):
    make(tmp_path / "in", "Llama", "ForCausalLM")
    pipe, prompts = nf.load(tmp_path / "in"), [[7, 8, 9], [20, 21, 22]]
    free = nf.generate(pipe.model, prompts, max_new_tokens=8)
    end = next(token for token in free[0][1:] if token not in free[1])
    object.__setattr__(pipe.task, "end_id", end)
    to_onnx(pipe, tmp_path / "out", 23)
    found = Graph(tmp_path / "out/generate.onnx")(
        input_ids=prompts, attention_mask=np.ones((2, 3), int), max_new_tokens=8
    )
    kept = free[0].index(end)
    assert found["sequences"].tolist() == [
        prompts[0] + free[0][:kept] + [end] * (8 - kept),
        prompts[1] + free[1],
    ]
    kinds = {node.op_type for node in onnx.load(tmp_path / "out/model.onnx").graph.node}
    assert {"Attention", "RotaryEmbedding", "RMSNormalization"} <= kinds


@pytest.mark.parametrize("beams", [1, 3])
def test_a_search_graph_that_picks_wrongly_leaves_no_folder(beams, pipes, tmp_path, monkeypatch):
    search = greedy_search if beams == 1 else beam_search
    monkeypatch.setattr(
        search, "processed", lambda graph, scores, *_: graph.node("Neg", graph.node("Exp", scores))
    )
    with pytest.raises(ExportError, match="differs from the model"):
        to_onnx(pipes["lm"], tmp_path / "out", beams=beams)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", ["translate", "lm", "classify", "tag", "mlm"])
def test_an_exports_readme_runs_and_its_samples_are_the_native_results(
    pipes, task, tmp_path, monkeypatch, capsys
):
    pipe = pipes[task]
    to_onnx(pipe, tmp_path)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], {})
    printed, sample = capsys.readouterr().out, json.loads(Path("samples.json").read_bytes())[1]
    assert sample["input_ids"] == pipe.tokenizer.encode(sample["text"])
    if task in ("translate", "lm", "classify"):
        assert printed.endswith(pipe.predict([sample["text"]])[0] + "\n")
    else:
        assert sample["argmax"] == pipe.engine.logits([sample["input_ids"]]).argmax(1).tolist()
    assert json.loads(Path("tokenizer_config.json").read_bytes())["model_max_length"] == 24


def test_an_export_predicts_without_numba_and_the_example_without_numbaformer(pipes, tmp_path):
    to_onnx(pipes["translate"], tmp_path)
    example = Path(__file__).parents[2] / "examples/onnx_only.py"
    for words, absent in ((["-m", "numbaformer", "predict"], "numba"), ([example], "numbaformer")):
        command = [sys.executable, "-X", "utf8", "-X", "importtime", *words, tmp_path]
        done = subprocess.run(
            command, input="\n".join(TEXTS), capture_output=True, encoding="utf-8", check=True
        )
        assert done.stdout.splitlines() == pipes["translate"].predict(TEXTS)
        assert absent not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_translators_program_keeps_every_sentence_of_a_paragraph(pipes, tmp_path, monkeypatch):
    to_onnx(pipes["translate"], tmp_path)
    monkeypatch.chdir(tmp_path)
    program, paragraph = {}, " ".join(TEXTS[:4])
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], program)
    assert program["predict"](paragraph) == pipes["translate"].predict([paragraph])[0]
    assert len(program["predict"](paragraph)) > 2 * len(program["predict"](TEXTS[0]))


@pytest.mark.parametrize("task", ["translate", "lm"])
def test_the_graphs_share_one_copy_of_the_weights(pipes, task, tmp_path):
    to_onnx(pipes[task], tmp_path)
    size = 4 * sum(each.size for each in pipes[task].model.parameters().values())
    assert size < (tmp_path / "model.onnx_data").stat().st_size < 1.05 * size
    for path in tmp_path.glob("*.onnx"):
        assert all(
            len(each.raw_data) < 1000 for each in onnx.load(path, load_external_data=False).graph.initializer
        )


def test_a_tokenizer_file_that_gives_other_ids_leaves_no_folder(pipes, tmp_path, monkeypatch):
    bare = without_word_cuts(pipes["tag"].tokenizer).to_json()
    monkeypatch.setattr(type(pipes["tag"].tokenizer), "to_json", lambda _: bare)
    with pytest.raises(ExportError, match=r"tokenizer\.json gives"):
        to_onnx(pipes["tag"], tmp_path / "out")
    assert not list(tmp_path.iterdir())
