"""The files in tests/cases through the commands. No option is given but a short budget."""

import datetime
import errno
import gzip
import json
import os
import random
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook
from openpyxl.styles import Font

import numbaformer as nf
from numbaformer.data import spool, table

CASES = Path(__file__).parents[1] / "cases"
read_excel = partial(pd.read_excel, engine="openpyxl")
TRAIN = "train {} --out run --steps 1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    nf.train("classify", CASES / "small.csv", out=folder, steps=30, layers=1, progress=False)
    return folder


def labels():
    return json.loads(Path("run/config.json").read_bytes())["labels"]


def records(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["run.toml", "history.jsonl", "times.jsonl", "corpus.cache"])
def test_a_run_replaces_no_file_that_it_did_not_write(command, name):
    Path("own").mkdir()
    Path("own", name).write_text("steps = 1\n")
    before = contents()
    status, _, errors = command("train classify small.csv --steps 1 --out own")
    assert (status, contents()) == (1, before)
    assert f"holds {name}, which a run would replace" in errors


def test_a_run_leaves_the_other_files_of_its_folder_alone(command):
    Path("run").mkdir()
    own = {Path("run", name): b"mine" for name in (".lock", "run.toml.partial", "model.safetensors.partial")}
    for path, data in own.items():
        path.write_bytes(data)
    assert command(TRAIN.format("classify small.csv")).status == 0
    assert own.items() <= contents().items()


def test_a_start_that_was_killed_after_its_first_file_is_no_obstacle(command):
    code = "import os, numbaformer as nf, numbaformer.pipeline.fitting as f\n"
    code += "f.write_toml = lambda *_: os._exit(9)\n"
    subprocess.run([sys.executable, "-c", code + "nf.train('classify', 'small.csv', out='run')"])
    assert Path("run/checkpoint.safetensors").exists()
    assert command(TRAIN.format("classify small.csv")).status == 0


@pytest.mark.parametrize(
    "data", ["translate qa.csv", "lm mottos.txt", "classify small.csv", "tag korean.conll"]
)
def test_a_finished_run_leaves_no_training_text(command, data, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 64)
    cached, step = [], nf.Trainer.accumulate
    monkeypatch.setattr(nf.Trainer, "accumulate", lambda *a: cached.extend(os.listdir("run")) or step(*a))
    assert command(TRAIN.format(data)).status == 0
    assert "corpus.cache" in set(cached) - set(os.listdir("run"))
    assert command(f"train {data} --out run --steps 2 --resume").status == 0


def test_records_come_back_unchanged_even_with_a_key_that_is_first_seen_late(command, model, monkeypatch):
    monkeypatch.setattr(table, "_HEAD", 2)
    with open("typed.jsonl", "a") as file:
        file.write('{"text": "late", "new": {"a": [1, null]}, "id": 12345678901234567890}\n')
    for name in ("out.jsonl", "out.csv", "out.xlsx"):
        assert command("predict", model, "typed.jsonl", "--out", name).status == 0
    found = records("out.jsonl")
    assert {each.pop("prediction") for each in found if each.pop("confidence") > 0.5} <= {"pos", "neg"}
    assert found == records("typed.jsonl")
    assert pd.read_csv("out.csv")["new"][2] == '{"a": [1, null]}'
    first, _, last = read_excel("out.xlsx", dtype=object).to_dict("records")
    assert (first["id"], first["score"], first["ok"], last["id"]) == (7, 4.5, True, "12345678901234567890")


def test_a_workbooks_cells_come_back_with_their_types_formats_and_formulas(command, model):
    status, _, errors = command("predict", model, "typed.xlsx", "--out", "out.xlsx")
    before, after = (
        [[(c.value, c.number_format, c.data_type) for c in row[:5]] for row in load_workbook(name).active]
        for name in ("typed.xlsx", "out.xlsx")
    )
    assert (status, after) == (0, before)
    assert "1 formula(s) of typed.xlsx, from E2 on, have no stored value" in errors
    command("predict", model, "typed.xlsx", "--out", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1].startswith("a great film,12.5,2024-03-01,00501,")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx", "out.parquet", "out.json"])
def test_columns_with_no_name_are_kept(command, model, name):
    assert command("predict", model, "unnamed.csv", "--out", name).status == 0
    read = {".jsonl": lambda path: pd.read_json(path, lines=True), ".xlsx": read_excel}
    frame = (read.get(Path(name).suffix) or getattr(pd, f"read_{name[4:]}"))(name)
    assert frame.iloc[0].tolist()[1:4] == ["a great film", "keep me", "and me"]


