"""Arguments that several commands share. None leaves the choice to the library."""

from typing import Annotated, Any

import typer


def option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


def switch(names: str, description: str) -> Any:
    return typer.Option(names, help=description, show_default=False)


ModelFolder = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A folder that train or export wrote, or a Hugging Face NAME[@REVISION] or folder.",
    ),
]
Device = Annotated[str | None, option("cpu|cuda", "Where to compute. [default: cpu]")]
Precision = Annotated[
    str | None,
    option(
        "NAME", "float32 or bfloat16; tf32 on cuda; int8 on the cpu, not for training. [default: float32]"
    ),
]
Threads = Annotated[int | None, option("N", "How many processor threads to use. [default: all]")]
Columns = Annotated[
    str | None,
    option("A,B[,C]", "A table's columns: names or numbers from 1, the target last. [default: detected]"),
]
Header = Annotated[
    bool | None, switch("--header/--no-header", "Whether row 1 names the columns. [default: detected]")
]
Encoding = Annotated[str | None, option("NAME", "The files' encoding, such as gb18030. [default: detected]")]
Beams = Annotated[int | None, option("N", "The width of beam search. [default: 1, which is greedy]")]
LengthPenalty = Annotated[float | None, option("X", "Beams rank by log-probability / length^X. [default: 1]")]
MaxNewTokens = Annotated[int | None, option("N", "The most tokens to write. [default: the task's]")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
