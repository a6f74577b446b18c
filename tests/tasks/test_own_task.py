"""examples/sequences.py: a task from outside the package, with rows of floats and a loss of its own."""

import asyncio
import copy
import csv
import json
import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.cli import main
from numbaformer.server.app import warm_up
from numbaformer.server.service import Service
from numbaformer.tasks.base import TASKS
from tests.server.clients import post

SMALL = {"width": 32, "layers": 1, "progress": False}
AGAINST, TOGETHER = [[1, -1], [0, 0], [-1, 1]] * 3, [[1, 1], [0, 0], [-1, -1]] * 3


@pytest.fixture(scope="module")
def signals():
    yield runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sequences.py"))["signals"]
    del TASKS["sequences"]


@pytest.fixture(scope="module")
def data(signals, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "signals.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in signals(600)))
    return path


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("sequences") / "model"
    nf.train("sequences", data, out=out, steps=200, **SMALL)
    return out


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def command(*words):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, words)))
    return stopped.value.code


def test_it_learns_by_its_own_loss_and_needs_no_tokenizer(folder, signals, tmp_path):
    pipe = nf.load(folder)
    assert pipe.evaluate(signals(90, seed=1))["accuracy"] > 95
    assert history(folder)[0]["loss"] < 1  # cross-entropy would start near log 3
    assert not list(folder.glob("token*"))
    pipe.save(tmp_path / "copy")
    for each in (pipe, nf.load(tmp_path / "copy"), copy.deepcopy(pipe)):
        assert each.predict([AGAINST, np.array(TOGETHER), json.dumps(AGAINST)]) == [
            "against",
            "together",
            "against",
        ]
    assert pipe.inspect(AGAINST).encoder[0].weights.shape[1:] == (9, 9)


@pytest.mark.parametrize(
    ("sequence", "cause"),
    [("a cat", "not rows of numbers"), ([[1, np.nan]], "finite"), ([1, 2], "2 steps of 1 channels")],
)
def test_it_checks_its_own_inputs(folder, sequence, cause):
    with pytest.raises(nf.InputError, match=cause):
        nf.load(folder).predict([sequence])


def test_what_needs_text_is_refused(folder, signals, tmp_path):
    with pytest.raises(nf.InputError, match="reads no text"):
        nf.load(folder).embed(["a cat"])
    with pytest.raises(nf.InputError):
        nf.train("classify", [("a", "x"), ("b", "y")] * 9, out=tmp_path / "text", from_=folder)
    narrow = [{**each, "sequence": [row[:1] for row in each["sequence"]]} for each in signals(30)]
    with pytest.raises(nf.InputError, match="input_width"):
        nf.train("sequences", narrow, out=tmp_path / "narrow", from_=folder)


@pytest.mark.parametrize("options", [{}, {"lora": 4}])
def test_it_is_tuned_on_other_labels(folder, signals, options, tmp_path):
    def relabelled(count, seed):
        return [{**each, "label": str(each["label"] == "still")} for each in signals(count, seed)]

    out = tmp_path / "tuned"
    tuned = nf.train(
        "sequences", relabelled(300, 2), out=out, from_=folder, steps=60, lr=1e-2, progress=False, **options
    )
    assert (out / "adapter_model.safetensors").exists() == bool(options)
    assert nf.load(out).predict_details([AGAINST]) == tuned.predict_details([AGAINST])
    assert nf.load(out).evaluate(relabelled(90, 3))["accuracy"] > 95


def test_it_resumes_bit_for_bit_and_only_on_the_same_numbers(data, signals, tmp_path):
    options = {**SMALL, "lr": 1e-3, "warmup": 100}
    nf.train("sequences", data, out=tmp_path / "whole", steps=12, **options)
    nf.train("sequences", data, out=tmp_path / "parts", steps=6, **options)
    with pytest.raises(nf.InputError, match="data"):
        nf.train("sequences", signals(600, 5), out=tmp_path / "parts", steps=12, resume=True, progress=False)
    nf.train("sequences", data, out=tmp_path / "parts", steps=12, resume=True, progress=False)
    whole, parts = ([each["loss"] for each in history(tmp_path / name)] for name in ("whole", "parts"))
    assert parts == whole


def test_its_export_agrees_and_has_a_program_that_runs(folder, tmp_path, monkeypatch, capsys):
    pipe = nf.load(folder)
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    [native], [exported] = (each.predict_details([AGAINST]) for each in (pipe, nf.load(tmp_path / "onnx")))
    assert exported["probabilities"] == pytest.approx(native["probabilities"], abs=1e-5)
    monkeypatch.chdir(tmp_path / "onnx")
    names = {}
    exec(Path("README.md").read_text("utf-8").split("```python\n")[1].split("```")[0], names)
    assert names["predict"](AGAINST) == "against"


def test_the_command_line_reads_its_lines_and_its_tables(folder, data, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text(f"{AGAINST}\n{TOGETHER}\n")
    assert command("predict", folder, tmp_path / "lines.txt") == 0
    assert capsys.readouterr().out.split() == ["against", "together"]
    assert command("predict", folder, data, "--out", tmp_path / "found.csv") == 0
    with (tmp_path / "found.csv").open(encoding="utf-8-sig", newline="") as file:
        assert np.mean([row["prediction"] == row["label"] for row in csv.DictReader(file)]) > 0.95
    assert command("train", "--help") == 0
    assert "sequences" in capsys.readouterr().out


def test_it_is_served(folder):
    with closing(Service(nf.load(folder), "signals")) as service:
        asyncio.run(warm_up(service))
        status, found = post(service, "/predict", {"texts": [AGAINST, json.dumps(TOGETHER)]})
        assert (status, [each["prediction"] for each in found["results"]]) == (200, ["against", "together"])
        assert post(service, "/predict", {"texts": ["a cat"]})[0] == 400
        assert post(service, "/v1/embeddings", {"input": "a cat"})[0] == 400
