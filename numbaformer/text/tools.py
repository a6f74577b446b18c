"""Tools and their calls in OpenAI's shapes, checked and turned into what chat templates expect."""

import inspect
import json
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.files import parse_json
from numbaformer.text.unicode import check_characters

Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
Call = dict[str, Any]  # {"id", "type": "function", "function": {"name", "arguments"}}

_NAME = re.compile(r'[^"\\<>\x00-\x1f]{1,128}')  # templates put it between quotes without escaping it
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'


class ToolChoice(NamedTuple):
    """What an answer may do with the tools that its prompt shows."""

    functions: list[dict[str, Any]]  # those that it may call
    is_required: bool
    is_parallel: bool  # whether it may make several calls


def checked_tools(tools: Any, place: str = "tools") -> list[Tool]:
    """Each may also be just the inner `function`, or a Python function with annotations."""
    if not isinstance(tools, list | tuple):
        raise InputError(f"{place} must be a list of functions, not {tools!r:.60}")
    found = [_tool(each, f"tool {number} of {place}") for number, each in enumerate(tools, 1)]
    seen = set[str]()
    for name in (tool["function"]["name"] for tool in found):
        if name in seen:
            raise InputError(f"{place} has two tools called {name}")
        seen.add(name)
    return found


def _tool(tool: Any, where: str) -> Tool:
    function = _function(_described(tool, where) if callable(tool) else tool, where)
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InputError(f"the parameters of {where} must be the JSON Schema of an object")
    if not isinstance(function.get("description", ""), str):
        raise InputError(f"the description of {where} must be text")
    return {"type": "function", "function": function}


def _described(function: Any, where: str) -> dict[str, Any]:
    try:
        from pydantic import TypeAdapter

        parameters = TypeAdapter(function).json_schema()
    except Exception as error:  # pydantic is missing, or has no schema for an annotation
        raise InputError(f"pydantic cannot describe {where}, so give it as a dict: {error}") from None
    name, description = getattr(function, "__name__", None), inspect.cleandoc(function.__doc__ or "")
    return {"name": name, "description": description, "parameters": parameters}


def checked_calls(calls: Any, place: str) -> list[Call]:
    """Their `arguments` become objects, which is how templates take them."""
    if not isinstance(calls, list | tuple):
        raise InputError(f"the tool_calls of {place} must be a list, not {calls!r:.60}")
    return [_call(each, f"call {number} of {place}") for number, each in enumerate(calls, 1)]


def _call(call: Any, where: str) -> Call:
    function = _function(call, where)
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _plain(parse_json(arguments or "{}", f"the arguments of {where}"), where)
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of {where} must be a JSON object, not {arguments!r:.60}")
    named = _plain({"id": call["id"]}, where) if isinstance(call.get("id"), str) else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(given: Any, where: str) -> dict[str, Any]:
    """That of a tool or of a call, without its fields that are null."""
    if isinstance(given, Mapping) and given.get("type") not in ("function", None):
        raise InputError(f"{where} has the type {given['type']!r:.40}, but only function is supported")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"{where} needs a function with a name of up to 128 characters, and no quotes or angle brackets "
            f"in it, but is {given!r:.80}"
        )
    kept = {key: value for key, value in function.items() if value is not None and key != "type"}
    return dict(_plain(kept, where))


def _plain(value: Any, where: str) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} must hold only what JSON can: {error}") from None
    check_characters(text, where)
    return json.loads(text)


def checked_choice(tools: list[Tool], tool_choice: Any, is_parallel: bool = True) -> ToolChoice | None:
    """From OpenAI's `tool_choice`. None if no tool may be called."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}

    def named(choice: Any) -> dict[str, Any]:
        if (name := _function(choice, "tool_choice")["name"]) not in functions:
            raise InputError(f"tool_choice names {name}, which is not among the tools")
        return dict(functions[name])

    match tool_choice:
        case "none":
            return None
        case None | "auto" | "required" as mode:
            allowed = list(functions.values())
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
            allowed = list({each["name"]: each for each in map(named, some)}.values())
        case {"type": "function"}:
            return ToolChoice([named(tool_choice)], is_required=True, is_parallel=False)
        case _:
            raise InputError(f"tool_choice must be {_CHOICES}, not {tool_choice!r:.60}")
    if mode == "required" and not allowed:
        raise InputError("tool_choice requires a call, but there are no tools")
    return ToolChoice(allowed, mode == "required", is_parallel) if allowed else None


def new_call_id() -> str:
    """Some templates take only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
