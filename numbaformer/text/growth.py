"""Adding to a SentencePiece vocabulary what it cannot spell: T5's has no braces and no line break.

It loses text in three ways. A character with no token becomes the unknown one. The normalizer folds some
characters into others, as `²` into `2`. And any run of white space becomes one space.
"""

import re
from collections.abc import Sequence
from typing import Any

from numbaformer.text.steps import NO_FLAGS, replacing, substituting
from numbaformer.text.tokenizer import NEVER, Tokenizer, normalizers

_BLANK = re.compile(r"\s{2,}|[^\S ]")  # any white space but a single space
_WORD_START = "▁"
_PRIVATE_USE = 0xF0000  # characters that mean nothing, which a normalizer leaves alone
# Each word has a space before it. That is dropped at the start, and after a token of white space.
_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Fuse"},
        substituting(rf"(?<!\S){_WORD_START}", ""),
        replacing(_WORD_START, " "),
    ],
}


def can_grow(tokenizer: Tokenizer) -> bool:
    decoder = tokenizer.specification.get("decoder") or {}
    is_sentencepiece = decoder == _DECODER or decoder.get("replacement") == _WORD_START
    return is_sentencepiece and isinstance(tokenizer.specification["model"]["vocab"], list)


def symbols_of(text: str) -> set[str]:
    """What a vocabulary must spell to give this text back: its characters, and its runs of white space."""
    return {*"".join(text.split()), *_BLANK.findall(text.strip())} - {_WORD_START}


def spells(tokenizer: Tokenizer, symbol: str) -> bool:
    """Whether it gives the symbol back from the middle of a word."""
    text = f"0{symbol}0"
    plain = tokenizer.decode(tokenizer.encode("0", special_tokens=False))
    return tokenizer.decode(tokenizer.encode(text, special_tokens=False)) == f"{plain}{symbol}{plain}"


def is_unknown(tokenizer: Tokenizer, character: str) -> bool:
    return tokenizer.unknown_id in tokenizer.encode(character * 2, special_tokens=False)


def grown(tokenizer: Tokenizer, symbols: Sequence[str]) -> Tokenizer:
    """A vocabulary that spells these too. Every token keeps its id, and other texts keep their tokens."""
    specification = dict(tokenizer.specification)
    pieces = _all_pieces(specification)
    known, rarest = {piece for piece, _ in pieces}, min(score for _, score in pieces if score > NEVER)
    pieces += [[symbol, NEVER if symbol.isspace() else rarest] for symbol in symbols if symbol not in known]
    specification["model"] = {**specification["model"], "vocab": pieces}

    # The library finds an added token before it normalises a text, or cuts it at white space.
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    if blanks := [{"id": ids[each], "content": each, **NO_FLAGS} for each in symbols if each.isspace()]:
        specification["added_tokens"] = [*specification.get("added_tokens", []), *blanks]
        specification["decoder"] = _DECODER

    larger = Tokenizer(specification)
    folded = [symbol for symbol in symbols if not symbol.isspace() and not spells(larger, symbol)]
    return Tokenizer({**specification, "normalizer": _sparing(specification, folded)}) if folded else larger


def _all_pieces(specification: dict[str, Any]) -> list[list[Any]]:
    """With any added tokens that come after them, since the library numbers those from the last piece."""
    pieces = list(specification["model"]["vocab"])
    later = {token["id"]: token["content"] for token in specification.get("added_tokens", [])}
    while len(pieces) in later:
        pieces.append([later[len(pieces)], NEVER])
    return pieces


def _sparing(specification: dict[str, Any], characters: Sequence[str]) -> dict[str, Any]:
    """Its normalizer, past which these characters go in disguise."""
    steps = [step for step in normalizers(specification) if step["type"] != "NFC"]
    disguises = {each: chr(_PRIVATE_USE + len(steps) + i) for i, each in enumerate(characters)}
    hide = [replacing(character, disguise) for character, disguise in disguises.items()]
    reveal = [replacing(disguise, character) for character, disguise in disguises.items()]
    return {"type": "Sequence", "normalizers": [{"type": "NFC"}, *hide, *steps, *reveal]}
