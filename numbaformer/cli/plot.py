"""`numbaformer plot`."""

import io
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numbaformer.cli.options import READING, RUNNING, ModelFolder, given, open_model, option, with_options
from numbaformer.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_MAKER = "numbaformer plot"  # in a picture's metadata, which is how a later command knows it may replace it
_MAKER_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_NATIVE = "A folder that train wrote, or a Hugging Face name or folder."

Labelled = Annotated[Path, typer.Argument(metavar="FILE", help="Texts with their true labels.")]
Picture = Annotated[Path, option("PNG", "The picture to write: .png, .svg or .pdf.")]


@with_options(RUNNING)
def attention(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_NATIVE)],
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What the model reads: a text, or a picture's file.")
    ],
    out: Picture,
    kind: Annotated[
        str | None, option("NAME", "encoder, decoder or cross. [default: the last of those that it has]")
    ] = None,
    layer: Annotated[str | None, option("N[,N]|all", "Layers, counted from 1. [default: the last]")] = None,
    head: Annotated[str | None, option("N[,N]|all", "Heads, counted from 1. [default: all]")] = None,
    target: Annotated[
        str | None, option("TEXT", "The translation to follow. [default: the model's own]")
    ] = None,
    pair: Annotated[str | None, option("TEXT", "A second text, for an encoder. [default: none]")] = None,
    **options: Any,
) -> None:
    """Draw attention as a heat map for each layer and head."""
    check_picture(out)
    from numbaformer import plots

    pipe = open_model(model, options)
    choices = given(target=target, kind=kind, layer=layer, head=head)
    save_picture(plots.attention(pipe, text if pair is None else (text, pair), **choices), out)


def positions(
    out: Picture,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=f"{_NATIVE} [default: the 2017 paper's table]")
    ] = None,
    length: Annotated[
        int | None, option("N", "How many positions. [default: 100, or the model's limit if less]")
    ] = None,
    width: Annotated[int | None, option("N", "Features a position, with no MODEL. [default: 128]")] = None,
    features: Annotated[
        str | None, option("N[,N]", "Those to draw as curves, counted from 0. [default: four that differ]")
    ] = None,
) -> None:
    """Draw the positional encoding as a heat map and as curves."""
    check_picture(out)
    from numbaformer import pipeline, plots

    pipe = None if model is None else pipeline.load(model)
    save_picture(plots.positions(pipe, length=length, width=width, features=features), out)


def history(
    folders: Annotated[list[str], typer.Argument(metavar="DIR", help="Folders that train wrote.")],
    out: Picture,
    against: Annotated[str, typer.Option(metavar="steps|minutes", help="The horizontal axis.")] = "steps",
) -> None:
    """Draw the losses and validation scores of one run or several."""
    check_picture(out)
    from numbaformer import plots

    save_picture(plots.history(folders, against=against), out)


@with_options(READING)
def confusion(model: ModelFolder, file: Labelled, out: Picture, **options: Any) -> None:
    """Draw a classifier's confusion matrix."""
    check_picture(out)
    from numbaformer import pipeline, plots

    save_picture(plots.confusion(pipeline.load(model).evaluate(file, **options)), out)


@with_options(READING)
def reliability(model: ModelFolder, file: Labelled, out: Picture, **options: Any) -> None:
    """Draw a classifier's accuracy against its confidence."""
    check_picture(out)
    from numbaformer import pipeline, plots

    save_picture(plots.reliability(pipeline.load(model).evaluate(file, **options)), out)


def check_picture(out: Path, name: str = "--out") -> None:
    if out.suffix.lower() not in _MAKER_KEYS:
        raise InputError(f"{name} must end in {' or '.join(_MAKER_KEYS)}, not be {out}")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent}")
    may_replace = out.is_file() and (not out.stat().st_size or _MAKER.encode() in out.read_bytes())
    if out.exists() and not may_replace:
        raise InputError(f"{out} exists already, and plot did not draw it: choose another name")


def save_picture(figure: "Figure", out: Path) -> None:
    from numbaformer.files import write_whole

    picture, suffix = io.BytesIO(), out.suffix.lower()
    figure.savefig(picture, format=suffix[1:], dpi=100, metadata={_MAKER_KEYS[suffix]: _MAKER})
    write_whole(out, picture.getvalue())
    log.info(f"Wrote {out}.")
