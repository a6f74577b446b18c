"""Folders that format version 1 wrote. They are never made again: every release must open them."""

import json
import shutil
from pathlib import Path

import pytest

import numbaformer as nf

KEPT = Path(__file__).parent / "format1"
RESULTS = json.loads((KEPT / "results.json").read_bytes())


@pytest.mark.parametrize("task", ["translate", "classify", "tag", "lm", "mlm"])
def test_a_model_gives_its_results_and_its_checkpoint_resumes(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "copy"))
    expected = RESULTS[task]
    [found] = nf.load(task).predict_details([expected["text"]], **expected["options"])
    assert found["confidence"] == pytest.approx(expected["confidence"], rel=1e-3)
    nf.train(task, out=task, resume=True, steps=23, progress=False)
    losses = [json.loads(line)["loss"] for line in Path(task, "history.jsonl").read_text().splitlines()]
    assert losses[20:] == pytest.approx(expected["next_losses"], rel=1e-3)
