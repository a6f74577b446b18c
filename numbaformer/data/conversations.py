"""Conversations: lists of messages, instruction records, or a table of prompts and answers."""

import logging
import re
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from numbaformer.data.columns import ANSWERS, PROMPTS, choose
from numbaformer.data.labels import as_list
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.survey import listed, open_table
from numbaformer.data.table import Table, all_rows
from numbaformer.errors import InputError
from numbaformer.text.chat import Message, checked_messages
from numbaformer.text.unicode import composed

log = logging.getLogger(__name__)

MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_CONTEXTS, _SYSTEMS = ("input", "context"), ("system", "system_prompt")


class IsConversationError(InputError):
    """The data holds answers to learn, and not running text."""


def read_conversations(
    data: Data, reading: Reading, report: LoadReport
) -> Iterator[tuple[list[Message], int]]:
    """Each that has an answer, up to its last one, with its line."""
    table, kept = open_table(data, reading), 0
    for line, given in _records(table, reading, report):
        report.rows += 1
        place = f"row {line} of {table.origin}"
        if not isinstance(given, list):
            raise InputError(f"{place} holds no list of messages")
        messages = checked_messages(list(map(_from_sharegpt, given)), place) if given else []
        answers = [i for i, each in enumerate(messages) if each["role"] == "assistant" and i]
        if not answers or not all(messages[i]["content"].strip() for i in answers):
            report.left_out["there is no answer"].append(line)
        elif not any(each["content"].strip() for each in messages[: answers[0]]):
            report.left_out["there is no prompt"].append(line)
        else:
            kept += 1
            yield (
                [{**each, "content": composed(each["content"])} for each in messages[: answers[-1] + 1]],
                line,
            )
    if not kept:
        raise InputError(f"no row of the {report.role} data has a prompt and an answer")


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or "from" not in message or "role" in message:
        return message
    role = str(message["from"]).casefold()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}


def _records(table: Table, reading: Reading, report: LoadReport) -> Iterator[tuple[int, Any]]:
    first = table.rows[0].stored
    if isinstance(first, list | tuple) and isinstance(first[0], Mapping):  # each row is itself the messages
        yield from ((row.number, list(row.stored or row.cells)) for row in all_rows(table))
        return
    header = reading.header if reading.header is not None or table.names else _has_header(table)
    names = [name.strip().casefold() for name in table.names or (table.rows[0].cells if header else ())]
    columns = listed(reading.columns) if reading.columns is not None else _find_columns(table, names)
    if columns is not None and len(columns) > 3:
        raise InputError("--columns takes MESSAGES, or PROMPT,ANSWER, or SYSTEM,PROMPT,ANSWER")
    choice = choose(table, len(columns) if columns else 2, columns, header)
    report.columns, used = choice.used, {name.casefold() for name in choice.used}
    for row, cells in choice.rows:
        others = {
            name: cell.strip() for name, cell in zip(names, row.cells, strict=False) if name not in used
        }
        others = others if reading.columns is None else {}
        system = cells[0] if len(cells) == 3 else next(filter(None, map(others.get, _SYSTEMS)), "")
        if len(cells) == 1:
            messages = as_list(cells[0]) if cells[0] else []
        else:
            prompt = "\n\n".join(filter(None, [cells[-2], *map(others.get, _CONTEXTS)]))
            history = as_list(others.get("history", "")) or []
            if not all(isinstance(each, list) and len(each) == 2 for each in history):
                raise InputError(f"row {row.number} of {table.origin} has a history that is no list of pairs")
            turns = [*history, (prompt, cells[-1])]
            messages = [
                {"role": r, "content": c}
                for t in turns
                for r, c in zip(("user", "assistant"), t, strict=True)
            ]
        yield row.number, messages and [{"role": "system", "content": system}] * bool(system) + messages


def _find_columns(table: Table, names: list[str]) -> list[str] | None:
    for row in table.rows[:100]:
        for index, cell in enumerate(row.cells):
            if MESSAGES.match(cell):
                return [str(index + 1)]
    prompts = [name for name in names if name in PROMPTS and name not in _CONTEXTS] or [
        n for n in names if n == "input"
    ]
    answers = [name for name in names if name in ANSWERS]
    return [prompts[0], answers[0]] if len(prompts) == len(answers) == 1 else None


def _has_header(table: Table) -> bool | None:
    """Usual names, or single words above columns of longer texts."""
    top, *body = table.rows[:200]
    names = {cell.strip().casefold() for cell in top.cells}
    if names & PROMPTS and names & ANSWERS:
        return True
    are_words = all(re.fullmatch(r"[\w.-]{0,20}", cell.strip(), re.ASCII) for cell in top.cells)
    if are_words and body and median(len("".join(row.cells)) for row in body) > 3 * len("".join(top.cells)):
        log.info(f"Took row {top.number} of {table.origin} as its header; --no-header keeps it.")
        return True
    return None
