"""`generate.onnx` with beams writes what the native search does."""

import json
from dataclasses import replace

import pytest

import numbaformer as nf
from numbaformer.export import to_onnx
from numbaformer.inference.search import generate
from numbaformer.pipeline import Pipeline
from tests.export.models import Graph
from tests.export.test_deployment import TEXTS, padded
from tests.pretrained.checkpoints import make


def check(pipe, folder, limits=(1, 2, 14)):
    to_onnx(pipe, folder)
    graph, rules, given = (
        Graph(folder / "generate.onnx"),
        pipe.generation(),
        pipe.tokenizer.encode_batch(TEXTS),
    )
    feeds, ends = padded(given), set(rules.ends)
    prefixes, sources = (given, None) if rules.start is None else ([[rules.start]] * len(given), given)
    options = {"end": rules.ends, "sampling": rules.sampling, "constraints": rules.constraints}
    for limit in limits:
        found = graph(**feeds, max_new_tokens=limit)["sequences"]
        found = found[:, feeds["input_ids"].shape[1] if rules.start is None else 1 :].tolist()
        expected = generate(pipe.engine, prefixes, sources, limits=limit, **options)
        assert len(found[0]) == max(len(each.tokens) + each.ended for each in expected)
        for row, each in zip(found, expected, strict=True):
            assert row[: len(each.tokens)] == each.tokens
            assert set(row[len(each.tokens) :]) <= ends


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.5])
@pytest.mark.parametrize("early_stopping", [None, "enough", "unpromising", "never"])
def test_a_translator_in_each_way_of_stopping(pipes, early_stopping, length_penalty, tmp_path):
    search, pipe = {"beams": 3, "length_penalty": length_penalty}, pipes["translate"]
    search |= {"early_stopping": early_stopping} if early_stopping else {}
    check(Pipeline(replace(pipe.task, search=search), pipe.engine, pipe.model), tmp_path)


def test_a_language_model_past_its_context(pipes, tmp_path):
    check(pipes["lm"].with_beams(4), tmp_path, limits=[3, 40])


@pytest.mark.parametrize("renormalise", [False, True])
def test_a_checkpoints_own_settings(renormalise, tmp_path):
    make(tmp_path / "in", "Bart", "ForConditionalGeneration")
    file = tmp_path / "in/generation_config.json"
    own = {"num_beams": 4, "no_repeat_ngram_size": 2, "min_length": 5, "length_penalty": 2.0}
    own |= {"forced_bos_token_id": 0, "repetition_penalty": 1.2, "renormalize_logits": renormalise}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    pipe = nf.load(tmp_path / "in")
    assert pipe.generation().sampling.beams == 4
    check(pipe, tmp_path / "out", limits=[12])


def test_the_option_sets_the_beams_of_the_graph_and_of_predict(pipes, command, tmp_path):
    pipes["translate"].save(tmp_path / "run")
    assert command("export run --out wide --beams 5").status == 0
    expected, tokenizer = pipes["translate"].predict(TEXTS, beams=5), pipes["translate"].tokenizer
    found = Graph(tmp_path / "wide/generate.onnx")(**padded(tokenizer.encode_batch(TEXTS)))["sequences"]
    assert [tokenizer.decode(row) for row in found] == nf.load("wide").predict(TEXTS) == expected
    pipes["classify"].save(tmp_path / "labels")
    assert "this model's task is classify" in command("export labels --out no --beams 5").errors
