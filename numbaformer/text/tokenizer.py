"""Text to ids and back, through the `tokenizers` library."""

import base64
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from numbaformer.errors import InputError
from numbaformer.files import parse_json, write_whole
from numbaformer.text.token_bytes import token_bytes
from numbaformer.text.unicode import check_characters, composed, places_before_composing
from numbaformer.text.vocabulary import (
    END,
    MASK,
    PAD,
    SMALLEST_WITH_BYTES,
    START,
    TEMPLATES,
    UNKNOWN,
    learn_vocabulary,
)

log = logging.getLogger(__name__)

_START_NAMES = (START, "[CLS]", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>")
_END_NAMES = (END, "[SEP]", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>")
_ROLES = {"start": _START_NAMES, "end": _END_NAMES, "mask": (MASK, "<mask>")}
_SMALLEST = 8
NEVER = -1000.0  # a Unigram score that loses to any other way of spelling the same text
_CONTEXT = 8  # tokens; some decoders drop the space before a first word, and a character has up to 4 bytes

Template: TypeAlias = list[tuple[int | str, int]]  # a special token's id, or "A" or "B"; and its segment


class Located(NamedTuple):
    """A text's tokens, and where each lies in it."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # a token's first character, and the one after its last


class Tokenizer:
    """A `tokenizer.json`. It composes accents, never pads or cuts, and keeps a literal `</s>` as text.

    `start_id` and `end_id` surround what a translator writes, and `mask_id` hides a token from an encoder.
    """

    def __init__(self, specification: dict[str, Any]) -> None:
        self.specification: dict[str, Any] = {**specification, "padding": None, "truncation": None}
        self.specification |= {"normalizer": _composing(specification), "model": _guarded(specification)}
        self._library = _library(self.specification)
        self._library.encode_special_tokens = True
        self._vocab_size: int = max(self._library.get_vocab().values()) + 1
        self._single, self._pair = _templates(specification.get("post_processor"), self.vocab_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets that special tokens are to stay text."""
        return type(self), (self.specification,)

    @classmethod
    def learn(
        cls, texts: Iterable[str], vocab_size: int, *, characters: bool = False, template: str = "sentences"
    ) -> Self:
        """Byte-pair encoding, or single characters. Little text gives fewer than `vocab_size` tokens."""
        if vocab_size < _SMALLEST:
            raise InputError(f"vocab_size must be at least {_SMALLEST}, not {vocab_size}")
        if vocab_size < SMALLEST_WITH_BYTES:
            log.warning(
                f"A vocabulary of under {SMALLEST_WITH_BYTES} tokens has no room for the 256 bytes, "
                f"so characters outside it become {UNKNOWN}."
            )
        return cls(learn_vocabulary(texts, vocab_size, TEMPLATES[template], merge=not characters))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `tokenizer.json`, or the one in a folder."""
        file = Path(path) / "tokenizer.json" if Path(path).is_dir() else Path(path)
        try:
            return cls(parse_json(file.read_bytes(), "it"))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{file} is not a tokenizer.json: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that the `tokenizers` library reads."""
        write_whole(Path(path), self.to_json().encode())

    def to_json(self) -> str:
        return json.dumps(self.specification, ensure_ascii=False)

    def complete_specification(self) -> dict[str, Any]:
        """As the library writes it, with every default filled in and every old spelling renewed."""
        return dict(json.loads(self._library.to_str()))

    @property
    def templates(self) -> tuple[Template, Template]:
        """The special tokens round one text, and round a pair."""
        return self._single, self._pair

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return self._vocab_size

    @cached_property
    def start_id(self) -> int:
        return self._id_of("start")

    @cached_property
    def end_id(self) -> int:
        return self._id_of("end")

    @cached_property
    def mask_id(self) -> int:
        return self._id_of("mask")

    def with_tokens(self, *roles: str) -> "Tokenizer":
        """This one, or if it lacks any of these tokens (`start`, `end`, `mask`), a copy that has them."""
        added = dict[str, int]()
        for names in map(_ROLES.__getitem__, roles):
            if all(self._library.token_to_id(name) is None for name in names):
                added[names[0]] = self.vocab_size + len(added)
        return self._with_added(added)

    def with_controls(self, ids: Sequence[int]) -> "Tokenizer":
        """One that finds these special tokens in a rendered chat template, as a learned one does not."""
        found = {entry["id"] for entry in self.specification.get("added_tokens", [])}
        special = self.special_tokens.items()
        return self._with_added({name: index for name, index in special if index in set(ids) - found})

    def _with_added(self, special: dict[str, int]) -> "Tokenizer":
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [{"id": index, "content": name, "special": True, **flags} for name, index in special.items()]
        tokens = [*self.specification.get("added_tokens", []), *added]
        return Tokenizer({**self.specification, "added_tokens": tokens}) if added else self

    @property
    def scores(self) -> list[float]:
        """Of a Unigram vocabulary's pieces."""
        return [score for _, score in self.specification["model"]["vocab"]]

    def with_scores(self, encoded: str) -> "Tokenizer":
        """The same Unigram vocabulary, which other `encoded_scores` make cut another language."""
        model, scores = self.specification["model"], np.frombuffer(base64.b64decode(encoded), "<f4").tolist()
        pieces = [[piece, score] for (piece, _), score in zip(model["vocab"], scores, strict=True)]
        return Tokenizer({**self.specification, "model": {**model, "vocab": pieces}})

    @property
    def special_tokens(self) -> dict[str, int]:
        """The id of each token that no text is encoded as."""
        added = [entry["content"] for entry in self.specification.get("added_tokens", []) if entry["special"]]
        ids = {
            name: self._library.token_to_id(name) for name in (*added, PAD, MASK, *_START_NAMES, *_END_NAMES)
        }
        return {name: int(index) for name, index in ids.items() if index is not None}

    @property
    def added_tokens(self) -> dict[str, int]:
        """The id of each token that stands beside the learned ones, special or not."""
        return {entry["content"]: entry["id"] for entry in self.specification.get("added_tokens", [])}

    @property
    def markers(self) -> list[str]:
        """The tokens that were added to the vocabulary to be found in text, such as [T]."""
        return [
            entry["content"] for entry in self.specification.get("added_tokens", []) if not entry["special"]
        ]

    @property
    def unknown_id(self) -> int | None:
        """The token for what the vocabulary cannot spell, if there is one."""
        model = self.specification["model"]
        index = (
            self._library.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        )
        return None if index is None else int(index)

    @property
    def is_characters(self) -> bool:
        """Whether every character is a token by itself, spaces too."""
        return bool(self.specification["model"].get("merges") == [])

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text. The special tokens and the unknown one add nothing."""
        found = token_bytes(self._library, self.specification, self.vocab_size)
        if self.unknown_id is not None:
            found[self.unknown_id] = b""
        return found

    def add_special_tokens(self, *texts: Sequence[int]) -> tuple[list[int], int, int]:
        """The ids of one text or a pair among their special tokens.

        Also where the first text starts, and where the second segment does: at the end, if there is none.
        """
        ids: list[int] = []
        first = second = 0
        for part, segment in self._pair if len(texts) == 2 else self._single:
            first = len(ids) if part == "A" else first
            ids += [part] if isinstance(part, int) else texts["AB".index(part)]
            second = second if segment else len(ids)
        return ids, first, second

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids that the model reads."""
        return self.encode_batch([text], special_tokens=special_tokens)[0]

    def encode_batch(self, texts: Sequence[str], *, special_tokens: bool = True) -> list[list[int]]:
        """`encode` for each text."""
        for text in texts:
            check_characters(text, "a text")
        if len(texts) == 1:  # a batch would wake the library's threads
            return [self._library.encode(texts[0], add_special_tokens=special_tokens).ids]
        encodings = self._library.encode_batch_fast(list(texts), add_special_tokens=special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Located]:
        """Each text's ids, without special tokens. Offsets count the characters of the text as it is given.

        They leave out the space before a word. Tokens that share a character each have all of it.
        """
        for text in texts:
            check_characters(text, "a text")
        # The library would compose accents too, but its offsets would then leave the accents out.
        wholes = [composed(text) for text in texts]
        encodings = self._library.encode_batch(wholes, add_special_tokens=False)
        found = []
        for text, whole, encoding in zip(texts, wholes, encodings, strict=True):
            places, offsets = places_before_composing(text), []
            for start, end in encoding.offsets:
                first = end - len(whole[start:end].lstrip())
                offsets.append((places[first], places[end]))
            found.append(Located(encoding.ids, offsets))
        return found

    def encode_with_control_tokens(self, text: str) -> list[int]:
        """For a rendered chat template, in which `</s>` is that token."""
        return list(self._trusting.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return str(self._library.decode([int(index) for index in ids], skip_special_tokens=True))

    def spell(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to `before`, in pieces, each given as soon as its characters are whole."""
        return Detokenizer(self, before).spell(ids)

    @cached_property
    def _trusting(self) -> Any:
        return _library(self.specification)

    def _id_of(self, role: str) -> int:
        for name in _ROLES[role]:
            if (found := self._library.token_to_id(name)) is not None:
                return int(found)
        raise InputError(f"the vocabulary has no {role} token, such as {_ROLES[role][0]}")


class Detokenizer:
    """An incremental detokenizer: the text that tokens add, one at a time, to those `before` them.

    The library's `DecodeStream` would lose the end of a text that stops inside a character.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._context = list(before[-_CONTEXT:])  # the tokens of the latest piece that was given out
        self._pending: list[int] = []
        while self._context[1:] and self._decode(self._context).startswith("\ufffd"):
            del self._context[0]  # it was cut inside a character

    def add(self, token: int) -> str:
        """Nothing, until its characters are whole."""
        self._pending.append(token)
        piece = self.rest()
        if not piece or (piece.endswith("\ufffd") and len(self._pending) <= _CONTEXT):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def spell(self, ids: Iterable[int]) -> Iterator[str]:
        yield from filter(None, map(self.add, ids))
        if rest := self.rest():
            yield rest

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


def encoded_scores(scores: Sequence[float]) -> str:
    return base64.b64encode(np.array(scores, "<f4").tobytes()).decode()


def normalizers(specification: dict[str, Any]) -> list[dict[str, Any]]:
    """The steps of a `tokenizer.json`'s normalizer."""
    normalizer = specification.get("normalizer")
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def _library(specification: dict[str, Any]) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(specification))


def _composing(specification: dict[str, Any]) -> dict[str, Any]:
    """Its normalizer, after one that composes accents, unless it does so itself or strips them."""
    steps = normalizers(specification)
    first = steps[0] if steps else {"type": None}
    strips = first.get("lowercase") if first.get("strip_accents") is None else first["strip_accents"]
    if first["type"] in ("NFC", "NFKC", "NFD", "NFKD") or (first["type"] == "BertNormalizer" and strips):
        return dict(specification["normalizer"])
    return {"type": "Sequence", "normalizers": [{"type": "NFC"}, *steps]}


def _guarded(specification: dict[str, Any]) -> dict[str, Any]:
    """Its model. A Unigram vocabulary lists special tokens among its pieces, and would find them in text."""
    model = dict(specification["model"])
    if isinstance(model["vocab"], list):
        special = {entry["content"] for entry in specification.get("added_tokens", []) if entry["special"]}
        model["vocab"] = [[piece, NEVER if piece in special else score] for piece, score in model["vocab"]]
    return model


def _templates(processor: dict[str, Any] | None, vocab_size: int) -> tuple[Template, Template]:
    """What a `post_processor` puts round one text, and round a pair.

    The library post-processes only what it has just encoded, and we often have cut the ids since. So it is
    given texts of one token each, whose ids lie past the vocabulary, and the result is kept as a template.
    """
    texts = {"A": vocab_size, "B": vocab_size + 1}
    model = {"type": "WordLevel", "vocab": texts, "unk_token": "A"}
    library = _library({"version": "1.0", "added_tokens": [], "model": model, "post_processor": processor})
    names: dict[int, int | str] = {index: name for name, index in texts.items()}
    single, pair = (
        [(names.get(index, index), segment) for index, segment in zip(each.ids, each.type_ids, strict=True)]
        for each in library.encode_batch(["A", ("A", "B")])
    )
    return single, pair
