"""A request: one prompt to continue, with all that has become of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from numbaformer.inference.constraints import NONE, Constraints
from numbaformer.inference.grammar import Grammar
from numbaformer.inference.guide import Guide
from numbaformer.inference.processors import Processor, logits_processors
from numbaformer.inference.protocol import Source
from numbaformer.inference.sampling_parameters import GREEDY, SamplingParameters


@dataclass(frozen=True, eq=False)
class Rules:
    """How tokens are chosen. Requests that share one of these objects have their tokens chosen together."""

    sampling: SamplingParameters = GREEDY
    ends: tuple[int, ...] = ()  # any of these tokens ends a text
    constraints: Constraints = NONE
    grammar: Grammar | None = None
    logit_bias: Mapping[int, float] | None = None  # by token
    logprobs: int | None = None  # how many alternatives to note with each token's log-probability

    @cached_property
    def processors(self) -> list[Processor]:
        has_grammar = self.grammar is not None
        return logits_processors(self.sampling, self.ends, self.constraints, self.logit_bias, has_grammar)

    def guide(self) -> Guide | None:
        """For a new answer."""
        return Guide(self.grammar, self.ends) if self.grammar else None


class TokenLogProbs(NamedTuple):
    """After the logits processors, and before any temperature."""

    token: int
    log_prob: float
    top: list[tuple[int, float]]  # the likeliest tokens that were allowed


@dataclass(eq=False, slots=True)
class Request:
    prompt: list[int]  # for a translator, the start token
    limit: int  # on its new tokens, counting an end token
    rules: Rules
    source: Source | None = None  # for a translator's encoder
    key: int = 0  # which, with the seed, fixes its random numbers
    stop: Callable[[list[int]], bool] | None = None  # whether it ends with these new tokens
    boundaries: Sequence[int] = ()  # between a chat's messages, up to which others may reuse the prompt
    is_cancelled: bool = False  # any thread may set it

    # Its result.
    tokens: list[int] = field(default_factory=list)  # the new ones, with any end token
    log_prob: float = 0.0  # of all those tokens
    logprobs: list[TokenLogProbs] = field(default_factory=list)  # of each, if its rules ask for them
    finish_reason: Literal["end", "stop", "length", "cancelled", "error"] | None = None
    error: Exception | None = None
    reused: int = 0  # tokens of the prompt that the prefix cache held already

    # Its state while it runs.
    sequence: int = -1  # its number in the runner's KV cache
    prefilled: int = 0  # tokens of the context
    forgotten: int = 0  # first tokens, which have slid out of the context
    generator: np.random.Generator | None = None
    guide: Guide | None = None
    unread: int = 0  # of the latest tokens, by the model. There are several when a grammar has forced some

    @property
    def context(self) -> list[int]:
        """The tokens that the model has in view."""
        return (self.prompt + self.tokens)[self.forgotten :]

    @property
    def answer(self) -> list[int]:
        """The new tokens without an end token. One that brings a stop stays: text may come before that."""
        return self.tokens[:-1] if self.finish_reason == "end" else self.tokens

    def take_unread(self, most: int | None = None) -> list[int]:
        """The first of those tokens, which the caller feeds to the model."""
        taken = self.tokens[-self.unread :][:most]
        self.unread -= len(taken)
        return taken

    def may_outgrow(self, max_length: int) -> bool:
        """Whether a language model could be fed more tokens than it has positions. The last is never fed."""
        return self.source is None and len(self.prompt) + self.limit - 1 > max_length

    def slide(self, count: int, max_length: int) -> bool:
        """If `count` new tokens outgrow a language model's context, keep its newer half, and say so."""
        length = len(self.prompt) + count
        if length - self.forgotten <= max_length:
            return False
        self.forgotten = length - max(1, max_length // 2)
        return True

    def random(self) -> float:
        if self.generator is None:
            self.generator = np.random.default_rng([self.rules.sampling.seed, self.key])
        return self.generator.random()


def add_tokens(requests: list[Request], tokens: list[int], log_probs: list[float]) -> list[Request]:
    """Give a token to each of these requests, which share their rules. Returns those that it finishes."""
    ends, finished = set(requests[0].rules.ends), []
    for request, token, log_prob in zip(requests, tokens, log_probs, strict=True):
        request.tokens.append(token)
        request.log_prob += log_prob
        request.unread += 1
        if token in ends:
            request.finish_reason = "end"
        elif (request.stop and request.stop(request.tokens)) or (request.guide and request.guide.is_complete):
            request.finish_reason = "stop"
        elif len(request.tokens) == request.limit:
            request.finish_reason = "length"
        else:
            continue
        finished.append(request)
    return finished


def add_guided_token(request: Request, guide: Guide, token: int, log_prob: float) -> None:
    """Give a request the token that was chosen, and then any that its grammar forces."""
    guide.advance(token)
    if add_tokens([request], [token], [log_prob]):
        return
    for forced in guide.forced():
        if (count := request.rules.logprobs) is not None:
            request.logprobs.append(TokenLogProbs(forced, 0.0, [(forced, 0.0)][:count]))
        guide.advance(forced)
        if add_tokens([request], [forced], [0.0]):
            return
