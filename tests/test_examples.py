import json
import re
import runpy
import sys
from pathlib import Path

import numbaformer as nf
from numbaformer.export.runner import open_engine

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = "".join(capsys.readouterr())
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first / 10
    return printed


def test_a_users_own_block_learns_to_count_and_so_does_its_export(monkeypatch, capsys, tmp_path):
    assert "after 2 5 8 11 comes 14" in run("own_module.py", monkeypatch, capsys, str(tmp_path))
    rows = open_engine(tmp_path).start([[2, 5, 8, 11], [7, 9, 11, 13, 15]], None, 1)
    assert rows.candidates(1).ids.tolist() == [[14], [17]]


def test_a_model_of_notes_writes_tunes_in_the_form_that_it_learned(monkeypatch, capsys):
    tunes = re.findall(r"tune: (\S+)", run("melodies.py", monkeypatch, capsys))
    assert len(set(tunes)) > 1
    for motif, higher, again, cadence in (tune.split("|") for tune in tunes):
        assert (higher, again, cadence) == (
            motif.translate(str.maketrans("CDEFGAB", "DEFGABc")),
            motif,
            "GEDC",
        )


def test_a_users_own_op_and_loss_learn_the_largest_digit(monkeypatch, capsys):
    assert "the largest of 3 7 1 4 is about 7" in run("own_op.py", monkeypatch, capsys)


def test_a_mixture_of_experts_trains_by_its_own_function_and_decodes_as_full_passes_do(monkeypatch, capsys):
    printed = run("mixture_of_experts.py", monkeypatch, capsys)
    assert "it writes:  three four five six" in printed
    assert "full passes give: True" in printed


def test_the_notebook_trains_and_its_export_agrees(device, monkeypatch, tmp_path):
    """Without a GPU, it runs on the CPU for one epoch."""
    cells = json.loads((EXAMPLES / "gpu.ipynb").read_text("utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    code, names = "\n".join(source for source in sources if not source.startswith("%")), {}
    if device != "cuda":
        code = code.replace('"cuda"', '"cpu"').replace("bfloat16", "float32").replace("epochs=10", "epochs=1")
    monkeypatch.chdir(tmp_path)
    exec(code, names)
    texts = [source for source, _ in names["pairs"][:5]]
    assert nf.load("translator-onnx").predict(texts) == nf.load("translator").predict(texts)
