"""Stop strings: a continuation ends just before the first of them that it completes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer


class Stops:
    def __init__(self, stop: str | Sequence[str] | None) -> None:
        given: Any = stop if isinstance(stop, list | tuple) else [] if stop is None else [stop]
        self.texts: list[str] = list(given)
        if not all(text and isinstance(text, str) for text in self.texts):
            raise InputError(f"stop must be a text that is not empty, or a list of them, not {stop!r:.80}")
        # In tokens: at the worst, one for each byte.
        self._longest = max((len(text.encode(errors="replace")) for text in self.texts), default=0)

    def are_reached(self, tokenizer: Tokenizer, prompt: Sequence[int], written: list[int]) -> bool:
        """Whether the latest token completes one."""
        before, tail = written[: -self._longest - 1], written[-self._longest - 1 :]
        text = "".join(tokenizer.spell(tail, [*prompt, *before]))
        return any(stop in text for stop in self.texts)

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The text up to the first. What may be the start of one is held back until that is settled."""
        held = ""
        for piece in pieces:
            held += piece
            if places := [held.index(stop) for stop in self.texts if stop in held]:
                held = held[: min(places)]
                break
            starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self.texts))
            if settled := next(starts, len(held)):
                yield held[:settled]
                held = held[settled:]
        if held:
            yield held
