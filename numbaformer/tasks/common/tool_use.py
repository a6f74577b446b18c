"""Answers that may call tools: the grammar that holds each call to its schema, and the calls' parser."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from numbaformer.errors import InputError
from numbaformer.inference.grammar import GrammarError, Lark
from numbaformer.inference.json_schema import json_rule
from numbaformer.inference.search import stream
from numbaformer.notices import warn_of, with_notices
from numbaformer.tasks.base import Engine
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.chat import Message, with_tools
from numbaformer.text.replies import CallParser, Delta, Reply, controls_in
from numbaformer.text.tools import ToolChoice, checked_choice, checked_tools

_TAG = re.compile(r"<[^>]+>|\[[^\]]+\]")  # such as <tool_call>


class ToolUse:
    """How a model is to call the tools of one request."""

    def __init__(self, task: ContinuingTask, choice: ToolChoice) -> None:
        self._calls, self._choice = task.chat_layout.tool_template.calls, choice
        self._controls = controls_in(task.tokenizer, self._calls)
        self._control = re.compile(f"({'|'.join(map(re.escape, self._controls)) or '(?!)'})")

    def parser(self) -> CallParser:
        """For one answer."""
        return CallParser(self._calls, [function["name"] for function in self._choice.functions])

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """These options of `requests`, with the grammar. A `schema` is for an answer that calls no tool."""
        if other := next((name for name in ("regex", "choices", "grammar") if name in options), None):
            raise InputError(f"{other} cannot be used with tools, though a schema can")
        others = {name: value for name, value in options.items() if name != "schema"}
        return {**others, "grammar": self._grammar(options.get("schema"))}

    def _grammar(self, schema: Any) -> Lark:
        calls, functions = self._calls, self._choice.functions
        rules = {f"arguments_{i}": self._arguments(each) for i, each in enumerate(functions)}
        rules["call"] = " | ".join(
            f"{self._literal(each['name'] + calls.middle)} arguments_{i}" for i, each in enumerate(functions)
        )
        rules["first"] = f"{self._literal(calls.opening)} call"
        is_parallel = self._choice.is_parallel and calls.between is not None
        more = f"({self._literal(calls.between or '')} call)*" if is_parallel else ""
        rules["start"] = f"first {more} {self._literal(calls.closing)}"
        if not self._choice.is_required:
            rules["start"] += " | answer"
            rules |= self._after_any_text() if schema is None else {"answer": json_rule(schema)}
        return Lark("\n".join(f"{name}: {rule}" for name, rule in rules.items()), "a tool call")

    def _after_any_text(self) -> dict[str, str]:
        """The rules of an answer that is free until it writes a trigger, which begins a call.

        The trigger is the format's opening tag. Without one, it is all that comes before the arguments.
        """
        opening, triggers, firsts = self._calls.opening.lstrip(), dict[str, str](), []
        tag = _TAG.match(opening)
        for i, function in enumerate(self._choice.functions):
            head = opening + function["name"] + self._calls.middle
            trigger = tag[0] if tag else head
            rule = triggers.setdefault(trigger, f"trigger_{i}")
            firsts.append(f"{rule} {self._literal(head.removeprefix(trigger))} arguments_{i}")
        rules = {"TEXT": r"/(?s:.*)/", "answer": "TEXT", "first": " | ".join(firsts)}
        for trigger, rule in triggers.items():
            if self._control.search(trigger):
                rules[rule] = f"TEXT {self._literal(trigger)}"
            else:  # a lazy rule ends at its first match
                rules[f"{rule}[lazy]"] = f"TEXT {self._literal(trigger)}"
        return rules

    def _arguments(self, function: Mapping[str, Any]) -> str:
        """An optional call to a tool that is not strict takes any object, if its schema is not supported."""
        parameters = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        try:
            return json_rule(parameters, f"the schema of the tool {function['name']}")
        except GrammarError:
            if self._choice.is_required or function.get("strict"):
                raise
            return json_rule({"type": "object"})

    def _literal(self, text: str) -> str:
        parts = filter(None, self._control.split(text))
        return " ".join(
            f"<[{self._controls[part]}]>" if part in self._controls else json.dumps(part, ensure_ascii=False)
            for part in parts
        )


def reply_with_tools(
    task: ContinuingTask, engine: Engine, messages: Sequence[Message], options: Mapping[str, Any]
) -> Iterator[Delta]:
    """The options are those of `requests`, and `tools`, `tool_choice` and `parallel_tool_calls`."""
    options = dict(options)
    tools, is_parallel = checked_tools(options.pop("tools")), options.pop("parallel_tool_calls", True)
    parser = None
    if choice := checked_choice(tools, options.pop("tool_choice", None), is_parallel):
        use = ToolUse(task, choice)
        messages, options, parser = with_tools(messages, tools), use.options(options), use.parser()
    [request] = task.requests([messages], [1], options)
    reply = Reply(task.tokenizer, task.detokenizer(request), options.get("stop"), parser)
    with closing(stream(engine, request)) as tokens:
        for token in tokens:
            yield from reply.add(token)
            if reply.is_stopped:
                break
    yield from reply.rest()
    warn_of([with_notices({}, task.notices(messages, request))], [1])
