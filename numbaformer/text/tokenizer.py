"""Text to ids and back, through the `tokenizers` library."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from numbaformer.errors import InputError
from numbaformer.text.vocabulary import END, SMALLEST_WITH_BYTES, START, UNKNOWN, learn_vocabulary

log = logging.getLogger(__name__)

_START_NAMES = (START, "[CLS]", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>")
_END_NAMES = (END, "[SEP]", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>")
_SMALLEST = 8


class Tokenizer:
    """The vocabulary in a `tokenizer.json`. It never pads or truncates, and a literal `</s>` stays text.

    `start_id` and `end_id` frame what a decoder writes. A file that has no such tokens is given them.
    """

    def __init__(self, specification: dict[str, Any]) -> None:
        self._specification: dict[str, Any] = {**specification, "padding": None, "truncation": None}
        self._open()
        self.start_id = self._find_or_add(_START_NAMES)
        self.end_id = self._find_or_add(_END_NAMES)

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, *, characters: bool = False) -> Self:
        """Byte-pair encoding, or single characters. Little text gives fewer than `vocab_size` tokens."""
        if vocab_size < _SMALLEST:
            raise InputError(f"vocab_size must be at least {_SMALLEST}, not {vocab_size}")
        if vocab_size < SMALLEST_WITH_BYTES:
            log.warning(
                f"A vocabulary of under {SMALLEST_WITH_BYTES} tokens has no room for the 256 bytes, "
                f"so characters outside it become {UNKNOWN}."
            )
        return cls(learn_vocabulary(texts, vocab_size, merge=not characters))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `tokenizer.json`, or the one in a folder."""
        file = Path(path) / "tokenizer.json" if Path(path).is_dir() else Path(path)
        try:
            return cls(json.loads(file.read_bytes()))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{file} is not a tokenizer.json: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that the `tokenizers` library reads."""
        Path(path).write_bytes(json.dumps(self._specification, ensure_ascii=False).encode())

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return self._vocab_size

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids that an encoder reads. A learned vocabulary's one special token is a final `end_id`."""
        return self.encode_batch([text], special_tokens=special_tokens)[0]

    def encode_batch(self, texts: Sequence[str], *, special_tokens: bool = True) -> list[list[int]]:
        """`encode` for each text."""
        encodings = self._library.encode_batch(
            list(texts), add_special_tokens=special_tokens, **self._options
        )
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return str(self._library.decode([int(index) for index in ids], skip_special_tokens=True))

    def _open(self) -> None:
        import tokenizers

        self._library = tokenizers.Tokenizer.from_str(json.dumps(self._specification))
        self._options: dict[str, bool] = {}
        if hasattr(self._library, "compile"):  # version 1.0 and later
            self._library = self._library.compile()
            self._options["encode_special_tokens"] = True
        else:
            self._library.encode_special_tokens = True
        self._vocab_size: int = max(self._library.get_vocab().values()) + 1

    def _find_or_add(self, names: Sequence[str]) -> int:
        for name in names:
            if (found := self._library.token_to_id(name)) is not None:
                return int(found)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = {"id": self.vocab_size, "content": names[0], "special": True, **flags}
        self._specification["added_tokens"] = [*self._specification.get("added_tokens", []), added]
        self._open()
        return int(self._library.token_to_id(names[0]))
