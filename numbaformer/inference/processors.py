"""Logits processors: plain functions that change the logits of a batch's rows before a token is chosen.

To add one, write a function here and list it in `logits_processors`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.guide import Guide
from numbaformer.inference.logits import Logits
from numbaformer.inference.sampling_parameters import SamplingParameters

_EXTREME_PENALTY = 1e12  # one beyond this, or its inverse, chooses as this does, and could overflow float32


class Progress(NamedTuple):
    """How far each row has come."""

    counts: Integers  # of its new tokens so far
    limits: Integers  # on that count
    texts: Callable[[], list[list[int]]]  # its prompt and those tokens, which take time to list
    sources: Callable[[], list[Any]]  # that of its request
    guides: Sequence[Guide] = ()  # under a grammar


Processor: TypeAlias = Callable[[Logits, Progress], None]


def logits_processors(
    sampling: SamplingParameters,
    ends: Sequence[int],
    constraints: Constraints,
    logit_bias: Mapping[int, float] | None = None,
    has_grammar: bool = False,
) -> list[Processor]:
    processors: list[Processor] = []
    if logit_bias:
        processors.append(partial(add_bias, np.array(list(logit_bias)), np.array(list(logit_bias.values()))))
    if sampling.repetition_penalty != 1:
        processors.append(partial(penalise_repetition, sampling.repetition_penalty))
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(partial(penalise_written, sampling.presence_penalty, sampling.frequency_penalty))
    if sampling.no_repeat_ngram_size:
        processors.append(partial(ban_repeated_ngrams, sampling.no_repeat_ngram_size))
    if constraints.banned:
        processors.append(partial(ban_sequences, constraints.banned))
    if constraints.banned_first:
        processors.append(partial(ban_first_tokens, constraints.banned_first))
    if sampling.min_new_tokens and ends:
        processors.append(partial(postpone_end, sampling.min_new_tokens, ends))
    if constraints.forced_first is not None:
        processors.append(partial(force_first_token, constraints.forced_first))
    if constraints.forced_last is not None:
        processors.append(partial(force_last_token, constraints.forced_last))
    if has_grammar:
        processors.append(follow_grammar)
    return processors


def follow_grammar(logits: Logits, progress: Progress) -> None:
    logits.restrict(progress.guides)


def add_bias(tokens: Integers, biases: NDArray[np.float64], logits: Logits, progress: Progress) -> None:
    values = logits.values()
    known = tokens < values.shape[1]  # a tokenizer may have more ids than its model
    values[:, tokens[known]] += biases[known]


def penalise_written(presence: float, frequency: float, logits: Logits, progress: Progress) -> None:
    for row, text, count in zip(logits.values(), progress.texts(), progress.counts, strict=True):
        tokens, times = np.unique(np.array(text[len(text) - count :], np.int64), return_counts=True)
        row[tokens] -= presence + frequency * times


def penalise_repetition(penalty: float, logits: Logits, progress: Progress) -> None:
    penalty = min(max(penalty, 1 / _EXTREME_PENALTY), _EXTREME_PENALTY)
    for row, text in zip(logits.values(), progress.texts(), strict=True):
        seen = np.array(text)
        repeated = row[seen]
        row[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)


def ban_repeated_ngrams(size: int, logits: Logits, progress: Progress) -> None:
    banned = []
    for text in progress.texts():
        starts = len(text) + 1 - size  # of the n-grams that the text has
        tail = text[starts:]
        banned.append(list({text[i + size - 1] for i in range(starts) if text[i : i + size - 1] == tail}))
    logits.ban(banned)


def ban_sequences(sequences: Sequence[Sequence[int]], logits: Logits, progress: Progress) -> None:
    """The last token of each may not follow the others."""
    banned = []
    for text in progress.texts():
        banned.append([ids[-1] for ids in sequences if text[len(text) + 1 - len(ids) :] == list(ids[:-1])])
    logits.ban(banned)


def ban_first_tokens(tokens: Sequence[int], logits: Logits, progress: Progress) -> None:
    if not progress.counts.all():
        logits.ban([() if count else tokens for count in progress.counts])


def postpone_end(min_new_tokens: int, ends: Sequence[int], logits: Logits, progress: Progress) -> None:
    is_early = progress.counts < min_new_tokens
    if is_early.any():
        logits.withhold(is_early, ends)


def force_first_token(token: int, logits: Logits, progress: Progress) -> None:
    """Only after a prefix of one token, which is a translator's start token."""
    if not progress.counts.all():
        logits.force(np.array([len(text) == 1 for text in progress.texts()]), token)


def force_last_token(token: int, logits: Logits, progress: Progress) -> None:
    logits.force(progress.counts + 1 == progress.limits, token)
