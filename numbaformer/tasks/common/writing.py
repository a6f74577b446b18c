"""What the tasks that generate text share, and what a chat or a server asks of one that continues prompts."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from numbaformer.errors import InputError
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.request import Request
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.notices import Notice
from numbaformer.tasks.base import Task
from numbaformer.text.chat import ChatLayout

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
