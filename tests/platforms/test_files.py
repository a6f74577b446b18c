"""What Windows does differently: open and mapped files, a kill, Ctrl-C, and a console's code page."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.core.tensor_files import Pending, TensorFile, write_tensors
from numbaformer.data import cache, spool

ROWS = [(f"第{i}行 {'好' if i % 2 else '差'}", "好评" if i % 2 else "差评") for i in range(40)]
SHAPE = {"width": 16, "heads": 2, "ffn_width": 16, "layers": 1, "tokenizer": "characters", "threads": 1}
STOPPED = """
import os, signal, sys, time
from numbaformer.cli import main
from numbaformer.training.trainer import Trainer

def accumulate(trainer, *arguments, usual=Trainer.accumulate):
    if trainer.optimiser.steps == 25 and sys.argv[1] == "kill":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    if trainer.optimiser.steps == 25 and sys.argv[1] == "ctrl-c":
        os.kill(*((0, signal.CTRL_C_EVENT) if sys.platform == "win32" else (os.getpid(), signal.SIGINT)))
        time.sleep(1)
    return usual(trainer, *arguments)

Trainer.accumulate = accumulate
main(sys.argv[2:])
"""


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "评论.csv").write_text("".join(f"{a},{b}\n" for a, b in ROWS), encoding="utf-8")
    return path


def run(*words, stdin=b"", **environment):
    """In a console of its own, which keeps a Ctrl-C from the tests."""
    flags, command = getattr(subprocess, "CREATE_NO_WINDOW", 0), [sys.executable, *map(str, words)]
    return subprocess.run(
        command, input=stdin, capture_output=True, env=os.environ | environment, creationflags=flags
    )


def test_an_open_file_is_replaced_and_its_reader_keeps_the_old_values(tmp_path):
    def write(value):
        write_tensors(path, {"x": Pending((5000,), lambda: np.full(5000, value))})

    path = tmp_path / "权重.safetensors"
    write(1)
    old = TensorFile(path)
    write(2)
    write(3)
    assert (old["x"].mean(), TensorFile(path)["x"].mean()) == (1, 3)
    del old
    assert os.listdir(tmp_path) == [path.name]


def test_training_goes_on_into_a_folder_whose_model_another_reader_holds(table, tmp_path):
    options = {"out": tmp_path / "模型", "progress": False, **SHAPE}
    nf.train("classify", table, steps=2, **options)
    held = [TensorFile(path) for path in options["out"].glob("*.safetensors")]
    nf.save_weights(nf.load(options["out"]).model, options["out"] / "model.safetensors")
    assert nf.load(options["out"]).predict(["好"])[0] in ("好评", "差评")
    assert all(each.size for each in held)


def test_the_mapped_ids_of_the_training_text_are_removed_at_the_end(table, tmp_path, monkeypatch):
    loads, load = [], cache.load
    monkeypatch.setattr(spool, "IN_MEMORY", 1)
    monkeypatch.setattr(cache, "load", lambda *arguments: loads.append(load(*arguments)) or loads[-1])
    nf.train("classify", table, out=tmp_path / "run", steps=2, progress=False, **SHAPE)
    assert loads.pop() is not None
    gc.collect()
    assert not [path for path in (tmp_path / "run").iterdir() if cache.is_cache(path)]


@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_a_stopped_run_resumes_to_the_unbroken_runs_weights(how, table, tmp_path):
    options = SHAPE | {"steps": 40, "batch_size": 4, "save_every": 10}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    stopped = run("-c", STOPPED, how, "train", "classify", table, "--out", out := tmp_path / "中断", *words)
    assert stopped.returncode, stopped.stderr
    assert b"Traceback" not in stopped.stderr
    steps = int(TensorFile(out / "checkpoint.safetensors")["steps"][0])
    assert steps == 26 if how == "ctrl-c" else steps <= 25
    resumed = nf.train("classify", table, out=out, resume=True, progress=False, **options).model.weights()
    unbroken = nf.train("classify", table, out=tmp_path / "whole", progress=False, **options).model.weights()
    assert all(np.array_equal(resumed[name], values) for name, values in unbroken.items())


def test_chinese_passes_through_streams_whose_code_page_lacks_it(table, tmp_path):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in SHAPE.items()]
    western, out = {"PYTHONIOENCODING": "cp1252"}, tmp_path / "模型"
    trained = run(
        "-m", "numbaformer", "train", "classify", table, "--out", out, "--steps=2", *words, **western
    )
    assert trained.returncode == 0, trained.stderr
    assert "模型" in trained.stderr.decode() + trained.stdout.decode()
    said = run("-m", "numbaformer", "predict", out, stdin="很好\r\n".encode(), **western)
    assert said.stdout.decode().split() in (["好评"], ["差评"]), said.stderr
