"""A conversation's tools and calls, as OpenAI's fine-tuning files, LLaMA-Factory and ms-swift write them."""

from collections.abc import Mapping, Sequence
from typing import Any

from numbaformer.data import names
from numbaformer.data.columns import Column
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Row, Table, cell_text
from numbaformer.errors import InputError
from numbaformer.files import parse_json

_COLUMNS = {"tools", "functions"}
_CALLERS = "function_call", "tool_call"  # roles whose content is a call, or a list of them
_RESULTS = "tool", "function", "observation", "tool_response", "ipython"


def with_tool_calls(messages: list[Any]) -> list[Any]:
    """Every call is among an assistant's `tool_calls`, and every result has the role `tool`."""
    found: list[Any] = []
    for message in messages:
        role = message.get("role") if isinstance(message, Mapping) else None
        if role in _CALLERS:
            calls = _parsed(message.get("content"), "the tool call")
            if found and isinstance(found[-1], dict) and found[-1].get("role") == "assistant":
                found[-1] = {**found[-1], "tool_calls": [*(found[-1].get("tool_calls") or ()), *calls]}
            else:
                found.append({**message, "role": "assistant", "content": "", "tool_calls": calls})
        elif role in _RESULTS:
            found.append({**message, "role": "tool", "content": _result(message.get("content"))})
        elif role == "assistant" and (calls := message.get("tool_calls") or message.get("function_call")):
            found.append({**message, "function_call": None, "tool_calls": _parsed(calls, "the tool calls")})
        else:
            found.append(message)
    return found


def _parsed(given: Any, name: str) -> list[Any]:
    """The items of a list, or a lone item. Either may be JSON text."""
    try:
        value = parse_json(given, "it") if isinstance(given, str) else given
    except InputError as error:
        raise CellError(f"{name} {given!r:.60}", f", but {error}") from None
    return value if isinstance(value, list) else [value]


def _result(content: Any) -> Any:
    """A value that is neither text nor parts of text is learned as JSON."""
    is_of_parts = isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    )
    return content if content and is_of_parts else cell_text(content)


def tools_of(table: Table, row: Row, used: Sequence[Column]) -> list[Any]:
    """Those that a row offers beside its messages, which are in the `used` columns.

    They are looked for in each row's own record, since the table's first rows may have none.
    """
    if not any(column.holds_turns for column in used):
        return []
    record = row.stored
    if not isinstance(record, Mapping):
        record = dict(zip(table.names or (), row.cells, strict=False))
    unused = _COLUMNS - {column.key for column in used}
    cells = [cell for name, cell in record.items() if names.folded(str(name)) in unused]
    return [tool for cell in cells for tool in _as_tools(cell_text(cell).strip())]


def _as_tools(text: str) -> list[Any]:
    """There are none in a cell that has no object, such as a list of the tools' names."""
    if "{" not in text:
        return []
    items = as_list(text) or _parsed(text, "the tools")
    return [_without_nulls(item) for each in items for item in _parsed(each, "the tool")]


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls. A schema's own null stays."""
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if each is not None or key in ("default", "const")}
    return {key: _without_nulls(each) for key, each in kept.items()}


def _recognise(columns: Columns) -> set[str] | None:
    if not any(column.holds_turns for column in columns.values()):
        return None
    with_objects = {name for name in _COLUMNS & columns.keys() if "{" in "".join(columns[name].texts)}
    return with_objects | ({"parallel_tool_calls"} & columns.keys()) or None


TOOLS = ToolLayout("conversations with tools", _recognise, lambda record: [record])
