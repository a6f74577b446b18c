"""Arguments that several commands share. None leaves the choice to the library."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar

import typer

from numbaformer.files import parse_json
from numbaformer.options import Options
from numbaformer.training.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])


def option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


def switch(names: str, description: str) -> Any:
    return typer.Option(names, help=description, show_default=False)


def _declared(field: Field[Any]) -> Any:
    kind = field.metadata["rule"].kind
    description = field.metadata["help"]
    metavar = field.metadata["metavar"]
    name = field.name.rstrip("_").replace("_", "-")
    if "[default" not in description:
        description += f" [default: {field.default if field.default is not None else 'none'}]"
    if kind is bool:
        return switch(f"--{name}/--{metavar or 'no-' + name}", description)
    metavar = metavar or {int: "N", float: "X", str: "NAME"}[kind]
    return typer.Option(f"--{name}", metavar=metavar, help=description, show_default=False)


ModelFolder = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A folder that train or export wrote, or a Hugging Face NAME[@REVISION] or folder.",
    ),
]
_SETTINGS = {each.name: _declared(each) for each in fields(Settings)}
Device = Annotated[str | None, _SETTINGS["device"]]
Precision = Annotated[str | None, _SETTINGS["precision"]]
Threads = Annotated[int | None, _SETTINGS["threads"]]
Columns = Annotated[str | None, _SETTINGS["columns"]]
Header = Annotated[bool | None, _SETTINGS["header"]]
Encoding = Annotated[str | None, _SETTINGS["encoding"]]
Delimiter = Annotated[str | None, _SETTINGS["delimiter"]]
Prefix = Annotated[str | None, option("TEXT", "Put this before each source. [default: as in training]")]
MaxNewTokens = Annotated[int | None, option("N", "The most tokens to write. [default: the task's]")]
Truncate = Annotated[
    bool | None,
    switch("--truncate", "Classify or score only the start of a long text. [default: read it all]"),
]
TemplateVariables = Annotated[
    str | None,
    option("JSON", """For the chat template, such as '{"enable_thinking": false}'. [default: none]"""),
]


def parse_variables(text: str | None) -> Any:
    return None if text is None else parse_json(text, "--template-variables")


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def with_options(*groups: type[Options], only: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command the declared options of these groups, which reach it as `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            _parameter(each) for group in groups for each in fields(group) if each.name in only or not only
        ]
        vars(command).update(__signature__=inspect.Signature([*own, *added]))
        command.__annotations__ |= {each.name: each.annotation for each in added}
        return command

    return decorate


def _parameter(declared: Field[Any]) -> inspect.Parameter:
    kind = declared.metadata["rule"].kind
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, _declared(declared)],
    )
