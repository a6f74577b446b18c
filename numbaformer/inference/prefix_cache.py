"""The prefix cache: recent prompts stay in the KV cache, so that a later one can start where they end.

Its clients must not learn each other's prompts, and what is reused shows in a request's usage and in its
time. If any common prefix were reused, a client could read another's prompt by guessing a token at a time.
So a prompt is reused only whole, or up to a boundary between its own messages.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from numbaformer.core.kv_cache import KVCache
from numbaformer.core.shared_prefix import count_shared
from numbaformer.errors import InputError
from numbaformer.text.chat import Message


class _Kept(NamedTuple):
    prompt: list[int]
    boundaries: frozenset[int]  # between its messages. A raw prompt has none
    sequence: int  # in the KV cache

    def count_known(self, prompt: list[int]) -> int:
        """How many of its first tokens this prompt may reuse, and get just the bits that a prefill would.

        A token that is fed by itself takes another attention kernel, which rounds differently. So at least
        two are left to prefill, and what was generated after a prompt is never kept.
        """
        if len(self.prompt) == 1:
            return 0
        shared = count_shared([self.prompt, prompt])
        known = max((end for end in (*self.boundaries, len(self.prompt)) if end <= shared), default=0)
        return min(known, max(0, len(prompt) - 2))

    def is_outgrown_by(self, prompt: list[int]) -> bool:
        """A raw prompt may be a guess at the start of another's, which its eviction would confirm."""
        if self.boundaries:
            return prompt[: len(self.prompt)] == self.prompt
        return prompt == self.prompt


class PrefixCache:
    """Its prompts hold at most `budget` tokens."""

    _most_prompts = 16

    def __init__(self, cache: KVCache, budget: int) -> None:
        self._cache, self._budget = cache, budget
        self._kept: list[_Kept] = []  # the latest first

    def __len__(self) -> int:
        return len(self._kept)

    def start(self, prompt: list[int]) -> tuple[int, int]:
        """A new sequence in the KV cache, and how many of the prompt's tokens it holds already."""
        reused, parent = max(
            ((kept.count_known(prompt), kept.sequence) for kept in self._kept), default=(0, 0)
        )
        [sequence] = self._cache.fork([parent]) if reused else self._cache.admit(1)
        self._cache.truncate([sequence], [reused])
        return int(sequence), reused

    def keep(self, prompt: list[int], boundaries: Sequence[int], sequence: int) -> None:
        """Keep a fork of a sequence that holds just this prompt. The fork shares that sequence's slots."""
        # A conversation's turn replaces the turn before it, and takes over its boundaries.
        ends, others = set(boundaries), []
        for earlier in self._kept:
            if earlier.is_outgrown_by(prompt):
                ends |= earlier.boundaries
                self._cache.free([earlier.sequence])
            else:
                others.append(earlier)

        [fork] = self._cache.fork([sequence])
        self._kept, tokens = [], 0
        for kept in (_Kept(prompt, frozenset(ends), fork), *others):
            if len(self._kept) < self._most_prompts and tokens + len(kept.prompt) <= self._budget:
                self._kept.append(kept)
                tokens += len(kept.prompt)
            else:
                self._cache.free([kept.sequence])


class LastPrompt(PrefixCache):
    """For a single user, who has no secrets from themselves: any prefix of the last prompt is reused."""

    _most_prompts = 1

    def keep(self, prompt: list[int], boundaries: Sequence[int], sequence: int) -> None:
        super().keep(prompt, range(len(prompt)), sequence)


def message_boundaries(
    messages: Sequence[Message], prompt: list[int], encode: Callable[[list[Message]], list[int]]
) -> list[int]:
    """Where the system message ends in a chat's prompt, and where its last message starts and ends.

    A template may lay messages out in any way. So the chat is encoded again with other text after the
    boundary, which lies where those prompts first differ.
    """
    system = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    boundaries = []
    for count in {system, len(messages) - 1, len(messages)}:
        roles = [each["role"] for each in messages[count:]] or ["assistant", "user"]
        with suppress(InputError):  # the template does not allow a further turn
            first, second = (
                encode([*messages[:count], *({"role": role, "content": text} for role in roles)])
                for text in ("a", "1")
            )
            boundaries.append(count_shared([first, second, prompt]))
    return boundaries