def test_any_character_survives_a_workbook_and_a_cell_is_never_cut(command, model):
    text = "a\uffff\x07b\r_x0041_ 😀"
    Path("in.jsonl").write_text(json.dumps({"text": text}) + "\n")
    assert command("predict", model, "in.jsonl", "--out", "out.xlsx").status == 0
    assert json.loads(command("predict --json", model, "out.xlsx").output)["input"] == text
    Path("in.jsonl").write_text(json.dumps({"text": "a " * 20_000}) + "\n")
    assert "32,767 characters" in command("predict", model, "in.jsonl", "--out", "long.xlsx").errors
    assert not Path("long.xlsx").exists()


def test_a_workbook_is_read_as_excel_shows_it(command, model):
    book = Workbook()
    for cell in ("text", "one_x000D_\ntwo", datetime.date(2024, 3, 1), 0.125, 3.0, True):
        book.active.append([cell])
    book.active["A4"].number_format = "0.0%"
    book.active["D1048576"].font = Font(bold=True)  # so the sheet claims a million rows
    book.save("in.xlsx")
    command("predict", model, stdin="a")
    tracemalloc.start()
    output = command("predict --json", model, "in.xlsx").output
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [json.loads(line)["input"] for line in output.splitlines()] == [
        "one\ntwo",
        "2024-03-01",
        "12.5%",
        "3",
        "TRUE",
    ]
    assert peak < 50e6


@pytest.mark.parametrize("words", ["predict {} posts.txt --out out.csv", "embed {} posts.txt --out out.npy"])
def test_a_full_disk_leaves_no_file_and_the_retry_works(command, model, words, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in command(words.format(model)).errors
    assert contents() == before
    assert command(words.format(model)).status == 0


@pytest.mark.parametrize("kill", ["e.verification.verify = die", "Path.rename = after_one(Path.rename)"])
def test_a_killed_export_is_no_obstacle(command, model, kill):
    Path("out").mkdir()
    code = (
        "import os, sys, numbaformer as nf, numbaformer.export.exporter as e; from pathlib import Path\n"
        "die = lambda *_: os._exit(9); after_one = lambda move: lambda *a: die(move(*a))\n"
        f"{kill}; e.to_onnx(nf.load(sys.argv[1]), 'out')"
    )
    assert subprocess.run([sys.executable, "-c", code, model]).returncode == 9
    assert command("export", model, "--out", "out").status == 0
    assert not [name for name in os.listdir("out") if name.startswith(".")]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("classify scores.tsv", "the task score"),
        ("classify joined_labels.csv", "multi-label"),
        ("classify chords.csv", "--no-exact-labels merges them"),
        ("lm qa.csv", "the task chat"),
        ("lm tasks.jsonl", "the task chat"),
        ("lm chat.jsonl", "the task chat"),
        ("lm cut.txt", "line 1 of cut.txt is not valid UTF-8"),
    ],
)
def test_data_that_cannot_be_what_was_meant_stops_training(command, data, said):
    status, _, errors = command(TRAIN.format(data))
    assert (status, Path("run").exists()) == (1, False)
    assert said in errors


@pytest.mark.parametrize(
    ("data", "expected", "said"),
    [
        ("one_each.jsonl", ["bad", "good"], "there is no label"),
        ("dash.jsonl", ["contradiction", "entailment", "neutral"], "'-' stands for no label"),
        ("lang.csv", ["eng", "nan", "zho"], "nan (10)"),
        ("chords.csv --exact-labels", ["C", "c", "CM7", "Cm7", "G"], "C (10), c (10)"),
        ("chords.csv --no-exact-labels", ["C", "CM7", "G"], "Merged the labels 'C' (10 times) and 'c' (10)"),
        ("reviews.json", ["bad", "good"], "Read 20 training rows"),
        ("reviews.parquet", ["bad", "good"], "Columns: text, label"),
        ("fasttext.txt", ["bad", "good"], "Read 18 training rows"),
        ("reviews", ["bad", "good"], "Read 8 training rows"),
    ],
)
def test_labels_are_found_and_spelled_as_in_the_data(command, data, expected, said):
    status, _, errors = command(TRAIN.format(f"classify {data}"))
    assert (status, labels()) == (0, expected)
    assert said in errors
    assert "An example, as the model sees it: [CLS] " in errors


def test_a_translation_memory_trains_from_its_source_language(command):
    status, _, errors = command(TRAIN.format("translate memory.tmx"))
    assert status == 0
    assert "Columns: en, de" in errors


