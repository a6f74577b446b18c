"""Conversations: lists of messages, or a prompt and its answer, each a text or some messages."""

from collections.abc import Iterator
from typing import Any

from numbaformer.data import doubts
from numbaformer.data.columns import Column, as_turns
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import alpaca, messages, tool_calls
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved, resolve
from numbaformer.data.roles import SOURCE, TARGET, Role, Schema, Shape, as_json, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table
from numbaformer.data.table import Cell, CellError, Row, Table, all_rows, tabulate
from numbaformer.errors import InputError
from numbaformer.tasks.schemas.pairs import LAYOUTS
from numbaformer.text.chat import checked_messages, with_tools
from numbaformer.text.tools import checked_tools
from numbaformer.text.unicode import composed

Messages = list[dict[str, Any]]


def _text_or_turns(cell: Cell) -> Any:
    return messages.as_messages(turns) if (turns := as_turns(cell)) else as_json(cell)


def _turns(cell: Cell) -> list[Any]:
    given = cell.strip() if isinstance(cell, str) else cell
    if (turns := as_list(given or [])) is None:
        raise CellError("no list of messages")
    return messages.as_messages(turns)


def _find_turns(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.holds_turns]


_WHOLE = "messages|conversations?"
_SYSTEM = Role("system", ("system( prompt| message)?",), suits=never)
_CONVERSATION = Role("messages", (_WHOLE,), _turns, _find_turns, never)
_PROMPT = SOURCE._replace(called=(*SOURCE.called, _WHOLE), read=_text_or_turns)
_ANSWER = TARGET._replace(read=_text_or_turns)
_SCHEMA = Schema(
    [
        Shape((_PROMPT, _ANSWER), doubts.OF_ANSWERS, takes_first=True),
        Shape((_SYSTEM, _PROMPT, _ANSWER), doubts.OF_ANSWERS),
        Shape((_CONVERSATION,), doubts.OF_ANSWERS),
        Shape((_SYSTEM, _CONVERSATION), doubts.OF_ANSWERS),
    ],
    "MESSAGES or PROMPT,ANSWER or SYSTEM,PROMPT,ANSWER",
    (*LAYOUTS, alpaca.HISTORY, messages.REPEATED_PROMPT, tool_calls.TOOLS),
)


@each_table
def read_conversations(data: Data, reading: Reading, report: LoadReport) -> Iterator[tuple[Messages, int]]:
    """Each up to its last answer to learn, with its line. An answer with a `weight` of 0 is only context."""
    table, kept = _as_records(one_table(data, reading)), 0
    resolved = resolve(table, _SCHEMA, reading, report)
    roles = [role.name for role in resolved.binding.shape.roles]
    for row, values in resolved.rows:
        report.rows += 1
        given = _joined(**dict(zip(roles, values, strict=True)))
        found = _checked(given, resolved, row) if given else []
        answers = [i for i, each in enumerate(found) if each["role"] == "assistant" and i]
        learned = [i for i in answers if given[i].get("weight", 1)]
        if not answers or not all(found[i]["content"].strip() or "tool_calls" in found[i] for i in learned):
            report.left_out["there is no answer"].append(row.number)
        elif not any(each["content"].strip() for each in found[: answers[0]]):
            report.left_out["there is no prompt"].append(row.number)
        elif not learned:
            report.left_out["no answer of it is to be learned"].append(row.number)
        else:
            kept += 1
            for message in found:
                message.pop("weight", None)
                message["content"] = composed(message["content"])
            for i in set(answers).difference(learned):
                found[i]["weight"] = 0
                report.parts_left_out["answer(s)", "they are only context"] += 1
            yield found[: learned[-1] + 1], row.number
    if not kept:
        raise InputError(f"no row of the {report.role} data has a prompt and an answer")


def _checked(given: list[Any], resolved: Resolved, row: Row) -> Messages:
    origin = resolved.table.origin
    try:
        tools = tool_calls.tools_of(resolved.table, row, resolved.binding.used)
    except CellError as error:
        raise error.at(row, origin) from None
    place = f"row {row.number} of {origin}"
    return with_tools(checked_messages(given, place), checked_tools(tools, place))


def _as_records(table: Table) -> Table:
    """A row may itself be the list of messages."""
    if table.names or not table.rows or not as_turns(table.rows[0].cells):
        return table
    return tabulate(table.origin, ((row.number, {"messages": row.cells}) for row in all_rows(table)))


def _joined(system: str = "", messages: Any = None, text: Any = None, target: Any = None) -> list[Any]:
    if messages is None:
        prompt = [{"role": "user", "content": text}] if isinstance(text, str) else text
        answer = [{"role": "assistant", "content": target}] if isinstance(target, str) else target
        asked = [each.get("content") for each in answer if each.get("role") == "user"]
        if prompt[-1].get("content") in asked:
            prompt = []  # the answer is the whole conversation
        messages = [{"weight": 0, **each} for each in prompt] + answer
    has_own_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    if system and messages and not (has_own_system and messages[0].get("content") == system):
        return [{"role": "system", "content": system}, *messages]
    return list(messages)
