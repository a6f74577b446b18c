"""Runs with default settings that are stopped, resumed, repeated, overwritten or started twice."""

import json
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numbaformer as nf
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import labelled, rated, topical

BASES = {
    "bert": ("Bert", "ForMaskedLM"),
    "qwen2": ("Qwen2", "ForCausalLM"),
    "t5": ("T5", "ForConditionalGeneration"),
}
TEXTS = [
    f"{text} {letter}" for (text, _), letter in zip(labelled(24), "abcdefghijklmnopqrstuvwx", strict=True)
]
TABLES = {
    "labels": [{"text": text, "label": label} for text, (_, label) in zip(TEXTS, labelled(24), strict=True)],
    "topics": [{"text": text, "labels": labels} for text, labels in topical(24)],
    "scores": [{"text": text, "score": score} for text, score in rated(24)],
    "pairs": [{"source": text, "target": text[::-1]} for text in TEXTS],
    "matches": [{"query": text, "positive": text[::-1]} for text in TEXTS * 2],
    "tags": [{"tokens": text.split(), "tags": ["O", "B-x", "I-x", "O"]} for text in TEXTS],
    "chats": [{"prompt": text, "completion": text[0]} for text in TEXTS],
}
RUNS = [  # the task, its data and its base model
    ("translate", "pairs.jsonl", "t5"),
    ("classify", "labels.jsonl", "bert"),
    ("classify", "topics.jsonl", "bert"),
    ("score", "scores.jsonl", "bert"),
    ("embed", "matches.jsonl", "bert"),
    ("tag", "tags.jsonl", "bert"),
    ("chat", "chats.jsonl", "qwen2"),
    ("lm", "text.txt", "qwen2"),
    ("mlm", "text.txt", "bert"),
]


class KilledError(BaseException):
    """Nothing that the run does can answer it."""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, (family, head) in BASES.items():
        make(folder / name, family, head)
    for name, rows in TABLES.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    noise = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (24, 6))  # so runs stop early
    (folder / "text.txt").write_text("\n".join(map(" ".join, noise)))
    return folder


@pytest.fixture
def few_shot(inputs):
    def train(out, **options):
        options = {"from_": inputs / "bert", "progress": False, **options}
        return nf.train("classify", options.pop("data", inputs / "labels.jsonl"), out=out, **options)

    return train


@pytest.fixture(scope="module")
def unbroken(inputs):
    nf.train("classify", inputs / "labels.jsonl", out=inputs / "run", from_=inputs / "bert", progress=False)
    return contents(inputs / "run")


def contents(folder):
    """Of the files that do not record the time."""
    timed = "times.jsonl", "checkpoint.safetensors", ".numbaformer.lock"
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in timed}


def before_each_step(patch, act):
    accumulate = nf.Trainer.accumulate

    def acting(trainer, *batches):
        act(trainer.optimiser.steps)
        return accumulate(trainer, *batches)

    patch.setattr(nf.Trainer, "accumulate", acting)


def folds_in(caplog):
    return re.findall(r"fold (\d) of", caplog.text)


@pytest.mark.parametrize(
    ("task", "data", "base", "lora"),
    [*((*run, None) for run in RUNS), *((*run, 2) for run in RUNS if run[0] in ("classify", "chat"))],
)
def test_a_run_with_no_options_is_killed_resumed_and_repeated(task, data, base, lora, inputs, tmp_path):
    whole, broken, repeated = (tmp_path / name for name in ("whole", "broken", "repeated"))
    given = {"from_": inputs / base, "lora": lora, "progress": False}
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, steps.append)
        nf.train(task, inputs / data, out=whole, **given)

    def kill(_):
        """Before the last step, which is a fold's if the run keeps its probe."""
        steps.pop()
        if not steps:
            patch.setattr("numbaformer.pipeline.folders.remove_shared", lambda path: None)
            raise KilledError

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, kill)
        with pytest.raises(KilledError):
            nf.train(task, inputs / data, out=broken, **given)
    nf.train(task, out=broken, resume=True, progress=False)
    nf.train(task, out=repeated, config=whole / "run.toml", progress=False)
    assert contents(broken) == contents(whole) == contents(repeated)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_a_fold_keeps_the_folds_before_it(number, few_shot, unbroken, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "numbaformer")
    usual = signal.signal(number, lambda *_: None)
    try:
        with pytest.MonkeyPatch.context() as patch:
            before_each_step(patch, lambda _: "3" in folds_in(caplog) and signal.raise_signal(number))
            with pytest.raises(KeyboardInterrupt):
                few_shot(tmp_path / "run")
    finally:
        signal.signal(number, usual)
    assert "The same command with --resume goes on" in capsys.readouterr().err
    with pytest.raises(nf.InputError, match="unfinished"):
        nf.load(tmp_path / "run")
    with pytest.raises(nf.InputError, match="other data"):
        few_shot(tmp_path / "run", data=labelled(30), resume=True)

    caplog.clear()
    nf.train("classify", out=tmp_path / "run", resume=True, progress=False)
    assert folds_in(caplog) == ["3", "4", "5"]
    assert contents(tmp_path / "run") == unbroken


