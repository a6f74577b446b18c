import csv
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import huggingface_hub
import numpy as np
import pandas
import pytest
from typer.main import get_command

import numbaformer as nf
from bench.tables import with_tables
from numbaformer.cli import _app, main
from numbaformer.text.demo_sentences import HELD_OUT, sentence_pairs
from tests.compatibility.make_programs import TASK_PAGES, programs
from tests.pretrained import pictures, whisper
from tests.pretrained.checkpoints import edit, make

ROOT = Path(__file__).parent.parent
RELEASED = json.loads((ROOT / "tests/compatibility/format1/programs.json").read_bytes())
PAGES = *TASK_PAGES, "../README.zh", "score", "answer", "chat", "training", "commands", "export", "testing"
PAGES += ("pictures",)
PAGES += ("no-labels",)
PAGES += ("transcribe",)
PAGES += ("distil",)
PAGES += ("structured",)
EVERY_PAGE = [*sorted(ROOT.glob("README*.md")), ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ONE_OUTPUT = {"id2label": {0: "LABEL_0"}}
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("Bert", "Model"),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": ("Bert", "Model"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("Bert", "ForSequenceClassification"),
    "google-bert/bert-base-uncased": ("Bert", "ForMaskedLM"),
    "dslim/bert-base-NER": ("Bert", "ForTokenClassification"),
    "distilbert/distilbert-base-uncased": ("DistilBert", "ForMaskedLM"),
    "google-t5/t5-small": ("T5", "ForConditionalGeneration"),
    "distilbert/distilgpt2": ("GPT2", "LMHeadModel"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("Llama", "ForCausalLM"),
    "facebook/dinov2-small": ("Dinov2", "Model"),
    "openai/whisper-tiny": (),
    "openai/whisper-base": (),
}


def write_data(folder):
    english, chinese = (
        "".join(f"{line}\n" for line in side) for side in zip(*sentence_pairs()[::150], strict=True)
    )
    for name in ("train", "test"):
        (folder / f"{name}.en").write_text(english, "utf-8")
        (folder / f"{name}.zh").write_text(chinese, "utf-8")
        (folder / f"{name}.de").write_text(english.replace("e", "ä"), "utf-8")
    (folder / "labels.txt").write_text("lost card\nrefund: I want my money back.\n")
    (folder / "fields.jsonl").write_text('{"prompt": "Ann, 31", "answer": {"name": "Ann", "age": 31}}\n' * 9)
    (folder / "person.json").write_text('{"type": "object", "properties": {"name": {"type": "string"}}}')
    (folder / "plays.txt").write_text("ROMEO:\n" + english)
    (folder / "entities.conll").write_text("Ada\tB-PER\nLovelace\tI-PER\nwrote\tO\n\n" * 8)
    with (folder / "reviews.csv").open("w", newline="") as file:
        rows = [(line, "positive" if i % 2 else "negative") for i, line in enumerate(english.splitlines())]
        csv.writer(file).writerows([("text", "label"), *rows])
    tables = {
        "ratings.csv": [("text", "score"), *((text, i % 5) for i, (text, _) in enumerate(rows))],
        "tickets.csv": [
            ("text", "labels"),
            *((t, ["bug", "bug, login", ""][i % 3]) for i, (t, _) in enumerate(rows)),
        ],
        "questions.csv": [("question", "passage", "answer"), *(("Who?", t, t.split()[0]) for t, _ in rows)],
        "messages.csv": [("text",), *((text,) for text, _ in sentence_pairs()[::50])],
        "faq.csv": [("question", "answer"), *((text, text[::-1]) for text, _ in rows)],
    }
    for name, table in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(table)
    pictures.write_photos(folder / "photos", each=4)
    pictures.write_photos(folder / "more-photos", each=1, seed=1)
    for name in ("a.jpg", "b.png"):
        pictures.photo(0).save(folder / name)
    whisper.write_clips(folder / "clips", each=2)
    whisper.write_sound(folder / "talk.mp3", whisper.syllables(3))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A download cache in which tiny random models stand for the published ones."""
    cache = tmp_path_factory.mktemp("hub")
    for name, kind in STAND_INS.items():
        home = cache / f"models--{name.replace('/', '--')}"
        folder, write = home / "snapshots" / ("0" * 40), pictures.make if kind in pictures.CLASSES else make
        write = whisper.make_whisper if "whisper" in name else write
        write(folder, *kind, **ONE_OUTPUT if "cross-" in name else {})
        edit(folder, "tokenizer_config.json", chat_template="{{ messages[0].content }}")
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text("0" * 40)
    return cache


@pytest.fixture
def follow(hub, tmp_path, monkeypatch, capsys):
    """Runs a page's first numbaformer commands and then its snippets, and returns the commands' output."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)

    def follow(page, released=False):
        (commands, python), output = (
            RELEASED[page] if released else programs(ROOT / "docs" / f"{page}.md"),
            "",
        )
        for line in commands:
            words = shlex.split(line, comments=True)
            stdin = f"{words[1]}\n" if words[0] == "echo" else ""
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
            capsys.readouterr()
            with pytest.raises(SystemExit) as stopped:
                main(words[words.index("numbaformer") + 1 :])
            printed = capsys.readouterr()
            assert stopped.value.code == 0, (line, printed.err)
            assert not stdin or printed.out.count("\n") == 1, line
            output += printed.out
        exec(python, {"nf": nf, "np": np})
        return output

    return follow


@pytest.mark.parametrize("page", PAGES)
def test_a_tasks_commands_and_snippets_work_as_typed(page, follow):
    follow(page)


@pytest.mark.parametrize("page", [page for page in RELEASED if page not in ("walkthrough", "plots")])
def test_the_released_docs_and_examples_run_unchanged(page, follow, monkeypatch):
    """Those that today's pages still show are run by the other tests."""
    if page.endswith(".py"):
        if RELEASED[page][1] != (ROOT / "examples" / page).read_text("utf-8"):
            monkeypatch.setattr(sys, "argv", [page])
            exec(RELEASED[page][1], {"__name__": "__main__"})
    elif page not in TASK_PAGES or RELEASED[page] != programs(ROOT / "docs" / f"{page}.md"):
        follow(page, released=True)


def test_the_demo_translates_its_held_out_sentence_and_the_pages_about_it_work_as_typed(follow):
    output = follow("walkthrough")
    assert output.count(HELD_OUT[1]) == 2
    assert "synthetic" in output
    assert "numbaformer train translate" in output
    assert not any(text in Path("demo/pairs.tsv").read_text(encoding="utf-8") for text in HELD_OUT)
    commands, python = programs(ROOT / "docs/walkthrough.zh.md")
    assert commands == programs(ROOT / "docs/walkthrough.md")[0]
    exec(python, {})
    follow("plots")
    assert RELEASED["walkthrough"][0] == programs(ROOT / "docs" / "walkthrough.md")[0]
    exec(RELEASED["walkthrough"][1], {"nf": nf})
    follow("plots", released=True)
    assert {path.name for path in Path().glob("*.png")} >= {"cross.png", "positions.png", "history.png"}


def test_the_kernels_pages_quote_the_source_and_their_example_runs(tmp_path):
    def blocks(page):
        return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)

    (microkernel, example), (softmax,) = blocks("cpu.md"), blocks("gpu.md")
    for excerpt, file in ((microkernel, "cpu/gemm/microkernel.py"), (softmax, "cuda/attention/forward.py")):
        source = (ROOT / "numbaformer/kernels" / file).read_text("utf-8")
        assert all(line in source for line in excerpt.splitlines())
    (script := tmp_path / "double.py").write_text(example)
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda p: p.name)
def test_every_command_parses(page):
    """This is all that is checked of those that need a GPU or Slurm."""
    text = page.read_text("utf-8").replace("\\\n", "")
    lines = "\n".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
    in_tables = [f"{each} --out run" for each in re.findall(r"`(train \w+ \S+ --from [^`]*)`", text)]
    for line in re.findall(r"numbaformer (.*)", lines) + in_tables:
        command, words = get_command(_app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context("numbaformer", words).params


def test_the_readmes_table_of_commands_works(follow, command):
    reviews = pandas.read_csv("reviews.csv")
    reviews.to_csv("rows.csv", index=False)
    reviews.to_excel("rows.xlsx", index=False)
    pandas.read_csv("faq.csv").to_csv("pairs.tsv", sep="\t", index=False, header=["source", "target"])
    english, chinese = (
        re.findall(r"`(train \w+ \S+ --from [^`]*)`", (ROOT / name).read_text("utf-8"))
        for name in ("README.md", "README.zh.md")
    )
    assert english == chinese != []
    for number, line in enumerate(english):
        done = command("", *shlex.split(line), "--out", f"run{number}")
        assert done.status == 0, done.errors


def typed(page, start):
    """The words of a page's line that starts so, with the program found beside this Python."""
    line = re.search(rf"^(?:\$ )?({start} .*)", (ROOT / "docs" / page).read_text("utf-8"), re.MULTILINE)[1]
    folder = Path(sys.executable).parent
    return [str(folder / word) if word in ("mpiexec", "numbaformer") else word for word in shlex.split(line)]


def test_the_clusters_command_works_as_typed(follow):
    subprocess.run(typed("clusters.md", "mpiexec"), check=True, stdin=subprocess.DEVNULL, timeout=300)
    assert len(nf.load("translator").predict(["Why do we work?"])) == 1


def test_the_serving_pages_commands_work_on_a_free_port(hub):
    words, (_, address, _, body) = typed("serve.md", "numbaformer"), typed("serve.md", "curl")
    options = {"env": os.environ | {"HF_HUB_CACHE": str(hub)}, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*words, "--port", "0"], **options) as server:
        try:
            port = next(line for line in server.stderr if line.startswith("Serving")).rpartition(":")[2]
            with urlopen(f"http://{address.replace('8000', port.strip())}", body.encode()) as reply:
                assert json.load(reply)["choices"][0]["message"]["role"] == "assistant"
        finally:
            server.terminate()


def test_the_options_and_the_links_to_lines_are_up_to_date():
    for page, text in runpy.run_path(str(ROOT / "docs/refresh.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run python docs/refresh.py"


@pytest.mark.parametrize(
    "page", [page.name for page in EVERY_PAGE if "<!--end-->" in page.read_text("utf-8")]
)
def test_the_tables_of_figures_are_those_of_the_results(page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    emptied, count = re.subn(r"(?s)(?<=-->\n)\|.*?(?=<!--end-->)", "", text)
    assert count
    assert with_tables(emptied) == text, "run python docs/refresh.py"


def test_the_performance_page_is_short():
    assert len((ROOT / "docs/performance.md").read_text("utf-8").split()) <= 2500


def test_the_python_references_snippets_run_in_order():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(snippets), names)
    assert names["logits"].numpy().shape == (3, 100)
    assert names["dq"].shape == (2, 4, 10, 16)


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor and target.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], name
