"""One answer's way through a grammar: which tokens may come next, and which ones must."""

import codecs
import copy
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.grammar import Grammar, GrammarError
from numbaformer.text.tokenizer import Detokenizer

_MOST_FORCED = 128  # tokens in one pass, which then stalls other answers no more than a chunk of a prompt
_SHOWN = 40  # bytes of the answer, in a message


class Guide:
    """Any of the `ends` may follow a text that matches the grammar."""

    def __init__(self, grammar: Grammar, ends: Sequence[int]) -> None:
        self._grammar, self._ends, self._matcher = grammar, ends, grammar.matcher()
        self._pieces = grammar.token_bytes
        self._latest = b""  # the end of the answer so far

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def is_complete(self) -> bool:
        """Whether the text matches the grammar, and nothing can be added to it."""
        return bool(self._matcher.is_stopped() and self._matcher.is_accepting())

    def allows(self, token: int) -> bool:
        """For one token this is far quicker than `mask`."""
        if token in self._ends:
            return bool(self._matcher.is_accepting())
        return token < len(self._pieces) and self._matcher.validate_tokens([token]) == 1

    def mask(self, vocab_size: int) -> NDArray[np.bool_]:
        """Whether each token may come next. A model may have more ids than its tokenizer."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        allowed[len(self._pieces) :] = False
        allowed[[end for end in self._ends if end < vocab_size]] = self._matcher.is_accepting()
        if not allowed.any():
            raise self._dead_end()
        return allowed

    def advance(self, token: int) -> None:
        """A token with no text, which a checkpoint may force, leaves the grammar where it is."""
        if token in self._ends or not (self._pieces[token] or self.allows(token)):
            return
        if not self._matcher.consume_token(token):
            raise self._dead_end()
        self._latest = (self._latest + self._pieces[token])[-_SHOWN:]

    def forced(self) -> list[int]:
        """The next tokens, where the grammar leaves no choice. They end where a longer token might begin."""
        return list(self._matcher.compute_ff_tokens()[:_MOST_FORCED])

    def _dead_end(self) -> GrammarError:
        name, error = self._grammar.lark.name, self._matcher.get_error()
        if error and "NoExtension" not in error and "doesn't satisfy" not in error:
            reason = re.split(r"; | \(|\n", error)[0]  # the rest is advice for the author of a Lark grammar
            return GrammarError(f"{name} is too complex to follow: {reason}")
        written = self._latest.decode(errors="ignore")
        place = f"after {written!r}" if written.strip() else "first"
        return GrammarError(f"this model's vocabulary cannot write what {name} needs {place}")


class GuidedDetokenizer(Detokenizer):
    """The very text that the grammar matched, where a tokenizer's own decoder might tidy the spaces."""

    def __init__(self, grammar: Grammar) -> None:
        self._pieces, self._may_drop_space = grammar.token_bytes, grammar.lark.drops_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    def add(self, token: int) -> str:
        """Nothing, until its characters are whole."""
        piece = self._pieces[token]
        if piece and self._may_drop_space:
            piece, self._may_drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def rest(self) -> str:
        return ""
