"""The texts that a student learns from, and those on which it is compared with its teacher."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numbaformer.data.inputs import read_inputs
from numbaformer.data.sources import Data, Reading, paths_of
from numbaformer.errors import InputError
from numbaformer.inference.truncation import cut_to_fit, most_characters, unknown_text
from numbaformer.tasks.base import Task
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_FEWEST = 40
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 500


def read_texts(task: Task, data: Data, settings: Settings) -> tuple[list[Any], list[Any]]:
    """Each distinct text once, in a random order. One in twenty is held out."""
    found = (_stripped(task, text) for text in task.checked(_contents(task, data, settings)))
    distinct = [text for text in dict.fromkeys(found) if "".join(text)]
    if counts := {len(as_row(text)) for text in distinct} - set(task.texts_at_once):
        raise InputError(
            f"some rows have {min(counts)} text(s), but the teacher takes {task.texts_at_once[0]}: "
            "choose them with --columns"
        )
    if task.answers:
        distinct = _short_enough(task, distinct, settings.prefix or getattr(task, "prefix", ""))
    if len(distinct) < _FEWEST:
        raise InputError(
            f"{len(distinct)} different text(s) are too few to distil from. A student needs a few thousand, "
            "like those that it will meet. They need no labels"
        )

    shuffled = [distinct[i] for i in np.random.default_rng([settings.seed, 7]).permutation(len(distinct))]
    count = int(np.clip(len(shuffled) // 20, _FEWEST_HELD_OUT, _MOST_HELD_OUT))
    _check_spelling(task, shuffled[:count])
    return shuffled[count:], shuffled[:count]


def as_row(text: Any) -> list[str]:
    """One text, or the two of a pair."""
    return [text] if isinstance(text, str) else list(text)


def _contents(task: Task, data: Data, settings: Settings) -> Any:
    """A list of strings holds texts, as it does for `predict`."""
    are_texts = isinstance(data, list | tuple) and all(isinstance(each, str) for each in data)
    if are_texts or (paths := paths_of(data)) is None:
        return data
    reading = Reading(settings.columns, settings.header, settings.encoding, settings.delimiter, task.columns)
    texts = []
    for path in paths:
        for block in read_inputs(Path(path), task.inputs, reading, whole=True):
            texts += block.texts
    return texts


def _stripped(task: Task, text: Any) -> Any:
    """A tab separates a pair's texts, if the model takes pairs. A huge text loses what no model reads."""
    if isinstance(text, str) and 2 in task.texts_at_once and text.count("\t") == 1:
        text = text.split("\t")
    parts = tuple(part.strip()[: most_characters(task)] for part in as_row(text))
    return parts[0] if len(parts) == 1 else parts


def _short_enough(task: Task, texts: list[str], prefix: str) -> list[str]:
    """An encoder learns from the start of a long text, but a model that writes must read it all."""
    too_long = set(cut_to_fit(task, [[prefix + text] for text in texts])[1])
    if too_long:
        log.warning(f"Left out {len(too_long):,} text(s) of over {task.max_length} tokens.")
    return [text for index, text in enumerate(texts) if index not in too_long]


def _check_spelling(task: Task, sample: Sequence[Any]) -> None:
    texts = [as_row(text)[0] for text in sample]
    noticed = [each for each in unknown_text(task, texts, task.tokenizer.encode_batch(texts)) if each]
    if len(noticed) > len(texts) / 2:
        raise InputError(f"the teacher cannot read most of these texts. {noticed[0][0]['message']}")
