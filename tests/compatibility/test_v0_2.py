"""Folders that release 0.2 wrote with default settings (see make_v0_2.py). Every release must open them."""

import json
import shutil
from pathlib import Path

import pytest

import numbaformer as nf
from tests.compatibility.test_format1 import roughly, without_notices

KEPT = Path(__file__).parent / "v0_2"
RESULTS = json.loads((KEPT / "results.json").read_bytes())
STOPPED = [path.name.removesuffix("-stopped") for path in sorted(KEPT.glob("*-stopped"))]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "copy"))


def assert_predicts_as_before(pipe, name):
    before = RESULTS[name]
    details = pipe.predict_details(before["texts"], **before["options"])
    assert without_notices(details) == roughly(before["details"])


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", RESULTS)
def test_a_model_an_adapter_or_a_quantised_folder_predicts_as_before(name):
    assert_predicts_as_before(nf.load(name), name)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_where_the_unbroken_one_did(name):
    nf.train(RESULTS[name]["task"], out=f"{name}-stopped", resume=True, progress=False)
    assert losses(f"{name}-stopped") == pytest.approx(losses(name), rel=1e-3)
    assert_predicts_as_before(nf.load(f"{name}-stopped"), name)


@pytest.mark.parametrize("name", ["few-shot", "probe"])
def test_resuming_a_finished_run_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(nf.Trainer, "accumulate", lambda *_: pytest.fail("it took a step"))
    assert_predicts_as_before(nf.train("classify", out=name, resume=True, progress=False), name)
    assert losses(name) == losses(KEPT / name)
    assert_predicts_as_before(nf.load(name), name)


def test_a_chats_run_toml_repeats_it():
    nf.train("chat", out="again", config="chat/run.toml", progress=False)
    assert losses("again") == pytest.approx(losses("chat"), rel=1e-3)
