"""What the tasks that generate text share, and what a chat or a server asks of one that continues prompts."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from numbaformer.errors import InputError
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.guide import GuidedDetokenizer
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.structured import GRAMMAR_OPTIONS, grammar_of
from numbaformer.notices import Notice
from numbaformer.tasks.base import Task
from numbaformer.text.chat import ChatLayout
from numbaformer.text.json_style import JsonStyle
from numbaformer.text.tokenizer import Detokenizer, Tokenizer

_SAMPLING_OPTIONS = [each.name for each in fields(SamplingParameters)]
SEARCH_OPTIONS = "max_new_tokens", *_SAMPLING_OPTIONS, *GRAMMAR_OPTIONS, "logit_bias"

_MOST_ALTERNATIVES, _STRONGEST_BIAS = 20, 100  # as in OpenAI's API
_UNSUPPORTED_FILTERS = "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"
_SAMPLING_FILTERS = "top_k", "top_p", "min_p", *_UNSUPPORTED_FILTERS  # they apply only with a temperature


class TooLongError(InputError):
    """A prompt does not fit in the context."""


class ContinuingTask(Task):
    """A task that continues prompts. The server gives it OpenAI's paths, and batches it continuously."""

    chat_template: str | None
    chat_variables: dict[str, Any] | None  # the special tokens that it names
    search: dict[str, Any]  # a checkpoint's own defaults for the options

    @property
    @abstractmethod
    def chat_layout(self) -> ChatLayout:
        """How messages become a prompt."""

    @abstractmethod
    def requests(
        self, texts: Sequence[Any], lines: Sequence[int], options: Mapping[str, Any]
    ) -> list[Request]:
        """A request for each text, with the options of `predict`. In a chat, a text may be messages."""

    @abstractmethod
    def notices(self, text: Any, request: Request) -> list[Notice]:
        """What befell a text, or a conversation, once its request has finished."""

    def detokenizer(self, request: Request) -> Detokenizer:
        """It makes the text of a request's answer, a token at a time."""
        grammar = request.rules.grammar
        return GuidedDetokenizer(grammar) if grammar else Detokenizer(self.tokenizer, request.prompt)


def rules_of(
    options: Mapping[str, Any],
    tokenizer: Tokenizer,
    ends: tuple[int, ...],
    constraints: Constraints,
    style: JsonStyle | None = None,
) -> Rules:
    """From the options of prediction, once they have their defaults."""
    sampling = SamplingParameters(**{name: options[name] for name in _SAMPLING_OPTIONS if name in options})
    grammar = grammar_of(options, tokenizer, style or JsonStyle())
    if grammar and sampling.no_repeat_ngram_size:
        raise InputError(f"no_repeat_ngram_size could ban what {grammar.lark.name} needs: leave it out")
    bias = _checked_bias(options.get("logit_bias", {}), tokenizer.vocab_size)

    logprobs = options.get("logprobs")
    if logprobs is not None:
        if not _is_number(logprobs, Integral) or not 0 <= logprobs <= _MOST_ALTERNATIVES:
            wanted = f"a count of alternatives from 0 to {_MOST_ALTERNATIVES}"
            raise InputError(f"logprobs must be {wanted}, not {logprobs!r:.40}")
        if sampling.beams > 1:
            raise InputError("beam search gives no logprobs: give beams=1")
    elif "choices" in options and sampling.beams == 1:
        logprobs = 0  # which makes the `confidence` a share among the choices
    return Rules(sampling, ends, constraints, grammar, bias, logprobs)


def _checked_bias(given: Any, vocab_size: int) -> dict[int, float]:
    """JSON's keys are text, so an id may be its digits."""
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must map tokens' ids to numbers, not {given!r:.80}")
    found = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        if not _is_number(token, Integral) or not 0 <= int(token) < vocab_size:
            raise InputError(f"logit_bias has the key {key!r:.40}, which is not an id below {vocab_size}")
        if not _is_number(bias, Real) or not abs(bias) <= _STRONGEST_BIAS:
            raise InputError(f"logit_bias must be from -100 to 100, not {bias!r:.40}")
        found[int(token)] = float(bias)
    return found


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def confidence(log_prob: float, tokens: int, options: Mapping[str, Any]) -> float:
    """The probability of a choice, or else the geometric mean of its tokens' probabilities."""
    return math.exp(log_prob if "choices" in options else log_prob / max(1, tokens))


def with_defaults(
    search: Mapping[str, Any], options: Mapping[str, Any], rules: Constraints
) -> dict[str, Any]:
    """A checkpoint's way of sampling or searching gives way to any other that the caller asks for."""
    usual = dict(search)
    if options.get("temperature"):
        usual.pop("beams", None)
    elif options.get("beams", 1) != 1:
        usual.pop("temperature", None)
    if not options.get("temperature", usual.get("temperature")):
        usual = {name: value for name, value in usual.items() if name not in _SAMPLING_FILTERS}
    if unsupported := [name for name in _UNSUPPORTED_FILTERS if name in usual]:
        raise InputError(
            f"the checkpoint samples with {unsupported[0]} = {usual[unsupported[0]]}, which is not "
            "supported: give a temperature of 0, or remove it from generation_config.json"
        )
    if any(name in options for name in GRAMMAR_OPTIONS):  # which says itself what may come again, or end
        usual.pop("no_repeat_ngram_size", None)
        usual.pop("min_new_tokens", None)
    limit = options.get("max_new_tokens", usual.get("max_new_tokens", math.inf))
    if isinstance(limit, int) and usual.get("min_new_tokens", 0) >= limit > 0:
        usual["min_new_tokens"] = limit - (rules.forced_last is not None)
    return {**usual, **options}


def was_cut(request: Request) -> bool:
    """Whether the limit ended a text. Some checkpoints force the end token there."""
    if request.finish_reason == "end" and request.rules.constraints.forced_last is not None:
        return len(request.tokens) == request.limit
    return request.finish_reason == "length"


def searching(search: Mapping[str, Any], beams: int) -> dict[str, Any]:
    """A checkpoint's defaults, with these beams in place of its own or of its sampling."""
    kept = {name: value for name, value in search.items() if name not in ("temperature", *_SAMPLING_FILTERS)}
    return kept | {"beams": SamplingParameters(beams=beams).beams}


def without_sampling(search: Mapping[str, Any]) -> SamplingParameters:
    """A checkpoint's defaults for a search that leaves nothing to chance."""
    kept = [
        "min_new_tokens",
        "no_repeat_ngram_size",
        "repetition_penalty",
        "length_penalty",
        "early_stopping",
    ]
    kept += [] if search.get("temperature") else ["beams"]
    return SamplingParameters(**{name: search[name] for name in kept if name in search})
