"""What a speech checkpoint's preprocessor and generation settings say, and the way back to those files."""

import re
from typing import Any

from numbaformer.data.sound import RATE
from numbaformer.data.spectrogram import FRAME, FRAMES_PER_SECOND, HOP
from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.inference.speech import SpeechTokens
from numbaformer.pretrained.generation import search_defaults
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.text.languages import LANGUAGE_CODES

PREPROCESSOR = "preprocessor_config.json"
TOKENIZER_CONFIG = {"tokenizer_class": "WhisperTokenizer"}  # which transformers' pipeline needs
POSITIONS_PER_SECOND = FRAMES_PER_SECOND // 2  # of the encoder

_FIXED = {
    "sampling_rate": RATE,
    "n_fft": FRAME,
    "hop_length": HOP,
    "padding_side": "right",
    "padding_value": 0,
}
_FIXED |= {"dither": 0, "feature_extractor_type": "WhisperFeatureExtractor"}
_DERIVED = re.compile("mel_filters|n_samples|nb_max_frames|processor_class|return_attention_mask")
_TASKS = "<|transcribe|>", "<|translate|>"


def read_window(files: HubFiles) -> int:
    """How many seconds the model reads at once. Any other spectrogram than Whisper's own is refused."""
    values = read_json(files.overlay / "processor_config.json").get("feature_extractor")
    settings = SettingsFile(values or read_json(files.overlay / PREPROCESSOR), PREPROCESSOR)
    for name, value in _FIXED.items():
        settings.require(name, value)
    settings.require("do_normalize", False)
    settings.require("feature_size", files.config.input_width)
    seconds, odd = divmod(files.settings.get("max_source_positions", 1500), POSITIONS_PER_SECOND)
    if odd:
        raise InputError(f"max_source_positions must be a multiple of {POSITIONS_PER_SECOND} (config.json)")
    settings.require("chunk_length", seconds)
    settings.report_unread(_DERIVED)
    return int(seconds)


def read_speech_generation(files: HubFiles) -> dict[str, Any]:
    """The task's `special` tokens, its `language` if the checkpoint fixes one, and its `search` defaults."""
    file = files.overlay / "generation_config.json"
    settings = SettingsFile(read_json(file) if file.exists() else files.settings.values, file.name)
    settings.require("task", _TASKS[0][2:-2])
    ids = files.tokenizer(None).added_tokens
    try:
        start, end = ids["<|startoftranscript|>"], ids["<|endoftext|>"]
        no_timestamps, tasks = ids["<|notimestamps|>"], [ids[name] for name in _TASKS]
    except KeyError as error:
        raise InputError(f"the vocabulary has no token {error}") from None
    languages = {name[2:-2]: token for name, token in ids.items() if start < token < min(tasks)}
    if not settings.get("is_multilingual", True):
        languages, tasks = {}, []

    suppressed = []
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        tokens = settings.get(name, [])
        if not isinstance(tokens, list) or not all(type(each) is int for each in tokens):
            raise InputError(f"{name} must be a list of ids, not {tokens!r:.60} ({file.name})")
        suppressed.append([each for each in tokens if 0 <= each < files.config.vocab_size])
    special = SpeechTokens(start, end, no_timestamps, languages, tasks, *suppressed)
    language = settings.get("language", None) if languages else None
    search = search_defaults(settings, translates=False)
    search.pop("max_length", None)  # which is the model's own
    return {
        "special": special._asdict(),
        "language": language and language_code(str(language).strip("<|>"), special),
        "search": search,
    }


def language_code(given: str, special: SpeechTokens) -> str:
    """From a code such as zh or zh-CN, or from an English name."""
    code = re.split("[-_]", given.lower().replace(" ", ""))[0]
    code = LANGUAGE_CODES.get(code, code)
    if code not in (known := special.languages or ["en"]):
        raise InputError(
            f"language must be one of this model's, not {given!r:.40}: {', '.join(sorted(known))}"
        )
    return code


def preprocessor_config(bands: int, seconds: int) -> dict[str, Any]:
    own = {"feature_size": bands, "chunk_length": seconds, "processor_class": "WhisperProcessor"}
    return _FIXED | own | {"padding_value": 0.0, "dither": 0.0}


def generation_config(special: SpeechTokens, language: str | None, max_length: int) -> dict[str, Any]:
    values: dict[str, Any] = {
        "decoder_start_token_id": special.start,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), special.end),
        "no_timestamps_token_id": special.no_timestamps,
        "prev_sot_token_id": special.previous,
        "max_initial_timestamp_index": POSITIONS_PER_SECOND,
        "suppress_tokens": special.suppressed,
        "begin_suppress_tokens": special.suppressed_first,
        "is_multilingual": bool(special.languages),
        "max_length": max_length,
    }
    if special.languages:
        values["lang_to_id"] = {f"<|{code}|>": token for code, token in special.languages.items()}
        values["task_to_id"] = {name[2:-2]: token for name, token in zip(_TASKS, special.tasks, strict=True)}
        values |= {"task": _TASKS[0][2:-2], "language": language}
    return values
