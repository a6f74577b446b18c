"""Tokens that a checkpoint bans or forces."""

from collections.abc import Sequence
from typing import NamedTuple

from numbaformer.errors import InputError


class Constraints(NamedTuple):
    banned: Sequence[Sequence[int]] = ()  # the last token of each may not follow the others
    banned_first: Sequence[int] = ()
    forced_first: int | None = None  # after a prefix of one token
    forced_last: int | None = None  # at the limit
    renormalise: bool = False  # whether beam search gives a banned token's probability to the others

    @property
    def always_banned(self) -> list[int]:
        return [ids[0] for ids in self.banned if len(ids) == 1]

    def check(self, vocab_size: int) -> None:
        forced = [each for each in (self.forced_first, self.forced_last) if each is not None]
        for token in (*(each for ids in self.banned for each in ids), *self.banned_first, *forced):
            if not isinstance(token, int) or not 0 <= token < vocab_size:
                raise InputError(f"the banned or forced token {token!r:.40} is not an id below {vocab_size}")


NONE = Constraints()
