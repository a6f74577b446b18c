import csv
import inspect
import io
import json
import logging
import os
import re
import subprocess
import sys
import threading
from dataclasses import fields
from pathlib import Path

import pytest

import numbaformer as nf
from numbaformer.cli import main
from numbaformer.cli.train import train
from numbaformer.data import lines
from numbaformer.tasks.translate import Translate
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.training.settings import Settings, read_toml

PAIRS = sentence_pairs()[::29]
SMALL = "--width 16 --heads 2 --layers 1 --steps 40 --lr 0.01"


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    for name, side in zip(("t.en", "t.zh"), zip(*PAIRS, strict=True), strict=True):
        (folder / name).write_text("\n".join(side) + "\n", encoding="utf-8")
    (folder / "short.zh").write_text("你好\n", encoding="utf-8")
    nf.train("translate", PAIRS, out=folder / "model", width=16, heads=2, layers=1, steps=80, lr=0.01)
    return folder


@pytest.fixture
def run(workplace, capsys, monkeypatch):
    monkeypatch.chdir(workplace)

    def run(command, *more, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
        with pytest.raises(SystemExit) as stopped:
            main([*command.split(), *map(str, more)])
        return stopped.value.code, *capsys.readouterr()

    return run


def test_help_imports_no_numba():
    command = [sys.executable, "-X", "importtime", "-m", "numbaformer", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--preset" in done.stdout
    assert "typer" in imported
    assert not imported & {"numba", "onnxruntime", "tokenizers"}


def test_every_setting_is_an_option_and_is_documented():
    reference = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    for setting in fields(Settings):
        assert setting.name in inspect.signature(train).parameters
        assert f"`--{setting.name.rstrip('_').replace('_', '-')}" in reference


def test_train_takes_two_validation_files_and_reports_on_standard_error(run, tmp_path):
    out = tmp_path / "[bold]run"
    status, output, errors = run(f"train translate t.en t.zh --valid t.en t.zh {SMALL} --out", out)
    assert (status, output) == (0, "")
    assert "tokens/s" in errors
    assert str(out) in errors
    assert read_toml(out / "run.toml")["valid"] == ["t.en", "t.zh"]


def test_predict_writes_one_line_for_each_line_read(run):
    texts = ["I work.", "", "[/bold] \u2028 :smile:", "We sing."]
    status, output, _ = run("predict model --beams 2", stdin="\r\n".join(texts))
    assert (status, output.splitlines()) == (0, nf.load("model").predict(texts, beams=2))
    records = map(json.loads, run("predict model --json", stdin="\n".join(texts))[1].splitlines())
    assert [record["input"] for record in records] == texts


def test_a_newline_in_a_prediction_is_escaped_and_markup_is_not_read(run, monkeypatch):
    monkeypatch.setattr(Translate, "predict", lambda *_: [{"prediction": "[red]a\nb"}])
    assert run("predict model", stdin="x")[1] == "[red]a\\nb\n"


def test_a_line_is_answered_before_the_next_arrives(workplace):
    command = [sys.executable, "-m", "numbaformer", "predict", workplace / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        for text, _ in PAIRS[:2]:
            process.stdin.write(f"{text}\n".encode())
            process.stdin.flush()
            assert (
                process.stdout.readline().decode().strip() == nf.load(workplace / "model").predict([text])[0]
            )
        watchdog.cancel()


def test_a_long_file_is_read_in_blocks_with_the_same_samples_and_line_numbers(run, monkeypatch):
    text = "".join(f"{english}\n" for english, _ in PAIRS[:30])
    whole = run("predict model --temperature 2", stdin=text)[1]
    monkeypatch.setattr(lines, "BLOCK", 64)
    status, output, errors = run("predict model --temperature 2", stdin=text + "x " * 2000)
    assert (status, output) == (1, whole)
    assert "too long to translate: line 31" in errors


def test_an_int8_export_prints_what_it_costs(run, tmp_path):
    status, output, _ = run("export model --int8 --valid t.en t.zh --out", tmp_path / "out")
    assert status == 0
    assert re.search(r"bleu on t.en: [\d.]+ natively, [\d.]+ exported", output)


def test_output_is_utf8_whatever_the_locale(workplace):
    command = [sys.executable, "-m", "numbaformer", "predict", workplace / "model", "--json"]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        command, input="你好。\n".encode(), capture_output=True, env=environment, check=True
    )
    assert json.loads(done.stdout.decode())["input"] == "你好。"


def test_predict_writes_a_table_back_with_its_predictions(run, tmp_path):
    (tmp_path / "in.csv").write_text('id,text\n7,"I work, here."\n8,\n', encoding="utf-8")
    assert run("predict model", tmp_path / "in.csv", "--out", tmp_path / "out.csv")[0] == 0
    header, first, second = csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert header == ["id", "text", "prediction", "confidence"]
    assert first[:3] == ["7", "I work, here.", *nf.load("model").predict(["I work, here."])]
    assert 0 < float(first[3]) < 1
    assert second[:3] == ["8", "", ""]


def test_evaluate_prints_one_object_and_an_export_scores_the_same(run, tmp_path):
    assert run("export model --out", tmp_path / "onnx")[0] == 0
    for model in ("model", tmp_path / "onnx"):
        assert json.loads(run("evaluate --json", model, "t.en", "t.zh")[1]) == nf.load("model").evaluate(
            PAIRS
        )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train translate t.en [/missing] --out new", "there is no file"),
        ("train translate t.en short.zh --out new", "short.zh has 1"),
        ("train translate t.en t.zh --out model", "already holds a model"),
        ("train translate t.en t.zh --out t.en", "is a file"),
        ("train translate t.en t.zh --out new --width 30", "not divisible by 4 heads"),
        ("train translate t.en t.zh --out new --preset huge", "tiny, small, base"),
        ("train translate t.en t.zh --out new --precision int4", "int4"),
        ("train translate t.en t.zh --out new --tokenizer words", "bpe, characters or a file"),
        ("train translate t.en t.zh --out new --config t.en", "not valid TOML"),
        ("train translate --out new", "nothing to train on"),
        ("train poetry t.en --out new", "the tasks are: answer, chat, classify"),
        ("predict new", "there is no folder new"),
        ("predict model t.en --beams 0", "beams must be"),
        ("predict model t.en --threads 0", "threads must be"),
        ("predict model t.en --out t.zh", "exists already"),
        ("predict model t.en --out new.zh", ".csv"),
        ("evaluate model t.en", "one column"),
        ("export model --out model", "already"),
        ("demo --out .", "already holds model"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(run, workplace, command, cause):
    before = {path: path.stat().st_mtime_ns for path in workplace.rglob("*")}
    status, output, errors = run(command)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("Error: ")
    assert cause in errors
    assert before == {path: path.stat().st_mtime_ns for path in workplace.rglob("*")}


@pytest.mark.parametrize(("error", "status"), [(1e-7, 0), (0.5, 1)])
def test_check_prints_each_error_and_fails_if_a_kernel_does(run, monkeypatch, error, status):
    results = [("linear", 2e-7, 1e-5, True), ("attention", error, 1e-5, error < 1e-5)]
    monkeypatch.setattr("numbaformer.testing.check_kernels", lambda backend, examples: results)
    code, output, errors = run("check")
    assert code == status
    assert output.splitlines()[2].split()[:2] == ["attention", f"{error:.1e}"]
    assert ("attention" in errors) == bool(status)


def test_a_command_leaves_the_callers_logging_as_it_was(run, caplog):
    caplog.set_level(logging.ERROR, "numbaformer")
    run("predict model t.en")
    assert logging.getLogger("numbaformer").level == logging.ERROR
