"""Sampling parameters: the options of greedy search, sampling and beam search."""

import math
import sys
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.errors import InputError
from numbaformer.options import FLAG, POSITIVE, Options, Rule, one_of, option, whole

MOST_BEAMS = 1000
_MOST_TOKENS = 1_000_000_000  # which is as good as no limit
_STRONGEST_PENALTY = 1e6  # beyond it, length decides all the same, and would drown the log-probabilities
_PENALTY = Rule(float, "from -2 to 2", lambda value: -2 <= value <= 2)


@dataclass(frozen=True)
class SamplingParameters(Options):
    """How the next token is chosen: greedily by default, by sampling when `temperature` is above 0.

    With several `beams`, the winner has the highest `log_prob / length ** length_penalty`, where the
    length counts the new tokens and the end token. Sampling divides the logits by `temperature`, keeps
    the `top_k` likeliest tokens, of those the fewest whose probability reaches `top_p`, and of those the ones
    that are at least `min_p` times as likely as the first. Before that, the logit of a token that the text
    already has is divided by `repetition_penalty`, or multiplied if negative. One that is among the new
    tokens also loses `presence_penalty`, and `frequency_penalty` for each time that it is there.
    """

    beams: int = option(whole(1, MOST_BEAMS), 1, "The width of beam search. [default: 1, which is greedy]")
    length_penalty: float = option(
        Rule(float, "a finite number", math.isfinite), 1.0, "Beams rank by log-probability / length^X."
    )
    temperature: float = option(
        Rule(float, "a finite number of 0 or more", lambda value: 0 <= value < math.inf),
        0.0,
        "Sample, if above 0. [default: 0, or a checkpoint's]",
    )
    top_k: int | None = option(whole(1), None, "Sample among the N likeliest tokens. [default: all]")
    top_p: float = option(
        Rule(float, "above 0 and at most 1", lambda value: 0 < value <= 1),
        1.0,
        "Sample among the likeliest tokens whose probabilities add up to X.",
    )
    min_new_tokens: int = option(whole(0, _MOST_TOKENS), 0, "The fewest tokens to write.")
    seed: int = option(whole(0), 0, "Fixes the samples.")
    repetition_penalty: float = option(POSITIVE, 1.0, "Above 1, make tokens that the text has less likely.")
    no_repeat_ngram_size: int = option(whole(0), 0, "Never write the same N tokens in a row twice; 0 is off.")
    early_stopping: str | None = option(
        one_of("enough", "unpromising", "never"),
        None,
        "Keep the beam full and stop it as transformers does. [default: a checkpoint's, or a narrowing beam]",
        "enough|unpromising|never",
    )
    speculate: bool = option(FLAG, True, "Use speculative decoding where it helps. [default: on]")
    min_p: float = option(
        Rule(float, "from 0 to 1", lambda value: 0 <= value <= 1),
        0.0,
        "Sample among the tokens that are at least X times as likely as the likeliest.",
    )
    presence_penalty: float = option(_PENALTY, 0.0, "Take X from the logit of each token that is written.")
    frequency_penalty: float = option(_PENALTY, 0.0, "Take X from it for each time that it is written.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature > 0 and self.beams > 1:
            raise InputError("beam search does not sample: give beams or a temperature, not both")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1 or self.min_p > 0):
            raise InputError("top_k, top_p and min_p apply to sampling: give a temperature above 0 as well")

    @property
    def may_speculate(self) -> bool:
        if self.presence_penalty or self.frequency_penalty:
            return False
        return self.speculate and (self.beams, self.temperature, self.repetition_penalty) == (1, 0, 1)

    @property
    def bounded_length_penalty(self) -> float:
        return float(min(max(self.length_penalty, -_STRONGEST_PENALTY), _STRONGEST_PENALTY))

    def checked_limit(self, max_new_tokens: object) -> int | None:
        if max_new_tokens is None:
            return None
        if not isinstance(max_new_tokens, Integral) or int(max_new_tokens) < max(1, self.min_new_tokens):
            raise InputError(f"max_new_tokens must be at least 1 and min_new_tokens, not {max_new_tokens}")
        return min(int(max_new_tokens), _MOST_TOKENS)

    def beam_score(self, log_probs: ArrayLike, lengths: ArrayLike) -> Any:
        """It ranks as `log_prob / length ** length_penalty` does. Logarithms keep it from overflowing."""
        losses = np.maximum(np.negative(log_probs), sys.float_info.min)
        return self.bounded_length_penalty * np.log(lengths) - np.log(losses)


GREEDY = SamplingParameters()
