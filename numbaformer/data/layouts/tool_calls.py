"""A conversation's tools and calls, as OpenAI's fine-tuning files, LLaMA-Factory and ms-swift write them."""

from collections.abc import Mapping
from typing import Any

from numbaformer.data.labels import as_list
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Row, Table, cell_text
from numbaformer.errors import InputError
from numbaformer.files import parse_json

_COLUMNS = "tools", "functions"
_CALLERS = "function_call", "tool_call"  # roles whose content is a call, or a list of them
_RESULTS = "tool", "function", "observation", "tool_response", "ipython"


def with_tool_calls(messages: list[Any]) -> list[Any]:
    """Every call is among an assistant's `tool_calls`, and every result has the role `tool`."""
    found: list[Any] = []
    for message in messages:
        role = message.get("role") if isinstance(message, Mapping) else None
        if role in _CALLERS:
            calls = _calls(message.get("content"))
            if found and isinstance(found[-1], dict) and found[-1].get("role") == "assistant":
                found[-1] = {**found[-1], "tool_calls": [*(found[-1].get("tool_calls") or ()), *calls]}
            else:
                found.append({**message, "role": "assistant", "content": "", "tool_calls": calls})
        elif role in _RESULTS:
            found.append({**message, "role": "tool", "content": _result(message.get("content"))})
        elif role == "assistant" and (calls := message.get("tool_calls") or message.get("function_call")):
            found.append({**message, "function_call": None, "tool_calls": _calls(calls)})
        else:
            found.append(message)
    return found


def _calls(given: Any) -> list[Any]:
    try:
        calls = parse_json(given, "it") if isinstance(given, str) else given
    except InputError as error:
        raise CellError(f"the tool call {given!r:.60}", f", but {error}") from None
    return calls if isinstance(calls, list) else [calls]


def _result(content: Any) -> Any:
    """A value that is neither text nor parts of text is learned as JSON."""
    is_of_parts = isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    )
    return content if content and is_of_parts else cell_text(content)


def tools_of(table: Table, row: Row) -> list[Any]:
    """Those that a row offers. They are looked for in every row, since the first ones may have none."""
    record = (
        row.stored
        if isinstance(row.stored, Mapping)
        else dict(zip(table.names or (), row.cells, strict=False))
    )
    for name, cell in record.items():
        if str(name).strip().casefold() in _COLUMNS and (tools := _as_tools(cell)):
            return tools
    return []


def _as_tools(cell: Any) -> list[Any]:
    """No tools, if the cell holds something else, such as the names of a carpenter's."""
    if not (text := cell_text(cell).strip()).startswith(("[", "{")) or "{" not in text:
        return []
    try:
        items = [parse_json(text, "it")] if text.startswith("{") else as_list(text)
        if items is None:
            items = parse_json(text, "it")
        items = [parse_json(item, "it") if isinstance(item, str) else item for item in items]
    except InputError as error:
        raise CellError(f"the tools {text:.60}", f", but {error}") from None
    return list(map(_without_nulls, items))


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls. A schema's own null stays."""
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if each is not None or key in ("default", "const")}
    return {key: _without_nulls(each) for key, each in kept.items()}


def _recognise(columns: Columns) -> set[str] | None:
    read = {name for name in _COLUMNS if name in columns and "{" in "".join(columns[name].texts)}
    return read | ({"parallel_tool_calls"} & columns.keys()) or None


TOOLS = ToolLayout("conversations with tools", _recognise, lambda record: [record])
