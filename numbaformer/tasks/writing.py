"""What the tasks that write text share: a checkpoint's defaults for search, and the limit on a text."""

import math
from collections.abc import Mapping
from typing import Any

from numbaformer.errors import InputError
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.sampling_parameters import SamplingParameters

_UNSUPPORTED_FILTERS = "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"
_SAMPLING_FILTERS = "top_k", "top_p", "min_p", *_UNSUPPORTED_FILTERS  # they apply only with a temperature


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


def was_cut(written: int, ended: bool, limit: int, rules: Constraints) -> bool:
    """Whether the limit ended a text. Some checkpoints force the end token there."""
    return written == limit and (not ended or rules.forced_last is not None)


def greedy(search: Mapping[str, Any]) -> SamplingParameters:
    """A checkpoint's defaults, without its sampling and its beams."""
    kept = "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty"
    return SamplingParameters(**{name: search[name] for name in kept if name in search})
