"""Folders that format version 1 wrote (see make_format1.py). Every release must open them."""

import json
import shutil
from pathlib import Path

import pytest

import numbaformer as nf

KEPT = Path(__file__).parent / "format1"
RESULTS = json.loads((KEPT / "results.json").read_bytes())


def roughly(value):
    if isinstance(value, dict):
        return {name: roughly(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-3) if isinstance(value, float) else value


def without_notices(details):
    """Which results did not have when these were stored."""
    return [{key: value for key, value in each.items() if key != "notices"} for each in details]


def assert_predicts_as_before(pipe, name):
    for options, expected in RESULTS[name]["calls"]:
        if RESULTS[name]["task"] == "classify":  # these results read only what fits
            options = {**options, "truncate": True}
        assert without_notices(pipe.predict_details(RESULTS[name]["texts"], **options)) == roughly(expected)


@pytest.mark.parametrize("name", [*RESULTS, *(path.name for path in sorted(KEPT.glob("*-onnx")))])
def test_a_model_or_an_export_predicts_as_before(name):
    assert_predicts_as_before(nf.load(KEPT / name), name.removesuffix("-onnx"))


@pytest.mark.parametrize("name", ["translate", "tag", "tuned-tag", "tuned-lm"])
def test_a_model_predicts_as_before_when_it_is_saved_or_exported_again(name, tmp_path):
    nf.load(KEPT / name).save(tmp_path / "saved")
    nf.export.to_onnx(nf.load(KEPT / name), tmp_path / "onnx")
    for folder in ("saved", "onnx"):
        assert_predicts_as_before(nf.load(tmp_path / folder), name)


@pytest.mark.parametrize("name", RESULTS)
def test_a_checkpoint_resumes_with_the_losses_that_it_would_have_had(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "copy"))
    nf.train(RESULTS[name]["task"], out=name, resume=True, steps=23, progress=False)
    losses = [json.loads(line)["loss"] for line in Path(name, "history.jsonl").read_text().splitlines()]
    assert losses[20:] == pytest.approx(RESULTS[name]["next_losses"], rel=1e-3)
