"""A model reads the columns that it was trained on, and gives labels as it was given them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import numbaformer as nf
from tests.data.examples import HERBS, save
from tests.tasks.little_data import SMALL

ROWS = [
    {"kind": kind, "heading": f"about the {herb} bed", "body": f"the {herb} {words}"}
    for herb in HERBS
    for kind, words in (("pests", "has aphids"), ("water", "looks thirsty"))
]


def inputs(result):
    assert result.status == 0, result.errors
    return [json.loads(line)["input"] for line in result.output.splitlines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    nf.train("classify", ROWS, out=folder, columns="body,kind", steps=40, **SMALL)
    return folder


def test_predict_evaluate_and_embed_read_the_columns_of_training(command, model):
    bodies, pipe = [row["body"] for row in ROWS], nf.load(model)
    for name in ("all.csv", "all.jsonl"):
        assert inputs(command("predict --json", model, save(name, ROWS))) == bodies
    assert (
        inputs(command("predict --json", model, save("one.csv", [{"Body": text} for text in bodies])))
        == bodies
    )
    assert command("predict", model, "all.csv", "--out", "out.csv").status == 0
    assert (
        pd.read_csv("out.csv").prediction.tolist() == pipe.predict(bodies) == pipe.predict(pd.DataFrame(ROWS))
    )
    assert json.loads(command("evaluate --json", model, "all.csv").output)["accuracy"] == 100
    np.testing.assert_array_equal(pipe.embed(pd.DataFrame(ROWS)), pipe.embed(bodies))
    assert inputs(command("predict --json --columns heading", model, "all.csv"))[0] == ROWS[0]["heading"]


def test_a_label_is_not_taken_for_the_text_by_a_model_that_remembers_nothing(command, tmp_path):
    nf.train("classify", [(row["body"], row["kind"]) for row in ROWS], out="run", steps=1, **SMALL)
    save("a.csv", [{"category": row["kind"], "body": row["body"]} for row in ROWS])
    assert inputs(command("predict --json run a.csv")) == [row["body"] for row in ROWS]
    refused = command("predict run --out out.csv", save("b.csv", ROWS))
    assert "give --columns TEXT. It has kind (such as 'pests'); heading" in refused.errors


def test_a_translator_keeps_its_direction_in_validation_evaluation_and_prediction(command):
    pairs = [{"en": f"I sow {herb}.", "de": f"Ich säe {herb}."} for herb in HERBS]
    save("turned.csv", [dict(reversed(each.items())) for each in pairs])
    done = command(
        "train translate --out run --steps 1 --layers 1", save("a.csv", pairs), "--valid", "turned.csv"
    )
    assert done.errors.count("Columns: en, de.") == 2
    assert inputs(command("predict --json --max-new-tokens 1 run turned.csv")) == [
        each["en"] for each in pairs
    ]


def test_an_instruction_is_read_with_its_input_in_prediction_too(command):
    save("a.jsonl", [{"instruction": "Shout.", "input": herb, "output": herb.upper()} for herb in HERBS])
    assert command("train translate a.jsonl --out run --steps 1 --layers 1").status == 0
    assert inputs(command("predict --json --max-new-tokens 1 run a.jsonl"))[0] == "Shout.\n\nbasil"


@pytest.mark.parametrize("labels", [(0, 1), (False, True), (0.0, 1.0), ([3], [3, 7])])
def test_labels_come_back_with_the_type_that_they_had_in_python(labels, tmp_path):
    frame = pd.DataFrame({"text": [row["body"] for row in ROWS], "label": labels * len(HERBS)})
    trained = nf.train("classify", frame, out=tmp_path, steps=60, **SMALL)
    for pipe in (trained, nf.load(tmp_path)):
        assert repr(pipe.predict(frame)) == repr(frame.label.tolist())
    first = trained.predict_details(frame)[0]
    assert np.ravel(first["prediction"])[0] in first["probabilities"]


def test_a_pipeline_shows_what_it_is_and_export_takes_threads(command, model):
    assert re.fullmatch(
        r"Pipeline\(task='classify', Classifier of [\d,]+ weights, labels=.*\)", repr(nf.load(model))
    )
    assert command("export", model, "--out", "onnx", "--threads", 2).status == 0
    assert repr(nf.load("onnx")) == "Pipeline(task='classify', ONNX export, labels=['pests', 'water'])"


def test_embed_reads_every_file_of_a_folder_and_says_which_row_is_which(command, model):
    texts = {"a.txt": "sow mint", "deep/b.md": "water sage", "z.txt": "dig"}
    Path("notes/deep").mkdir(parents=True)
    for name, text in texts.items():
        Path("notes", name).write_text(text)
    expected = nf.load(model).embed(texts.values())
    assert "Row 2 is deep/b.md" in command("embed", model, "notes", "--out", "out.npy").errors
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)
    assert command("embed", model, "notes", "--out", "out.jsonl").status == 0
    written = pd.read_json("out.jsonl", lines=True)
    assert written.id.tolist() == list(texts)
    np.testing.assert_allclose(written.embedding.tolist(), expected, atol=1e-6)
