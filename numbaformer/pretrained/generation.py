"""How a checkpoint says that it should write."""

import re
from collections.abc import Mapping
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.inference.constraints import NONE, Constraints
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.pretrained.folders import Overlay
from numbaformer.pretrained.settings import SettingsFile

# Settings that we do not have, and the values with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "stop_strings": ([],),
    **dict.fromkeys(("max_time", "dola_layers"), (None,)),
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "watermarking_config"), (None,)),
    **dict.fromkeys(("constraints", "force_words_ids", "forced_decoder_ids"), (None,)),
    "encoder_no_repeat_ngram_size": (0,),
    **dict.fromkeys(("penalty_alpha", "diversity_penalty", "token_healing"), (0,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), (1,)),
}
# What narrows the choice of a sample, and the value with which each changes nothing. The task applies them
# only when it samples, and refuses the last four then.
_FILTERS = {"top_p": 1, "min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_EARLY_STOPPING = {False: "unpromising", True: "enough", "never": "never"}
_TOTAL_BY_DEFAULT = 20  # old versions wrote this max_length into every file

GENERATION_KEYS = re.compile(
    "|".join([*_NEUTRAL, *_FILTERS])
    + r"|(max|min)_new_tokens|max_length|do_sample|num_beams|temperature|top_[kp]|(repetition|length)_penalty"
    r"|early_stopping|num_return_sequences|remove_invalid_values|renormalize_logits|no_repeat_ngram_size"
    r"|bad_words_ids|(begin_)?suppress_tokens|forced_[be]os_token_id|min_length"
)
# These say how transformers spends time and memory, or what it returns.
_IRRELEVANT = re.compile(
    r".*_token_id|_.*|transformers_version|output_.*|return_.*|.*cache.*|.*assistant.*|.*compile.*|low_memory"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind|speculation_type|use_mtp"
    r"|continuous_batching_config|prefill_chunk_size"
)


def read_generation(
    overlay: Overlay, config: Mapping[str, Any], vocab_size: int, translates: bool = False
) -> dict[str, Any]:
    """The task's `end_id`, `constraints` and defaults for `search`. Old ones are in `config.json`."""
    file = overlay / "generation_config.json"
    if file.exists():
        options = SettingsFile(read_json(file), file.name)
    else:
        old = {key: value for key, value in config.items() if GENERATION_KEYS.fullmatch(key)}
        options = SettingsFile(old, "config.json")
    for name, neutral in _NEUTRAL.items():
        options.require(name, *neutral)
    search = search_defaults(options, translates)
    options.report_unread(GENERATION_KEYS, _IRRELEVANT)
    end = options.get("eos_token_id", config.get("eos_token_id"))
    ends = end if isinstance(end, list) else [end]
    if end and not all(isinstance(each, int) and each >= 0 for each in ends):
        raise InputError(f"eos_token_id must be an id or a list of ids, not {end!r:.80}")
    found = {"end_id": end if end != [] else None, "search": search}
    found["constraints"] = _constraints(options, ends, vocab_size)
    if translates:
        start = options.get("decoder_start_token_id", config.get("decoder_start_token_id"))
        if len(ends) != 1 or not all(isinstance(i, int) and 0 <= i < vocab_size for i in (start, *ends)):
            raise InputError("a translator needs one id each as decoder_start_token_id and eos_token_id")
        found |= {"start_id": start, "end_id": ends[0]}
    return found


def search_defaults(options: SettingsFile, translates: bool) -> dict[str, Any]:
    """Its beams, penalties, lengths and sampling, under the names of our options."""
    search = dict[str, Any]()
    if options.get("num_beams", 1) != 1:
        search["beams"] = options.get("num_beams", 1)
    if translates or "beams" in search:
        search["early_stopping"] = _EARLY_STOPPING[options.require("early_stopping", *_EARLY_STOPPING)]
    for name in ("length_penalty", "repetition_penalty", "min_new_tokens", "no_repeat_ngram_size"):
        search[name] = options.get(name, None)
    if translates:  # whose lengths count the start token
        search["min_new_tokens"] = search["min_new_tokens"] or options.whole("min_length", 0, 0, 1 << 20) - 1
        search["min_new_tokens"] = max(0, search["min_new_tokens"]) or None
    else:
        options.require("min_length", 0)
    search = {name: value for name, value in search.items() if value is not None}
    limit, total = options.get("max_new_tokens", None), options.get("max_length", _TOTAL_BY_DEFAULT)
    try:
        if SamplingParameters(**search).checked_limit(limit):
            search["max_new_tokens"] = limit
        if not limit and total != _TOTAL_BY_DEFAULT:
            search |= {"max_new_tokens": int(total) - 1} if translates else {"max_length": int(total)}
    except (TypeError, ValueError) as error:
        raise InputError(f"{options.file} cannot be used: {error}") from None
    return search | _sampling(options)


def _sampling(options: SettingsFile) -> dict[str, Any]:
    """The filters hold without `do_sample` too, for a caller who asks to sample."""
    found = {name: options.get(name, neutral) for name, neutral in _FILTERS.items()}
    found = {name: value for name, value in found.items() if value != _FILTERS[name]}
    samples = options.get("do_sample", False)
    if (top_k := options.get("top_k", 50 if samples else 0)) not in (0, -1):
        found["top_k"] = top_k
    if samples:
        found["temperature"] = options.get("temperature", 1.0)
    return found


def _constraints(options: SettingsFile, ends: list[int], vocab_size: int) -> dict[str, Any]:
    """Those that differ from the default."""

    def ids(name: str, values: Any) -> list[int]:
        if not isinstance(values, list) or not all(type(i) is int and 0 <= i < vocab_size for i in values):
            raise InputError(f"{name} must hold ids below {vocab_size}, not {values!r:.60} ({options.file})")
        return values

    def forced(name: str) -> int | None:
        return None if (token := options.get(name, None)) is None else ids(name, [token])[0]

    given = options.get("bad_words_ids", [])
    words = [ids("bad_words_ids", each) for each in (given if isinstance(given, list) else [given])]
    words = [each for each in words if each and each not in [[end] for end in ends]]
    rules = Constraints(
        words + [[token] for token in ids("suppress_tokens", options.get("suppress_tokens", []))],
        ids("begin_suppress_tokens", options.get("begin_suppress_tokens", [])),
        forced("forced_bos_token_id"),
        forced("forced_eos_token_id"),
        bool(options.get("renormalize_logits", False)),
    )
    return {
        name: value
        for name, value in rules._asdict().items()
        if value not in ([], None) and value is not False
    }


def generation_config(task: Any) -> dict[str, Any]:
    """The way back, for a task that writes text."""
    search, rules = dict(task.search), NONE._replace(**task.constraints)
    values = {"num_beams" if name == "beams" else name: value for name, value in search.items()}
    if rule := values.pop("early_stopping", None):
        theirs = {ours: theirs for theirs, ours in _EARLY_STOPPING.items()}[rule]
        values |= {"early_stopping": theirs} if "beams" in search else {}
    sampling = {"do_sample": True, "top_k": 0} if search.get("temperature") else {}
    # transformers has no limit by the source's length, and stops at 20.
    if getattr(task, "length_ratio", None):
        values.setdefault("max_new_tokens", task.max_length - 1)
    values |= {
        "eos_token_id": task.end_id,
        "decoder_start_token_id": task.generation.start,
        "bad_words_ids": rules.banned or None,
        "begin_suppress_tokens": rules.banned_first or None,
        "forced_bos_token_id": rules.forced_first,
        "forced_eos_token_id": rules.forced_last,
        "renormalize_logits": rules.renormalise or None,
    }
    return {**sampling, **{name: value for name, value in values.items() if value is not None}}
