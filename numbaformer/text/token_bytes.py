"""The bytes that each token stands for in the middle of a text. A token may hold a part of a character."""

import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(library: Any, specification: dict[str, Any], size: int) -> list[bytes]:
    """For each id of a `tokenizers.Tokenizer`. A special token has none."""
    decoder = specification.get("decoder") or {"type": None}
    steps = {step["type"] for step in decoder.get("decoders", [decoder])}
    pieces = [library.id_to_token(index) or "" for index in range(size)]
    found = _from_byte_level(pieces) if "ByteLevel" in steps else _as_decoded(library, pieces)
    if "ByteFallback" in steps:
        for index, piece in enumerate(pieces):
            if byte := _BYTE_TOKEN.fullmatch(piece):
                found[index] = bytes.fromhex(byte[1])
    for entry in specification.get("added_tokens", []):
        index = library.token_to_id(entry["content"])
        if entry["special"]:
            found[index] = b""
        elif "ByteLevel" in steps:
            found[index] = entry["content"].encode()
    return found


def _from_byte_level(pieces: list[str]) -> list[bytes]:
    """GPT-2's alphabet has a visible character for each byte. The invisible bytes count up from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    invisible = [byte for byte in range(256) if byte not in visible]
    table = {0x100 + place: byte for place, byte in enumerate(invisible)}
    return [piece.translate(table).encode("latin-1", "ignore") for piece in pieces]


def _as_decoded(library: Any, pieces: list[str]) -> list[bytes]:
    """A decoder may drop the space before a first word, so each token is decoded after another."""
    first = next((index for index, piece in enumerate(pieces) if piece.isalnum()), 0)
    skipped = len(library.decode([first]))
    return [library.decode([first, index])[skipped:].encode() for index in range(len(pieces))]
