import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import numbaformer as nf
from numbaformer.cli import main
from numbaformer.nn.embedding import sinusoids
from tests.pipeline.untrained import untrained

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a missing glyph, or a layout that collapses


@pytest.fixture(autouse=True)
def installed_fonts(monkeypatch):
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    return paths


@pytest.fixture(scope="module")
def pipe():
    return untrained("translate")


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def drawn(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    return figure


def write_run(folder, losses, times=None, tail=""):
    folder.mkdir()
    records = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    records[-1] |= {"valid_loss": 0.5, "valid_accuracy": 80.0}
    (folder / "history.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records) + tail)
    if times:
        lines = (json.dumps({"step": step, "seconds": seconds}) + "\n" for step, seconds in times.items())
        (folder / "times.jsonl").write_text("".join(lines))
    return folder


def test_each_map_shows_its_layer_and_head_with_the_tokens(pipe):
    seen = pipe.inspect("I work.", "I sing")
    *maps, _ = nf.plots.attention(pipe, "I work.", target="I sing", layer="all", head="4, 2").axes
    for axes, (layer, head) in zip(maps, [(1, 4), (1, 2), (2, 4), (2, 2)], strict=True):
        assert axes.get_title() == f"layer {layer}, head {head}"
        np.testing.assert_array_equal(axes.images[0].get_array(), seen.cross[layer - 1].weights[head - 1])
    assert labels(maps[2].xaxis) == ["I", "work", ".", "</s>"]
    assert labels(maps[2].yaxis) == ["<s> → I", "I → sing", "sing → </s>"]
    axes = nf.plots.attention(pipe, "I work.", target="I sing", kind="decoder", head=1).axes[0]
    assert axes.get_title() == "layer 2, head 1"
    np.testing.assert_array_equal(axes.images[0].get_array().mask, ~np.tri(3, dtype=bool))


def test_a_recurrent_translator_has_one_cross_attention():
    pipe = untrained("translate", recurrence="lstm")
    seen = pipe.inspect("I work.", "I sing")
    assert (seen.encoder, seen.decoder, len(seen.encoder_states), len(seen.decoder_states)) == ([], [], 3, 3)
    [cross] = seen.cross
    np.testing.assert_allclose(cross.weights @ cross.values, cross.gathered, atol=1e-5)
    image = nf.plots.attention(pipe, "I work.", target="I sing", head=2).axes[0].images[0]
    np.testing.assert_array_equal(image.get_array(), cross.weights[1])
    with pytest.raises(nf.InputError, match="no encoder attention: choose cross"):
        nf.plots.attention(pipe, "I work.", kind="encoder")


def test_text_is_drawn_as_typed(pipe):
    figure = drawn(nf.plots.attention(pipe, "I", target="I$$_\n.", head=1))  # the label `$ → $` is not maths
    assert labels(figure.axes[0].yaxis)[1:4] == ["I → $", "$ → $", "$ → _"]
    assert "\\n → ." in labels(figure.axes[0].yaxis)
    assert not any(label.get_parse_math() for label in figure.axes[0].get_yticklabels())


def test_chinese_takes_a_newly_installed_font_or_else_says_how_to_get_one(installed_fonts, tmp_path, caplog):
    pipe = untrained("lm")
    (tmp_path / "broken.ttf").write_text("not a font")
    installed_fonts.append(str(tmp_path / "broken.ttf"))
    assert labels(drawn(nf.plots.attention(pipe, "我", head=1)).axes[0].xaxis) == ["<6211>"]
    assert "No installed font has 我" in caplog.text
    assert "fonts-noto-cjk" in caplog.text

    font, glyphs = FontBuilder(1000), [".notdef", "wo"]
    font.setupGlyphOrder(glyphs)
    font.setupCharacterMap({ord("我"): "wo"})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "One Character", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(tmp_path / "one.ttf")
    installed_fonts.append(str(tmp_path / "one.ttf"))
    caplog.clear()
    assert labels(drawn(nf.plots.attention(pipe, "我", head=1)).axes[0].xaxis) == ["我"]
    assert not caplog.text


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary"])
def test_positions_are_the_models_own(positions):
    pipe = untrained("lm", positions=positions, max_length=30)
    if positions == "learned":
        pipe.model.embedding.positions.assign(np.arange(480).reshape(30, 16))
    table = pipe.model.embedding.positions or pipe.model.decoder.blocks[0].attention.rope.table
    above, below = nf.plots.positions(pipe, features=[3]).axes
    np.testing.assert_array_equal(above.images[0].get_array(), table.numpy().T)
    np.testing.assert_array_equal(below.lines[0].get_ydata(), table.numpy()[:, 3])


def test_positions_need_no_model():
    image = nf.plots.positions(length=7, width=3).axes[0].images[0]
    np.testing.assert_allclose(image.get_array(), sinusoids(7, 3).T, atol=1e-7)


def test_history_interpolates_minutes_and_names_runs_as_typed(tmp_path):
    first = write_run(tmp_path / "a", [4, None, 2, 1], {2: 60, 4: 300}, tail='{"step": 5, "lo')
    second = write_run(tmp_path / "b", range(1000), {1000: 60})
    figure = drawn(nf.plots.history({"_lr_$^$": first, "b": second}, against="minutes"))
    losses, scores = figure.axes
    assert losses.lines[0].get_xydata().tolist() == [[0.5, 4], [3, 2], [5, 1]]
    assert losses.lines[2].get_ydata().tolist() == list(range(2, 1000, 5))
    assert (scores.get_ylabel(), scores.lines[0].get_xydata().tolist()) == ("validation accuracy", [[5, 80]])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_lr_$^$", "b"]
    assert nf.plots.history(first).axes[0].lines[0].get_xdata().tolist() == [1, 3, 4]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, pipe):
    folder = tmp_path_factory.mktemp("plots")
    pipe.save(folder / "model")
    untrained("lm").save(folder / "lm")
    untrained("lm", recurrence="lstm").save(folder / "lstm")
    nf.export.to_onnx(untrained("embed", encoder_layers=0), folder / "onnx")
    write_run(folder / "old", [2, 1])
    write_run(folder / "torn", [2, 1], tail="[1]\n")
    (folder / "photo.png").write_text("someone's own")
    return folder


@pytest.fixture
def plot(workplace, monkeypatch, capsys):
    monkeypatch.chdir(workplace)

    def plot(command):
        words = command.split()
        with pytest.raises(SystemExit) as stopped:
            main(["plot", *words, *["--out", "new.png"] * ("--out" not in words)])
        return stopped.value.code, capsys.readouterr().err

    return plot


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_plot_replaces_its_own_picture_without_pyplot(plot, workplace, monkeypatch, suffix, start):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    picture, versions = workplace / f"own.{suffix}", set()
    for text in ("I", "We"):
        assert plot(f"attention lm {text} --head 1 --out {picture.name}")[0] == 0
        versions.add(picture.read_bytes())
    assert [version.startswith(start) for version in versions] == [True, True]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("attention model I --layer 0", "no layer 0: choose 1 to 2"),
        ("attention model I --head 1,5", "no head 5: choose 1 to 4"),
        ("attention model I --head first", "no head first"),
        ("attention lm I --kind cross", "no cross attention: choose decoder"),
        ("attention lm I --pair We", "give one text"),
        ("attention lstm I", "no attention to draw. `plot history`"),
        ("attention onnx I", "ONNX export"),
        (
            f"attention lm {'.' * 101}",
            "101 tokens are too many to draw: this grid of 1 by 4 maps has room for 100",
        ),
        (f"attention lm {'.' * 5000}", "5,000 tokens are too many to draw"),
        ("attention lm I --out photo.png", "plot did not draw it"),
        ("attention lm I --out new.txt", ".png or .svg or .pdf"),
        ("attention lm I --out missing/new.png", "no folder missing"),
        ("positions lstm", "a recurrent model has no position encoding"),
        ("positions onnx", "ONNX export"),
        ("positions lm --length 501", "from 1 to 500"),
        ("positions lm --width 8", "not both"),
        ("positions --width 100000000", "from 1 to 2,048"),
        ("positions --features 128", "no feature 128: choose 0 to 127"),
        ("positions --features all", "up to 10"),
        ("history lm", "no history.jsonl"),
        ("history old missing", "no such folder"),
        ("history old --against minutes", "plot it against steps"),
        ("history old --against epochs", "steps or minutes"),
        ("history torn", "line 3 of torn/history.jsonl is damaged"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_one_message_that_says_what_there_is(plot, workplace, command, cause):
    before = {path: path.stat().st_mtime_ns for path in workplace.rglob("*")}
    status, errors = plot(command)
    assert (status, errors.count("\n")) == (1, 1)
    assert cause in errors
    assert before == {path: path.stat().st_mtime_ns for path in workplace.rglob("*")}


def test_a_finished_run_that_took_no_steps_is_named_beside_the_others():
    runs = Path(__file__).parents[1] / "compatibility/v0_2"
    figure = drawn(nf.plots.history({"tuned": runs / "few-shot", "probe": runs / "probe"}))
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == ["tuned", "probe (no steps: only its head was fitted)"]
    drawn(nf.plots.history(runs / "probe"))


def test_a_notebook_is_given_a_picture(pipe):
    assert nf.plots.attention(pipe, "We work.")._repr_png_().startswith(b"\x89PNG")
