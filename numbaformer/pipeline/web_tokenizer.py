"""A tokenizer as a browser gets it, if the JavaScript library has all its steps."""

from collections.abc import Iterator
from typing import Any

from numbaformer.errors import InputError
from numbaformer.pipeline.export_files import SAMPLES
from numbaformer.text.tokenizer import Tokenizer

_STEPS = {
    "normalizer": (
        *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD"),
        *("Precompiled", "Prepend", "Replace", "Strip", "StripAccents"),
    ),
    "pre_tokenizer": (
        *("BertPreTokenizer", "ByteLevel", "Digits", "Metaspace"),
        *("Punctuation", "Split", "Whitespace", "WhitespaceSplit"),
    ),
    "model": ("BPE", "Unigram", "WordPiece"),
    "decoder": ("ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Replace", "Strip", "WordPiece"),
}
_TRIED = *SAMPLES, "Zoe\u0308's  1,234 [SEP] </s>\n@Ada in #北京! 👍"


def web_specification(tokenizer: Tokenizer) -> dict[str, Any]:
    """Its `tokenizer.json`, with nothing left to a default. The templates travel apart from it."""
    specification = tokenizer.complete_specification()
    for part, known in _STEPS.items():
        for step in _steps(specification[part]):
            if step["type"] not in known:
                raise _unsupported(f"the {part.replace('_', '-')} {step['type']}")
    model = specification["model"]
    if model["type"] == "Unigram" and model["byte_fallback"]:
        raise _unsupported("a Unigram model with byte_fallback")
    if model["type"] == "BPE" and (model["dropout"] or model["continuing_subword_prefix"]):
        raise _unsupported("a BPE model with dropout or a continuing_subword_prefix")
    if any(token["single_word"] and not token["special"] for token in specification["added_tokens"]):
        raise _unsupported("an added token with single_word")
    return specification | {"post_processor": None}


def web_vocabulary(tokenizer: Tokenizer) -> dict[str, Any]:
    """What Python has found in it. The browser encodes the samples as it loads, and stops if it disagrees."""
    return {
        "templates": tokenizer.templates,
        "specialTokens": tokenizer.special_tokens,
        "unknownId": tokenizer.unknown_id,
        "samples": [(text, tokenizer.encode(text, special_tokens=False)) for text in _TRIED],
    }


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        [members] = (value for value in step.values() if isinstance(value, list))
        for member in members:
            yield from _steps(member)
    elif step:
        yield step


def _unsupported(feature: str) -> InputError:
    return InputError(
        f"this model's tokenizer has {feature}, which cannot run in a browser: serve it instead"
    )
