"""How a language model's checkpoint says that it should write."""

import re
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.inference.strategy import Strategy
from numbaformer.pretrained.settings import SettingsFile

# Settings that we do not have, and the values with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_time", "dola_layers"), (None,)),
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "watermarking_config"), (None,)),
    **dict.fromkeys(("constraints", "force_words_ids", "forced_decoder_ids", "top_h"), (None,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), (0,)),
    **dict.fromkeys(("penalty_alpha", "diversity_penalty", "token_healing"), (0,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), (1,)),
}
_NEUTRAL_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_TOTAL_BY_DEFAULT = 20  # old versions wrote this max_length into every file

GENERATION_KEYS = re.compile(
    "|".join([*_NEUTRAL, *_NEUTRAL_IN_SAMPLING])
    + r"|(max|min)_new_tokens|max_length|do_sample|num_beams|temperature|top_[kp]|(repetition|length)_penalty"
    r"|early_stopping|num_return_sequences|remove_invalid_values|renormalize_logits"
)
# These say how transformers spends time and memory, or what it returns.
_IRRELEVANT = re.compile(
    r".*_token_id|_.*|transformers_version|output_.*|return_.*|.*cache.*|.*assistant.*|.*compile.*|low_memory"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind|speculation_type|use_mtp"
    r"|continuous_batching_config|prefill_chunk_size"
)


def read_generation(folder: Path) -> dict[str, Any]:
    """The task's `end_id`, and its defaults for `search`. Old checkpoints have them in `config.json`."""
    config, file = read_json(folder / "config.json"), folder / "generation_config.json"
    values = (
        read_json(file)
        if file.exists()
        else {k: v for k, v in config.items() if GENERATION_KEYS.fullmatch(k)}
    )
    options, search = SettingsFile(values, file.name if file.exists() else "config.json"), dict[str, Any]()
    for name, neutral in _NEUTRAL.items():
        options.require(name, *neutral)
    if options.get("do_sample", False):
        for name, value in _NEUTRAL_IN_SAMPLING.items():
            options.require(name, value)
        options.require("num_beams", 1)
        search = {"temperature": options.get("temperature", 1.0), "top_p": options.get("top_p", 1.0)}
        search["top_k"] = options.get("top_k", 50) or None
    elif options.get("num_beams", 1) != 1:
        options.require("early_stopping", False, "never")
        search["beams"] = options.get("num_beams", 1)
    for name in ("length_penalty", "repetition_penalty", "min_new_tokens"):
        search[name] = options.get(name, None)
    search = {name: value for name, value in search.items() if value is not None}
    limit, total = options.get("max_new_tokens", None), options.get("max_length", _TOTAL_BY_DEFAULT)
    try:
        search |= {"max_new_tokens": limit} if Strategy(**search).checked_limit(limit) else {}
        search |= {"max_length": int(total)} if not limit and total != _TOTAL_BY_DEFAULT else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{options.file} cannot be used: {error}") from None
    options.report_unread(GENERATION_KEYS, _IRRELEVANT)
    end = options.get("eos_token_id", config.get("eos_token_id"))
    if not all(
        isinstance(each, int) and each >= 0 for each in (end if isinstance(end, list) else [end or 0])
    ):
        raise InputError(f"eos_token_id must be an id or a list of ids, not {end!r:.80}")
    return {"end_id": end if end != [] else None, "search": search}


def generation_config(end_id: int | list[int] | None, search: dict[str, Any]) -> dict[str, Any]:
    """The way back."""
    values = {"num_beams" if name == "beams" else name: value for name, value in search.items()}
    sampling = {"do_sample": True, "top_k": 0} if search.get("temperature") else {}
    return {**sampling, **values, "eos_token_id": end_id}
