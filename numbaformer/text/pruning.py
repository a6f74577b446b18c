"""Cutting a vocabulary down to the tokens that some texts need, with others to spell new words."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.text.tokenizer import Tokenizer

_BYTE, _PLACEHOLDER = re.compile(r"<0x[0-9A-F]{2}>"), re.compile(r"\[unused\d+\]")
_LAST_BYTE_CHARACTER = "\u0143"  # byte-level vocabularies spell the 256 bytes with characters up to this


def choose_tokens(tokenizer: Tokenizer, needed: Iterable[int], size: int) -> NDArray[np.int64]:
    """The ids to keep, in order. A text of `needed` tokens is then cut into the same pieces as before.

    The special tokens stay, and so do the single characters of every script in use. The commonest other
    tokens of those scripts fill what is left of `size`.
    """
    model = tokenizer.specification["model"]
    ids = _ids(model)
    spellings = {index: _spelling(token, model) for token, index in ids.items()}
    kept = set(needed)
    scripts = {_script(character) for index in kept for character in spellings.get(index, "")}

    def is_in_use(character: str) -> bool:
        is_punctuation = unicodedata.category(character).startswith("P")
        return character <= _LAST_BYTE_CHARACTER or is_punctuation or _script(character) in scripts

    kept.update(_special_ids(tokenizer))
    for index, spelling in spellings.items():
        if _BYTE.fullmatch(spelling) or (len(spelling) == 1 and is_in_use(spelling)):
            kept.add(index)
    for index in _commonest_first(model):
        if len(kept) >= size:
            break
        if all(map(is_in_use, spellings[index])) and not _PLACEHOLDER.fullmatch(spellings[index]):
            kept.add(index)

    # Byte-pair encoding reaches a token only through the two that it was merged from.
    parts = defaultdict[int, list[int]](list)
    for left, right, joined in _merges(model):
        parts[ids[joined]] += [ids[left], ids[right]]
    unvisited = list(kept)
    while unvisited:
        new = set(parts[unvisited.pop()]) - kept
        kept |= new
        unvisited += new
    return np.array(sorted(kept), np.int64)


def with_only(tokenizer: Tokenizer, kept: NDArray[np.int64]) -> Tokenizer:
    """A tokenizer whose token `i` is this one's `kept[i]`. They come from `choose_tokens`."""
    specification = tokenizer.specification
    places = {index: place for place, index in enumerate(kept.tolist())}
    model = dict(specification["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [entry for index, entry in enumerate(model["vocab"]) if index in places]
        model["unk_id"] = places.get(model["unk_id"])
    else:
        vocab = {token: places[index] for token, index in model["vocab"].items() if index in places}
        if "merges" in model:
            model["merges"] = [merge[:2] for merge in _merges(model) if vocab.keys() >= set(merge)]
        model["vocab"] = vocab
    added = [{**entry, "id": places[entry["id"]]} for entry in specification.get("added_tokens", [])]
    processor = _renumbered(specification.get("post_processor"), places)
    return Tokenizer({**specification, "model": model, "added_tokens": added, "post_processor": processor})


def _ids(model: dict[str, Any]) -> dict[str, int]:
    if isinstance(model["vocab"], list):
        return {piece: index for index, (piece, _) in enumerate(model["vocab"])}
    return dict(model["vocab"])


def _spelling(token: str, model: dict[str, Any]) -> str:
    """Without the mark of a word's continuation."""
    return token.removeprefix(model.get("continuing_subword_prefix") or "") or token


def _script(character: str) -> str:
    """The first word of its Unicode name, such as LATIN or CJK."""
    return unicodedata.name(character, "").partition(" ")[0]


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    added = [entry["id"] for entry in tokenizer.specification.get("added_tokens", [])]
    unknown = [] if tokenizer.unknown_id is None else [tokenizer.unknown_id]
    return {*added, *unknown, *tokenizer.special_tokens.values(), *tokenizer.add_special_tokens([], [])[0]}


def _commonest_first(model: dict[str, Any]) -> list[int]:
    """A Unigram vocabulary has scores. The other kinds number their tokens in about that order."""
    vocab = model["vocab"]
    if isinstance(vocab, list):
        return sorted(_ids(model).values(), key=lambda index: -vocab[index][1])
    return sorted(vocab.values())


def _merges(model: dict[str, Any]) -> Iterator[list[str]]:
    """Each as its two parts, and the token that they make."""
    for merge in model.get("merges", []):
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield [left, right, left + _spelling(right, model)]


def _renumbered(processor: dict[str, Any] | None, places: dict[int, int]) -> dict[str, Any] | None:
    """A post-processor names the special tokens by their ids."""
    if processor is None:
        return None
    found = dict(processor)
    if "processors" in found:
        found["processors"] = [_renumbered(each, places) for each in found["processors"]]
    if "special_tokens" in found:
        found["special_tokens"] = {
            name: {**entry, "ids": [places[index] for index in entry["ids"]]}
            for name, entry in found["special_tokens"].items()
        }
    for role in {"cls", "sep"} & found.keys():
        token, index = found[role]
        found[role] = [token, places[index]]
    return found
