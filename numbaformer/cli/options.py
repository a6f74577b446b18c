"""Arguments that several commands share. None leaves the choice to the library."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from numbaformer.collector import collector_paused
from numbaformer.errors import InputError
from numbaformer.files import parse_json
from numbaformer.options import TEXT, Options
from numbaformer.options import option as declare
from numbaformer.training.settings import Settings

if TYPE_CHECKING:
    from numbaformer.pipeline import Pipeline

Command = TypeVar("Command", bound=Callable[..., None])


def option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


def switch(names: str, description: str) -> Any:
    return typer.Option(names, help=description, show_default=False)


def _as_option(field: Field[Any]) -> Any:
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


def read_structure(options: dict[str, Any]) -> None:
    """Turn a command's --schema and --choices into what Python takes. Only here is a schema a file."""
    if (name := options.get("schema")) is not None:
        try:
            options["schema"] = parse_json(Path(name).read_bytes(), name)
        except OSError as error:
            raise InputError(
                f"--schema takes a file, and cannot read {name:.200}: {error.strerror}"
            ) from None
        if not isinstance(options["schema"], dict | bool):
            raise InputError(f"{name} must hold a JSON Schema, which is an object")
    if (listed := options.get("choices")) is not None:
        is_json = listed.lstrip().startswith('["')
        options["choices"] = parse_json(listed, "--choices") if is_json else _separated(listed)


def _separated(listed: str) -> list[str]:
    return [each.strip() for each in listed.replace("，", ",").split(",")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def declared(group: type[Options], *names: str) -> list[Field[Any]]:
    """These options of a group, or all of them."""
    return [each for each in fields(group) if each.name in names or not names]


@dataclass(frozen=True)
class _Arithmetic(Options):
    """Outside training, where the precision is chosen for the job."""

    precision: str = declare(TEXT, "float32", "float32 or bfloat16; tf32 on cuda; int8 or int4 on the cpu.")


COMPUTING = [*declared(Settings, "device"), *declared(_Arithmetic)]
RUNNING = [*COMPUTING, *declared(Settings, "threads")]
READING = declared(Settings, "columns", "header", "encoding", "delimiter")


def taken(options: dict[str, Any], group: Sequence[Field[Any]]) -> dict[str, Any]:
    """Take a group's options out of a command's."""
    return given(**{each.name: options.pop(each.name, None) for each in group})


def open_model(model: str, options: dict[str, Any]) -> "Pipeline":
    """It takes the `RUNNING` options out of a command's."""
    with collector_paused():
        from numbaformer import pipeline

        return pipeline.load(model, **taken(options, RUNNING))


def with_options(*groups: Sequence[Field[Any]]) -> Callable[[Command], Command]:
    """Give a command these declared options, which reach it as `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(each) for group in groups for each in group]
        vars(command).update(__signature__=inspect.Signature([*own, *added]))
        command.__annotations__ |= {each.name: each.annotation for each in added}
        return command

    return decorate


def _parameter(field: Field[Any]) -> inspect.Parameter:
    kind = field.metadata["rule"].kind
    annotation = Annotated[kind | None, _as_option(field)]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