@pytest.mark.parametrize(("old", "new"), [(",pos", ",positive"), (",pos", ",POS")])
def test_a_run_does_not_resume_with_a_label_renamed(command, old, new):
    command(TRAIN.format("classify small.csv"))
    Path("small.csv").write_text(Path("small.csv").read_text().replace(old, new))
    status, _, errors = command("train classify --out run --steps 2 --resume")
    assert (status, labels()) == (1, ["neg", "pos"])
    assert "started with the label 'pos'" in errors


@pytest.mark.parametrize(
    ("arguments", "texts"),
    [
        ("pandas.csv", ["a great film", "an awful mess", "warm and funny"]),
        ("pandas.csv --header --columns 2", ["a great film", "an awful mess", "warm and funny"]),
        ("pandas.csv --no-header --columns 2", ["text", "a great film", "an awful mess", "warm and funny"]),
        ("nested.jsonl --columns text", ["a great film", "an awful mess"]),
        ("nested.jsonl --columns reply.text", ["thanks", "sorry to hear"]),
        ("gbk.txt", [(CASES / "gbk.txt").read_text("gbk").strip()]),
    ],
)
def test_predict_reads_the_texts(command, model, arguments, texts):
    output = command(f"predict --json {model} {arguments}").output
    assert [json.loads(line)["input"] for line in output.splitlines()] == texts


def test_one_letter_in_a_code_page_is_not_guessed_at(command, model):
    Path("in.txt").write_bytes("é\n".encode("cp1252"))
    status, _, errors = command("predict", model, "in.txt")
    assert status == 1
    assert "--encoding" in errors


def test_english_with_one_damaged_character_is_not_taken_for_a_code_page(command, model):
    text = "It’s a “café”.\n" + "A man in a blue shirt is standing on a ladder, cleaning a window.\n" * 60
    Path("in.txt").write_bytes(text.encode().replace(b"\x80\x99", b"\x99"))
    assert "line 1 of in.txt is not valid UTF-8" in command("predict", model, "in.txt").errors


def test_a_data_frame_gives_a_result_for_each_row(model):
    pipe, texts = nf.load(model), ["a great film number 1", "", "a dull film number 2"]
    frame = pd.DataFrame({"id": [7, 8, 9], "text": texts})
    for given in (frame[["text"]], frame, frame["text"], {"text": texts}, np.array(texts)):
        assert pipe.predict(given) == pipe.predict(texts)
        assert pipe.embed(given).shape[0] == 3
    with pytest.raises(
        nf.InputError, match=r"of texts\[1\] is not valid Unicode: it is half of a surrogate pair"
    ):
        pipe.predict(["a", "b\ud800"])


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("deep.jsonl", b'{"text": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "limit of 100 levels"),
        (
            "deep.json",
            b'[{"text": "a", "b": ' + b'{"a": ' * 200 + b"1" + b"}" * 201 + b"]",
            "limit of 100 levels",
        ),
        ("long.txt.gz", gzip.compress(b"a" * (1 << 20)) * 2048, "line 1 of long.txt.gz is over the limit"),
        ("long.csv.gz", gzip.compress(b"a" * (1 << 20)) * 2048, "line 1 of long.csv.gz is over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(command, model, name, data, said):
    Path(name).write_bytes(data)
    assert said in command("predict", model, name).errors
    assert said in command(TRAIN.format(f"mlm {name}")).errors


def test_a_new_inner_key_in_each_row_makes_no_columns():
    rows = [{"text": "a", "seen": {f"user {i}": i}, "label": random.choice("xy")} for i in range(3000)]
    assert table.tabulate("rows", enumerate(rows)).names == ["text", "seen", "label"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"encoder_layers": 100_000}, "from 0 to 1,000"),
        ({"encoder_layers": 900}, "but the files hold"),
        ({"max_length": 10**8}, "from 1 to 1,048,576"),
    ],
)
def test_a_config_that_asks_for_too_much_is_refused(command, model, change, said):
    nf.load(model).save("copy")
    config = json.loads(Path("copy/config.json").read_bytes())
    Path("copy/config.json").write_text(json.dumps({**config, "config": config["config"] | change}))
    assert said in command("predict copy posts.txt").errors


def test_any_character_of_a_path_is_saved_in_the_runs_settings(command):
    Path("small.csv").rename('a\x7f"b.csv')
    assert command("train classify --out run --steps 1", 'a\x7f"b.csv').status == 0
    assert command("train classify --out run --steps 2 --resume").status == 0
