"""Stop strings: a continuation ends just before the first of them that it completes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer


class Stops:
    def __init__(self, stop: str | Sequence[str] | None) -> None:
        given: Any = [] if stop is None else stop
        self.texts: list[str] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(text and isinstance(text, str) for text in self.texts):
            raise InputError(f"stop must be a text that is not empty, or a list of them, not {stop!r:.80}")
        self.is_reached, self._held = False, ""  # of the text that `add` is given
        # In tokens: at the worst, one for each byte.
        self._longest = max((len(text.encode(errors="replace")) for text in self.texts), default=0)

    def are_reached(self, tokenizer: Tokenizer, prompt: Sequence[int], written: list[int]) -> bool:
        """Whether the latest token completes one."""
        before, tail = written[: -self._longest - 1], written[-self._longest - 1 :]
        text = "".join(tokenizer.spell(tail, [*prompt, *before]))
        return any(stop in text for stop in self.texts)

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The text up to the first."""
        own = Stops(self.texts)
        for piece in pieces:
            if settled := own.add(piece):
                yield settled
            if own.is_reached:
                return
        if own.rest():
            yield own.rest()

    def add(self, piece: str) -> str:
        """The text that this settles. What may be the start of a stop is held back."""
        held = "" if self.is_reached else self._held + piece
        if places := [held.index(stop) for stop in self.texts if stop in held]:
            self.is_reached, self._held = True, ""
            return held[: min(places)]
        starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self.texts))
        settled = next(starts, len(held))
        self._held = held[settled:]
        return held[:settled]

    def rest(self) -> str:
        return self._held
