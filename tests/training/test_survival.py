"""Runs that are killed, stopped, starved of disk or memory, or started twice."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import numbaformer as nf
from numbaformer.training.fit import Fit
from tests.training.test_fit import history, train

OPTIONS = {"steps": 25, "dropout": 0.3, "resume": True}
KILLS = """
import os, random, signal, sys, threading
from pathlib import Path
from tests.training.test_fit import train

folder, kills, runs = Path(sys.argv[1]), 0, 0
options = {"steps": 25, "dropout": 0.3, "resume": True, "save_every": 1}
train(folder / "whole", **options)
random.seed(0)
while kills < 50:
    events, delay = random.randrange(1, 30), random.uniform(0, 0.003)
    if not (child := os.fork()):
        def count(event, arguments):  # shortly after it has opened so many of the run's files
            global events
            events -= event == "open" and str(folder) in str(arguments[0])
            if not events:
                events = -1
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

        sys.addaudithook(count)
        train(folder / f"broken{runs}", **options)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    kills, runs = kills + (status != 0), runs + (status == 0)
train(folder / f"broken{runs}", **options)
"""


def assert_same_run(found, expected):
    for name in ("model.safetensors", "history.jsonl", "config.json", "tokenizer.json", "run.toml"):
        assert (found / name).read_bytes() == (expected / name).read_bytes(), name
    ours, theirs = (load_file(each / "checkpoint.safetensors") for each in (found, expected))
    np.testing.assert_equal(ours, theirs)


def before_each_step(monkeypatch, act):
    accumulate = nf.Trainer.accumulate
    monkeypatch.setattr(
        nf.Trainer,
        "accumulate",
        lambda self, *given: (act(self, self.optimiser.steps + 1), accumulate(self, *given))[1],
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("whole"), **OPTIONS)
    return folder


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks, to save starting Python 50 times")
def test_fifty_kills_lose_nothing(tmp_path):
    subprocess.run([sys.executable, "-c", KILLS, tmp_path], cwd=Path(__file__).parents[2], check=True)
    broken = list(tmp_path.glob("broken*"))
    assert broken
    for folder in broken:
        assert_same_run(folder, tmp_path / "whole")
        assert [each["step"] for each in history(folder, "times.jsonl")] == list(range(1, 26))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_saves_and_then_takes_effect(number, whole, tmp_path, monkeypatch, capsys):
    received = []
    usual = signal.signal(number, lambda *_: received.append(len(history(tmp_path))))
    try:
        with monkeypatch.context() as patch:
            before_each_step(patch, lambda _, step: step == 7 and signal.raise_signal(number))
            with pytest.raises(KeyboardInterrupt):
                train(tmp_path, **OPTIONS)
    finally:
        signal.signal(number, usual)
    assert received == [7]
    assert "after step 7. The same command with --resume" in capsys.readouterr().err
    assert load_file(tmp_path / "checkpoint.safetensors")["steps"] == 7
    train(tmp_path, **OPTIONS)
    assert_same_run(tmp_path, whole)


def test_a_full_disk_leaves_the_last_checkpoint(whole, tmp_path, monkeypatch):
    def full(descriptor):
        if list(tmp_path.glob("*.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 22 and patch.setattr(os, "fsync", full))
        with pytest.raises(nf.InputError, match=r"safetensors: No space left"):
            train(tmp_path, **OPTIONS)
    assert not list(tmp_path.glob("*.partial"))
    assert load_file(tmp_path / "checkpoint.safetensors")["steps"] == 20
    train(tmp_path, **OPTIONS)
    assert_same_run(tmp_path, whole)


def test_a_second_run_cannot_share_the_folder(whole, tmp_path, monkeypatch):
    refusals, run = [], Fit.run

    def second():
        with pytest.raises(nf.InputError, match="another run is training") as refusal:
            train(tmp_path, **OPTIONS)
        refusals.append(refusal)

    def beside_a_second(*arguments):
        monkeypatch.undo()
        (thread := threading.Thread(target=second)).start()
        thread.join()
        run(*arguments)

    monkeypatch.setattr(Fit, "run", beside_a_second)
    train(tmp_path, **OPTIONS)
    assert len(refusals) == 1
    assert_same_run(tmp_path, whole)


def spoil(trainer):
    next(iter(trainer.model.parameters().values())).grad[0] = np.nan


def test_a_step_with_no_finite_gradient_is_skipped_and_reported(tmp_path, monkeypatch, caplog):
    weights = {}

    def act(trainer, step):
        weights[step] = trainer.model.weights()
        if step % 2:
            spoil(trainer)

    before_each_step(monkeypatch, act)
    train(tmp_path, **OPTIONS)
    assert [record["loss"] is None for record in history(tmp_path)] == [bool(i % 2) for i in range(1, 26)]
    assert "Step 3 was skipped" in caplog.text
    np.testing.assert_equal(weights[3], weights[4])
    assert not np.array_equal(weights[4]["embedding.table"], weights[5]["embedding.table"])


def test_ten_such_steps_in_a_row_stop_the_run(tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda trainer, step: step > 3 and spoil(trainer))
    with pytest.raises(nf.InputError, match=r"up to step 13, had no finite gradient: try an --lr"):
        train(tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-9], "is damaged"),
        (lambda data: data.replace(b'"standing"', b'"standinG"'), "is damaged"),
        (lambda data: data.replace(b"weight.embedding", b"weight.Embedding"), "belongs to another model"),
    ],
)
def test_a_spoilt_checkpoint_is_named_and_the_folder_is_left_as_it_is(change, cause, whole, tmp_path):
    path = shutil.copytree(whole, tmp_path / "run") / "checkpoint.safetensors"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(nf.InputError, match=f"checkpoint.safetensors {cause}"):
        train(path.parent, **OPTIONS)
    assert history(path.parent) == history(whole)


def test_a_checkpoint_follows_its_records_to_the_disk_and_is_there_before_it_is_named(tmp_path, monkeypatch):
    synced = []

    def note(descriptor):
        paths = (tmp_path, *tmp_path.iterdir())
        synced.extend(path.name for path in paths if os.path.samestat(path.stat(), os.fstat(descriptor)))

    monkeypatch.setattr(os, "fsync", note)
    train(tmp_path, steps=1)
    history, times, draft, folder = synced[-4:]
    assert (history, times, Path(draft).suffix, folder) == (
        "history.jsonl",
        "times.jsonl",
        ".partial",
        tmp_path.name,
    )


def test_a_second_signal_takes_effect_at_once(tmp_path, monkeypatch):
    def twice(trainer, step):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    before_each_step(monkeypatch, twice)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, save_every=2, **OPTIONS)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert load_file(tmp_path / "checkpoint.safetensors")["steps"] == 2
