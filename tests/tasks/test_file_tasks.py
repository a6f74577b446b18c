"""A task whose inputs are files gets folders, tables of paths and formats of its own."""

import csv
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from numbaformer import cli
from numbaformer.data.media import FileError, Media, resolve_files
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import TARGET, Schema, Shape
from numbaformer.data.sources import Reading
from numbaformer.errors import InputError
from numbaformer.tasks.common.files import FileTask, OutFormat
from numbaformer.text.absent import NoTokenizer

BLOBS = Media("blob", (".bin", ".raw"), "blob", ("blobs",), lambda value: isinstance(value, bytearray))


@dataclass(frozen=True)
class Weigh(FileTask):
    media = BLOBS
    out_formats = {".size": OutFormat(lambda found: f"{found[0]['prediction']} bytes", holds_one=True)}  # noqa: RUF012
    read = tokenise = dataset = evaluate = None

    def predict(self, engine, paths, lines, /, **options):
        for path in paths:
            if not Path(path).is_file() or not Path(path).stat().st_size:
                raise FileError(f"{path} is empty")
        return [{"prediction": Path(path).stat().st_size, "confidence": 1.0} for path in paths]


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    pipe = SimpleNamespace(task=Weigh(NoTokenizer(), 1), engine=None)
    pipe.task_for = lambda options: pipe.task
    monkeypatch.setattr("numbaformer.pipeline.load", lambda *_, **__: pipe)
    monkeypatch.chdir(tmp_path)
    for name, size in {
        "a.bin": 1,
        "more/b.RAW": 2,
        "more/deep/c.bin": 3,
        "more/._b.bin": 9,
        "0.bin": 0,
    }.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_bytes(bytes(size))

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(["predict", "model", *arguments])
        return SimpleNamespace(code=ended.value.code, **capsys.readouterr()._asdict())

    return run


def table(name):
    return list(csv.reader(Path(name).read_text("utf-8-sig").splitlines()))


def test_files_and_folders_give_a_row_each_and_hidden_files_none(predict):
    assert predict("a.bin", "more").out == "1\n2\n3\n"
    predict("a.bin", "more", "--out", "x.csv")
    assert [(Path(row[0]).name, row[1]) for row in table("x.csv")] == [
        ("file", "prediction"),
        ("a.bin", "1"),
        ("b.RAW", "2"),
        ("c.bin", "3"),
    ]


def test_a_tables_paths_start_from_its_own_folder_and_its_columns_are_kept(predict):
    Path("more/list.csv").write_text("note,where\nfirst,b.RAW\nsecond,deep/c.bin\n")
    predict("more/list.csv", "--out", "x.csv")
    assert table("x.csv")[1:] == [["first", "b.RAW", "2", "1.0"], ["second", "deep/c.bin", "3", "1.0"]]


def test_a_bad_file_is_named_and_keeps_its_place_but_alone_it_is_an_error(predict):
    several = predict("0.bin", "a.bin")
    assert (several.code, several.out) == (0, "\n1\n")
    assert "0.bin is empty" in several.err
    assert json.loads(predict("0.bin", "a.bin", "--json").out.splitlines()[0])["error"] == "0.bin is empty"
    alone = predict("0.bin")
    assert (alone.code, alone.err) == (1, "Error: 0.bin is empty\n")
    assert "there is no file b.bin" in predict("a.bin", "b.bin").err


def test_a_task_writes_its_own_format(predict):
    predict("a.bin", "--out", "a.size")
    assert Path("a.size").read_text() == "1 bytes"
    assert "has room for one blob, not 2" in predict("more", "--out", "b.size").err
    assert "must end in .size or .csv" in predict("a.bin", "--out", "a.srt").err


def rows(data, objects=None):
    def schema_for(role):
        return Schema([Shape([role, TARGET], takes_first=True)], "FILE,TEXT")

    resolved = resolve_files(data, BLOBS, schema_for, Reading(), LoadReport(), objects=objects)
    return [values for _, values in resolved.rows]


def test_a_folders_metadata_may_name_files_without_their_extension_or_subfolder(tmp_path):
    (tmp_path / "blobs").mkdir()
    for name in "LJ-1", "LJ-2":
        (tmp_path / "blobs" / f"{name}.raw").write_bytes(b"1")
    (tmp_path / "metadata.csv").write_text("LJ-1|It is one.|It is 1.\nLJ-2|Here are two.|Here are 2.\n")
    assert rows(tmp_path)[1] == [str(tmp_path / "blobs" / "LJ-2.raw"), "Here are two."]


def test_a_table_from_windows_finds_its_files_and_a_name_in_another_encoding_is_named(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "a.bin").write_bytes(b"1")
    (tmp_path / "list.csv").write_text("blob,target\nmore\\a.bin,one\n")
    assert rows(tmp_path / "list.csv") == [[str(tmp_path / "more" / "a.bin"), "one"]]
    if sys.platform == "linux":
        (tmp_path / "more" / os.fsdecode("花.bin".encode("gbk"))).write_bytes(b"1")
        with pytest.raises(InputError, match=r"the name of .*\.bin' is not UTF-8"):
            rows(tmp_path / "more")


def test_rows_in_memory_may_hold_the_things_themselves():
    objects = {}
    [[key, text]] = rows([{"blob": bytearray(b"abc"), "target": "three"}], objects)
    assert (objects[key], text) == (b"abc", "three")
