"""The command line. Commands import what they use when they run, so that `--help` is instant."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from numbaformer.cli import plot
from numbaformer.cli.chat import chat
from numbaformer.cli.check import check
from numbaformer.cli.demo import demo
from numbaformer.cli.distil import distil
from numbaformer.cli.examples import epilog
from numbaformer.cli.export import export
from numbaformer.cli.predict import embed, predict
from numbaformer.cli.serve import serve
from numbaformer.cli.train import TrainCommand, ValidCommand, train
from numbaformer.cli.use import evaluate, quantize
from numbaformer.errors import Error

_app = typer.Typer(
    help="Train and run Transformers on Numba kernels, and ship them as ONNX.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"numbaformer {version('numbaformer')}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def _summary(command: Callable[..., None]) -> str:
    """The list of commands wraps a summary that it is given, where it would cut one that it finds."""
    return (command.__doc__ or "").splitlines()[0]


_KINDS: dict[object, type[ValidCommand]] = dict.fromkeys((distil, quantize, export), ValidCommand)
_KINDS[train] = TrainCommand
for _command in (demo, train, predict, chat, serve, embed, evaluate, distil, quantize, export, check):
    _kind, _examples = _KINDS.get(_command), epilog(_command.__name__)
    _app.command(cls=_kind, short_help=_summary(_command), epilog=_examples)(_command)
_PLOTS = "Draw a model's attention, its positional encoding, its training or its mistakes."
_plot = typer.Typer(help=_PLOTS, short_help=_PLOTS, epilog=epilog("plot"), no_args_is_help=True)
for _picture in (plot.attention, plot.positions, plot.history, plot.confusion, plot.reliability):
    _plot.command(short_help=_summary(_picture), epilog=epilog(f"plot {_picture.__name__}"))(_picture)
_app.add_typer(_plot, name="plot")


class _Notes(logging.Handler):
    """Prints to whatever standard error is at the time, since a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit. A user's mistake is one message on standard error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would get a code page with no Chinese
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    atexit.register(gc.freeze)  # or Python would take a third of a second to dismantle Numba as it exits
    logger, notes = logging.getLogger("numbaformer"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        _app(arguments, prog_name="numbaformer")
    except Error as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("there is not enough memory: try a smaller --preset, --batch-size, --max-length or --beams")
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)


def _fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)
