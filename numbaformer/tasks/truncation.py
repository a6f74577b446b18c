"""Whole texts as an encoder reads them: among their special tokens, and cut to its limit with a warning."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from numbaformer.core.layout import Paired
from numbaformer.errors import InputError
from numbaformer.notices import list_lines
from numbaformer.tasks.base import Task

log = logging.getLogger(__name__)

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_MOSTLY_UNKNOWN = 0.25  # of a text's tokens


def room(task: Task, texts: int = 1) -> int:
    """How many tokens of text fit beside the special ones."""
    if (left := task.max_length - len(task.tokenizer.add_special_tokens(*[[]] * texts)[0])) < texts:
        raise InputError(f"a max_length of {task.max_length} leaves no room beside the special tokens")
    return left


def most_characters(task: Task) -> int:
    """A longer text cannot fit, so it need not be tokenised to find that out."""
    return max(20_000, 100 * task.max_length)


def encode_rows(
    task: Task, rows: Sequence[Sequence[str]], lines: Sequence[int], role: str = ""
) -> list[list[int]]:
    """A sequence for each row of one text or two."""
    sequences, cut = cut_to_fit(task, rows, partial(task.tokenizer.encode_batch, special_tokens=False))
    if cut:
        log.warning(truncation(task, [lines[i] for i in cut], role))
    report_unknown(task, sequences, lines)
    return sequences


def cut_to_fit(
    task: Task, rows: Sequence[Sequence[str]], encode: Callable[[list[str]], list[list[int]]]
) -> tuple[list[list[int]], list[int]]:
    """The sequences, and which of them were cut. A pair's longer text is cut first."""
    most = most_characters(task)
    encoded = iter(encode([text[:most] for row in rows for text in row]))
    sequences, cut, rooms = list[list[int]](), [], {count: room(task, count) for count in set(map(len, rows))}
    for index, row in enumerate(rows):
        texts, limit = [next(encoded) for _ in row], rooms[len(row)]
        if sum(map(len, texts)) > limit:
            shorter = min(*map(len, texts), limit // 2) if len(texts) == 2 else 0
            longer = max(range(len(texts)), key=lambda i: (len(texts[i]), i))
            texts = [ids[: limit - shorter if i == longer else shorter] for i, ids in enumerate(texts)]
            cut.append(index)
        elif max(map(len, row)) > most:
            cut.append(index)
        ids, _, second = task.tokenizer.add_special_tokens(*texts)
        sequences.append(Paired(ids, second) if second < len(ids) else ids)
    return sequences, cut


def truncation(task: Task, lines: Sequence[int], role: str) -> str:
    place = f" of the {role} data" if role else ""
    return f"Truncated {list_lines(lines)}{place} to the limit of {task.max_length} tokens."


def report_unknown(task: Task, sequences: Sequence[list[int]], lines: Sequence[int]) -> None:
    """Warn of the texts, among their special tokens, that the vocabulary largely cannot spell."""
    if (unknown := task.tokenizer.unknown_id) is None:
        return
    special = len(task.tokenizer.add_special_tokens([])[0])
    numbered = zip(lines, sequences, strict=True)
    if lost := [
        line for line, ids in numbered if ids.count(unknown) > _MOSTLY_UNKNOWN * max(0, len(ids) - special)
    ]:
        log.warning(
            f"The model's vocabulary cannot spell much of {list_lines(list(dict.fromkeys(lost)))}, so the "
            f"result means little. For another language, use a multilingual model, such as {MULTILINGUAL}."
        )
