"""Whole texts as an encoder reads them: among their special tokens, and what is lost of them on the way."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import ClassVar, Protocol

from numbaformer.core.layout import Paired
from numbaformer.errors import InputError
from numbaformer.notices import Notice, list_lines
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import composed

Encode = Callable[[list[str]], list[list[int]]]

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_MOST_LETTERS_LOST, _MOST_CHARACTERS_LOST = 0.25, 0.5  # a few lost emoji leave a text's sense
_MULTILINGUAL_SIZE = 100_000  # tokens. A vocabulary for one language has about a third of that
_CHARACTERS_AT_ONCE = 100_000


class TextReader(Protocol):
    """A task, as far as its vocabulary and its limit go."""

    template: ClassVar[str]

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def max_length(self) -> int: ...


def room(task: TextReader, texts: int = 1) -> int:
    """How many tokens of text fit beside the special ones."""
    if (left := task.max_length - len(task.tokenizer.add_special_tokens(*[[]] * texts)[0])) < texts:
        raise InputError(f"a max_length of {task.max_length} leaves no room beside the special tokens")
    return left


def most_characters(task: TextReader) -> int:
    """A longer text cannot fit, so it need not be tokenised to find that out."""
    return max(20_000, 100 * task.max_length)


def with_special_tokens(task: TextReader, texts: Sequence[Sequence[int]]) -> list[int]:
    ids, _, second = task.tokenizer.add_special_tokens(*texts)
    return Paired(ids, second) if second < len(ids) else ids


def cut_to_fit(
    task: TextReader, rows: Sequence[Sequence[str]], side: str = "right", encode: Encode | None = None
) -> tuple[list[list[int]], list[int]]:
    """A sequence for each row of one text or two, and which rows were cut. A pair's longer text is cut first.

    A text loses its end, or on the `side` "left" its start.
    """
    encode = encode or partial(task.tokenizer.encode_batch, special_tokens=False)
    most = most_characters(task)
    encoded = iter(encode([text[kept(text, most, side)] for row in rows for text in row]))
    rooms = {count: room(task, count) for count in set(map(len, rows))}
    sequences, cut = [], []
    for index, row in enumerate(rows):
        texts, limit = [next(encoded) for _ in row], rooms[len(row)]
        if sum(map(len, texts)) > limit:
            shorter = min(*map(len, texts), limit // 2) if len(texts) == 2 else 0
            longer = max(range(len(texts)), key=lambda i: (len(texts[i]), i))
            sizes = [limit - shorter if i == longer else shorter for i in range(len(texts))]
            texts = [ids[kept(ids, size, side)] for ids, size in zip(texts, sizes, strict=True)]
            cut.append(index)
        elif max(map(len, row)) > most:
            cut.append(index)
        sequences.append(with_special_tokens(task, texts))
    return sequences, cut


def kept(whole: Sized, size: int, side: str) -> slice:
    """What is left of a text or its ids, when they are cut to `size` on this side."""
    return slice(max(0, len(whole) - size), None) if side == "left" else slice(size)


def truncated(task: TextReader, noun: str = "text") -> Notice:
    message = f"The {noun} was truncated to the limit of {task.max_length} tokens."
    return {"code": "truncated", "message": message}


def truncation(task: TextReader, lines: Sequence[int], role: str) -> str:
    """The warning about a run's data, which has no results to carry notices."""
    return f"Truncated {list_lines(lines)} of the {role} data to the limit of {task.max_length} tokens."


def unknown_text(
    task: TextReader, texts: Sequence[str], sequences: Sequence[Sequence[int]], noun: str = "text"
) -> list[list[Notice]]:
    """For each text, a notice if the vocabulary cannot spell much of it, or else none.

    `sequences` are the texts' ids. Only a text whose ids hold the unknown token is looked at.
    """
    tokenizer, unknown = task.tokenizer, task.tokenizer.unknown_id
    notices: list[list[Notice]] = [[] for _ in texts]
    if unknown is None:
        return notices
    for own, text, ids in zip(notices, texts, sequences, strict=True):
        if unknown not in ids:
            continue
        letters, characters = lost_shares(tokenizer, text)
        message = f"The model's vocabulary cannot spell much of the {noun}, so the result means little."
        if letters > _MOST_LETTERS_LOST and task.template == "encoder" and not is_multilingual(tokenizer):
            message += f" For another language, use a multilingual model, such as {MULTILINGUAL}."
        if letters > _MOST_LETTERS_LOST or characters > _MOST_CHARACTERS_LOST:
            own.append({"code": "unknown_text", "message": message})
    return notices


def lost_shares(tokenizer: Tokenizer, text: str) -> tuple[float, float]:
    """The share of a text's letters and digits that its ids do not spell, and that of all its characters.

    Counting tokens would mislead, since one unknown token may stand for a whole sentence.
    """
    unknown, spelled = tokenizer.unknown_id, ""
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        ids = tokenizer.encode(text[start : start + _CHARACTERS_AT_ONCE], special_tokens=False)
        spelled += tokenizer.decode(index for index in ids if index != unknown)
    counts = zip(_count_characters(text), _count_characters(spelled), strict=True)
    letters, characters = (max(0, given - left) / max(1, given) for given, left in counts)
    return letters, characters


def is_multilingual(tokenizer: Tokenizer) -> bool:
    return tokenizer.vocab_size > _MULTILINGUAL_SIZE


def _count_characters(text: str) -> tuple[int, int]:
    """Its letters and digits; and those with its punctuation and symbols. Normalizers drop the rest."""
    kinds = Counter(unicodedata.category(character)[0] for character in composed(text))
    letters = kinds["L"] + kinds["N"]
    return letters, letters + kinds["P"] + kinds["S"]
