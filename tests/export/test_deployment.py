"""Whole exports: the graph that searches, int8, and the files for other clients."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import numbaformer as nf
from numbaformer.export import ExportError, generation, to_onnx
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
    assert list(graph.inputs) == ["input_ids", "attention_mask"]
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


def test_a_search_graph_that_picks_wrongly_leaves_no_folder(pipes, tmp_path, monkeypatch):
    pool = generation.pool
    monkeypatch.setattr(generation, "pool", lambda graph, x, kind: pool(graph, x, "first"))
    with pytest.raises(ExportError, match="differs from the model"):
        to_onnx(pipes["lm"], tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", ["translate", "lm", "classify", "tag", "mlm"])
def test_int8_graphs_hold_integer_products_and_mostly_agree(pipes, task, tmp_path):
    export = to_onnx(pipes[task], tmp_path, int8=True)
    assert 1e-4 < export.error < 0.2
    assert all(b"MatMulInteger" in path.read_bytes() for path in tmp_path.glob("*.onnx"))
    texts = [text.replace(" ", " [MASK] ", 1) if task == "mlm" else text for text in TEXTS[:-1]]
    options = {"max_new_tokens": 1} if task == "lm" else {}
    found, expected = (
        [each["confidence"] for each in pipe.predict_details(texts, **options)]
        for pipe in (nf.load(tmp_path), pipes[task])
    )
    assert found == pytest.approx(expected, abs=0.1)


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


def test_int8_needs_no_session_option_and_has_a_scale_for_each_token(tmp_path):
    """Equal weights and equal activations make the largest sums, which overflow 16 bits on AVX2."""
    layer = nf.nn.Linear(64, 8, np.random.default_rng(0))
    layer.weight.assign(np.ones((8, 64)))
    to_onnx(layer, tmp_path, int8=True, input_width=64)
    rows = np.float32([0.01, 100])[:, None, None] * np.ones((2, 3, 64), np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [found] = session.run(None, {"inputs_embeds": rows, "attention_mask": np.ones((2, 3), np.int64)})
    assert found[:, 0, 0] == pytest.approx([0.64, 6400], rel=1e-4)


@pytest.mark.parametrize("opset", [18, 23])
def test_an_int8_encoders_result_is_the_same_alone_and_in_a_padded_batch(opset, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    to_onnx(nf.load(tmp_path / "in"), tmp_path / "out", opset, int8=True)
    pipe, texts = nf.load(tmp_path / "out"), [text for text, _ in PAIRS[:100]]
    np.testing.assert_allclose(pipe.embed(texts), [pipe.embed([text])[0] for text in texts], atol=1e-5)
    assert onnx.load(tmp_path / "out/model.onnx").opset_import[0].version == opset


def test_a_tokenizer_file_that_gives_other_ids_leaves_no_folder(pipes, tmp_path, monkeypatch):
    bare = without_word_cuts(pipes["tag"].tokenizer).to_json()
    monkeypatch.setattr(type(pipes["tag"].tokenizer), "to_json", lambda _: bare)
    with pytest.raises(ExportError, match=r"tokenizer\.json gives"):
        to_onnx(pipes["tag"], tmp_path / "out")
    assert not list(tmp_path.iterdir())
