"""From an answer's tokens to its content and its tool calls, piece by piece, as OpenAI's deltas."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbaformer.text.stops import Stops
from numbaformer.text.tokenizer import Detokenizer, Tokenizer
from numbaformer.text.tool_templates import CallFormat
from numbaformer.text.tools import new_call_id

Delta = dict[str, Any]  # {"content": TEXT}, or {"tool_calls": [the start or a further piece of a call]}


class CallParser:
    """Finds calls in a text as it is written. A grammar ensures that a call, once begun, is well formed."""

    def __init__(self, calls: CallFormat, names: Sequence[str]) -> None:
        self.calls, self._names = calls, names
        self.count = 0  # of the calls that have begun
        self._head = self._pattern(r"\s{0,4}", calls.opening.lstrip())
        self._held = ""  # what may be the start of a call
        self._arguments: _JsonObject | None = None

    def add(self, piece: str) -> Iterator[Delta]:
        self._held += piece
        while self._held:
            if self._arguments:
                yield self._read_arguments(self._arguments)
                continue
            found = self._head.search(self._held, partial=True)
            start = found.start() if found else len(self._held)
            if start and not self.count:
                yield {"content": self._held[:start]}
            if not found or found.partial:
                self._held = self._held[start:]
                return
            self._held = self._held[found.end() :]
            yield self._begin(found[1])

    def rest(self) -> str:
        """Content that was held back. After a call, there is only what closes it."""
        return "" if self.count else self._held

    def _pattern(self, space: str, before: str) -> Any:
        import regex

        names = "|".join(map(regex.escape, self._names))
        return regex.compile(f"{space}{regex.escape(before)}({names}){regex.escape(self.calls.middle)}")

    def _begin(self, name: str) -> Delta:
        if not self.count and self.calls.between is not None:
            self._head = self._pattern("", self.calls.between)
        self._arguments = _JsonObject()
        self.count += 1
        call = {"index": self.count - 1, "id": new_call_id(), "type": "function"}
        return {"tool_calls": [{**call, "function": {"name": name, "arguments": ""}}]}

    def _read_arguments(self, arguments: "_JsonObject") -> Delta:
        end = arguments.find_end(self._held)
        own = self._held[:end]
        self._held = self._held[len(own) :]
        if end is not None:
            self._arguments = None
        return {"tool_calls": [{"index": self.count - 1, "function": {"arguments": own}}]}


class _JsonObject:
    """Follows one through the pieces of its text."""

    def __init__(self) -> None:
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def find_end(self, piece: str) -> int | None:
        for end, character in enumerate(piece, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == "\\":
                self._is_escaped = True
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif character in "{}" and not self._is_in_string:
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return end
        return None


class Reply:
    """One answer. Its stop strings apply to its content, and never cut a call."""

    def __init__(
        self, tokenizer: Tokenizer, pieces: Detokenizer, stop: Any, parser: CallParser | None
    ) -> None:
        self._pieces, self._stops, self._parser = pieces, Stops(stop), parser
        # A detokenizer leaves control tokens out, but a stop or the format of calls may need some.
        needed = [*self._stops.texts, *(parser.calls if parser else ())]
        self._controls = {i: name for name, i in controls_in(tokenizer, needed).items()}
        self.characters = 0  # that its tokens have spelled

    @property
    def is_stopped(self) -> bool:
        return self._stops.is_reached

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.count and not self.is_stopped)

    def add(self, token: int) -> list[Delta]:
        return self._deltas(self._pieces.add(token) + self._controls.get(token, ""))

    def rest(self) -> list[Delta]:
        """What was held back, once there are no more tokens."""
        deltas = self._deltas(self._pieces.rest())
        held = self._stops.add(self._parser.rest() if self._parser else "") + self._stops.rest()
        return deltas + _content(held)

    def _deltas(self, piece: str) -> list[Delta]:
        self.characters += len(piece)
        deltas = []
        for delta in self._parser.add(piece) if self._parser else _content(piece):
            if "content" in delta:
                deltas += _content(self._stops.add(delta["content"]))
            elif not self.is_stopped:
                deltas.append(delta)
        return deltas


def controls_in(tokenizer: Tokenizer, texts: Iterable[str | None]) -> dict[str, int]:
    """The control tokens that these texts spell, and their ids."""
    if not (joined := "\n".join(filter(None, texts))):
        return {}
    return {name: index for name, index in tokenizer.special_tokens.items() if name in joined}


def _content(text: str) -> list[Delta]:
    return [{"content": text}] if text else []


def whole_message(deltas: Iterable[Delta]) -> dict[str, Any]:
    """The assistant's message that these add up to. One that only calls tools has None as its content."""
    content, calls = "", list[dict[str, Any]]()
    for delta in deltas:
        content += delta.get("content", "")
        for part in delta.get("tool_calls", ()):
            if "id" in part:
                calls.append({"id": part["id"], "type": "function", "function": dict(part["function"])})
            else:
                calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    if not calls:
        return {"role": "assistant", "content": content}
    return {"role": "assistant", "content": content or None, "tool_calls": calls}
