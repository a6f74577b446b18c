"""A conversation as sequences to learn from, in which each answer follows the ids that it would in a chat.

Answers share one sequence, unless the template changes a turn once another follows it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.chat import ChatLayout, Message

_SHORT = 5  # answers, up to which an excerpt of a conversation is no quicker to lay out than all of it


class Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]  # with its end token

    def after(self, ids: list[int]) -> "Exchange | None":
        """What it adds to these ids, if it begins with them."""
        if self.prompt[: len(ids)] != ids:
            return None
        return Exchange(self.prompt[len(ids) :], self.answer)


@dataclass
class Turns:
    """One sequence."""

    ids: list[int] = field(default_factory=list)
    is_learned: list[bool] = field(default_factory=list)  # for each id
    last_answer: int = 0  # its index among the messages
    has_excerpts: bool = False

    def add(self, exchange: Exchange, answer: int) -> None:
        self.ids += exchange.prompt + exchange.answer
        self.is_learned += [False] * len(exchange.prompt) + [True] * len(exchange.answer)
        self.last_answer = answer


def learned_answers(messages: Sequence[Message]) -> list[int]:
    """Their indices. An answer with a weight of 0 is only context for the later ones."""
    answers = (i for i in range(1, len(messages)) if messages[i]["role"] == "assistant")
    return [i for i in answers if messages[i].get("weight") != 0]


@dataclass(frozen=True)
class TurnEncoder:
    layout: ChatLayout
    ends: tuple[int, ...]  # any of these ends an answer
    most_ids: int  # in a sequence

    def encode(self, messages: Sequence[Message]) -> list[Turns]:
        """The sequences, up to the first answer that does not fit.

        To lay out the whole conversation for each answer takes quadratic time. So what an answer adds is
        found from a short excerpt, and each finished sequence is checked against the whole conversation.
        A template that fails the check, such as one that numbers its turns, goes the slow way.
        """
        sequences = self._sequences(messages, from_excerpts=True)
        if all(self._is_right(each, messages) for each in sequences if each.has_excerpts):
            return sequences
        return self._sequences(messages, from_excerpts=False)

    def _sequences(self, messages: Sequence[Message], from_excerpts: bool) -> list[Turns]:
        answers = learned_answers(messages)
        sequences: list[Turns] = []
        for number, answer in enumerate(answers):
            turns = sequences[-1] if sequences else Turns()
            added = None
            if from_excerpts and number >= _SHORT:
                added = self._from_excerpt(messages, answers, number)
                turns.has_excerpts |= added is not None
            if added is None:
                exchange = self._exchange(messages[: answer + 1])
                added = exchange.after(turns.ids)
                if added is None:
                    turns, added = Turns(), exchange
            if len(turns.ids) + len(added.prompt) + len(added.answer) > self.most_ids:
                break
            if not turns.ids:
                sequences.append(turns)
            turns.add(added, answer)
        return sequences

    def _from_excerpt(self, messages: Sequence[Message], answers: list[int], number: int) -> Exchange | None:
        """What an exchange adds to the one before it, when only the first exchange comes before those two."""
        earlier, previous, answer = answers[number - 2 : number + 1]
        before = [*messages[: answers[0] + 1], *messages[earlier + 1 : previous + 1]]
        try:
            known = self._exchange(before)
            exchange = self._exchange([*before, *messages[previous + 1 : answer + 1]])
        except InputError:  # the template may need a message that the excerpt lacks
            return None
        return exchange.after(known.prompt + known.answer)

    def _is_right(self, turns: Turns, messages: Sequence[Message]) -> bool:
        exchange = self._exchange(messages[: turns.last_answer + 1])
        return turns.ids == exchange.prompt + exchange.answer

    def _exchange(self, messages: Sequence[Message]) -> Exchange:
        """The last message as an answer, which stops at its first end token."""
        prompt, rest = self.layout.answered(messages)
        for count, token in enumerate(rest, 1):
            if token in self.ends:
                return Exchange(prompt, rest[:count])
        return Exchange(prompt, [*rest, self.ends[0]])
