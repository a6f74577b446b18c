"""Arguments that several commands share. None leaves the choice to the library."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer

from numbaformer.options import Options

Command = TypeVar("Command", bound=Callable[..., None])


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
MaxNewTokens = Annotated[int | None, option("N", "The most tokens to write. [default: the task's]")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def with_options(*groups: type[Options], only: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command the declared options of these groups, which reach it as `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [each for group in groups for each in _parameters(group) if each.name in only or not only]
        vars(command).update(__signature__=inspect.Signature([*own, *added]))
        command.__annotations__ |= {each.name: each.annotation for each in added}
        return command

    return decorate


def _parameters(group: type[Options]) -> Iterator[inspect.Parameter]:
    for each in fields(group):
        kind, description, metavar = (
            each.metadata["rule"].kind,
            each.metadata["help"],
            each.metadata["metavar"],
        )
        name = each.name.rstrip("_").replace("_", "-")
        if "[default" not in description:
            description += f" [default: {each.default:{'' if kind is str else 'g'}}]"
        if kind is bool:
            declared = switch(f"--{name}/--{metavar or 'no-' + name}", description)
        else:
            metavar = metavar or {int: "N", float: "X", str: "NAME"}[kind]
            declared = typer.Option(f"--{name}", metavar=metavar, help=description, show_default=False)
        yield inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, declared],
        )
