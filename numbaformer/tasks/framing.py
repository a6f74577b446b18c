"""Whole texts as an encoder reads them: among their special tokens, and cut to its limit with a warning."""

import logging
from collections.abc import Sequence

from numbaformer.core.layout import Paired
from numbaformer.errors import InputError
from numbaformer.tasks.base import Task
from numbaformer.text.account import list_lines

log = logging.getLogger(__name__)


def room(task: Task, texts: int = 1) -> int:
    """How many tokens of text fit beside the special ones."""
    if (left := task.max_length - len(task.tokenizer.frame(*[[]] * texts)[0])) < texts:
        raise InputError(f"a max_length of {task.max_length} leaves no room beside the special tokens")
    return left


def framed(
    task: Task, rows: Sequence[Sequence[str]], lines: Sequence[int], role: str = ""
) -> list[list[int]]:
    """A sequence for each row of one text or two. A pair's longer text is cut first."""
    encoded = iter(task.tokenizer.encode_batch([text for row in rows for text in row], special_tokens=False))
    sequences, cut, rooms = list[list[int]](), [], {count: room(task, count) for count in set(map(len, rows))}
    for row, line in zip(rows, lines, strict=True):
        texts, limit = [next(encoded) for _ in row], rooms[len(row)]
        if sum(map(len, texts)) > limit:
            cut.append(line)
            shorter = min(*map(len, texts), limit // 2) if len(texts) == 2 else 0
            longer = max(range(len(texts)), key=lambda i: (len(texts[i]), i))
            texts = [ids[: limit - shorter if i == longer else shorter] for i, ids in enumerate(texts)]
        ids, _, second = task.tokenizer.frame(*texts)
        sequences.append(Paired(ids, second) if second < len(ids) else ids)
    if cut:
        place = f" of the {role} data" if role else ""
        log.warning(f"Truncated {list_lines(cut)}{place} to the limit of {task.max_length} tokens.")
    return sequences