@pytest.mark.parametrize("lr", [None, 3.0], ids=["tuned", "probe"])
def test_a_finished_run_does_nothing_again(lr, few_shot, tmp_path, monkeypatch):
    first = few_shot(tmp_path, lr=lr)
    written = (tmp_path / "model.safetensors").stat().st_mtime_ns
    before_each_step(monkeypatch, lambda _: pytest.fail("it took a step"))
    again = few_shot(tmp_path, lr=lr, resume=True)
    np.testing.assert_equal(again.model.weights(), first.model.weights())
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


def test_a_second_run_is_refused_while_the_first_is_in_its_folds(few_shot, unbroken, tmp_path, monkeypatch):
    def second(_):
        monkeypatch.undo()
        assert not (tmp_path / "run/checkpoint.safetensors").exists()
        with pytest.raises(nf.InputError, match="another run is training"):
            few_shot(tmp_path / "run", overwrite=True)

    before_each_step(monkeypatch, second)
    few_shot(tmp_path / "run")
    assert contents(tmp_path / "run") == unbroken


def test_a_run_that_cannot_start_leaves_no_folder(few_shot, tmp_path):
    with pytest.raises(nf.InputError, match="two or more"):
        few_shot(tmp_path / "runs/first", data=[("u", "card")] * 4)
    assert not list(tmp_path.iterdir())


def test_overwriting_replaces_a_runs_files_and_no_others(few_shot, unbroken, tmp_path):
    few_shot(tmp_path, lora=2, steps=1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(nf.InputError, match="--overwrite"):
        few_shot(tmp_path)
    few_shot(tmp_path, overwrite=True)
    assert contents(tmp_path) == {**unbroken, "notes.txt": b"mine"}


@pytest.mark.parametrize(
    "fault", [{"data": [("u", "card")] * 4}, {"lr": 1e30, "valid": labelled(9)}], ids=["data", "diverges"]
)
def test_a_run_that_fails_overwrites_nothing(fault, few_shot, tmp_path):
    few_shot(tmp_path, steps=1)
    before = contents(tmp_path)
    with pytest.raises(nf.InputError):
        few_shot(tmp_path, overwrite=True, **fault)
    assert contents(tmp_path) == before


def test_a_base_model_or_a_folder_that_no_run_wrote_is_never_overwritten(few_shot, inputs, tmp_path):
    few_shot(tmp_path / "run", steps=1)
    few_shot(tmp_path / "adapter", from_=tmp_path / "run", lora=2, steps=1)
    for base in ("run", "adapter"):
        with pytest.raises(nf.InputError, match="--from reads"):
            few_shot(tmp_path / "run", from_=tmp_path / base, overwrite=True)
    with pytest.raises(nf.InputError, match="already holds a model"):
        few_shot(inputs / "t5", overwrite=True)


def test_the_speed_leaves_out_the_untimed_first_step_after_resuming(few_shot, tmp_path, capsys):
    few_shot(tmp_path, steps=2)
    capsys.readouterr()
    few_shot(tmp_path, steps=3, resume=True, progress=True)
    assert re.findall(r"([\d,]+) tokens/s", capsys.readouterr().err) == ["0"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("learning_rate", "lr"), ("num_train_epochs", "epochs"), ("gradient_accumulation_steps", "accumulate")],
)
def test_another_librarys_name_for_an_option_suggests_ours(theirs, ours, few_shot, tmp_path):
    with pytest.raises(nf.InputError, match=f"did you mean {ours}\\?"):
        few_shot(tmp_path, **{theirs: 1})


def test_a_notebook_without_ipywidgets_gets_lines_and_no_warning():
    program = """
import builtins, sys
sys.modules["ipywidgets"] = None
builtins.get_ipython = type("ZMQInteractiveShell", (), {})
from numbaformer.training.display import Display
with Display() as display:
    display.note("a note")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.stderr.decode().split() == ["a", "note"]
