"""Zero-shot classification: by the labels' names or descriptions, with no training.

An embedder gives the label that is nearest to the text. A model of entailment (NLI) reads the text with a
sentence about each label, and gives the one that follows from it best (Yin and others, 2019).
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.label_names import Descriptions, in_words
from numbaformer.data.spool import in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.truncation import room
from numbaformer.notices import Notice
from numbaformer.tasks.base import Engine, Task
from numbaformer.tasks.classify import Classify, MultiLabel
from numbaformer.tasks.common.named_labels import check_readable
from numbaformer.tasks.common.sequence import Texts
from numbaformer.tasks.embed import Embed
from numbaformer.training.retrieval import similarities

Logits = NDArray[np.float32]

_COSINE_SCALE = 20.0  # that of the contrastive loss, with which most embedders are trained
_HYPOTHESIS = "This example is {}."
_PAIRS_AT_ONCE = 4096


def zero_shot(task: Task, labels: Descriptions) -> Classify:
    """A classifier of these labels, which runs on the engine of the `task`."""
    fields: dict[str, Any] = {"labels": list(labels), "pairs": False, "columns": task.columns}
    if isinstance(task, Embed) and task.reads_text:
        texts = [description or in_words(name) for name, description in labels.items()]
        check_readable(task, texts)
        return BySimilarity(task.tokenizer, task.max_length, **fields, embedder=task, label_texts=texts)
    if isinstance(task, Classify) and not isinstance(task, MultiLabel) and _entailment(task) is not None:
        check_readable(task, [description or in_words(name) for name, description in labels.items()])
        texts = [description or _HYPOTHESIS.format(in_words(name)) for name, description in labels.items()]
        if max(map(len, map(task.own_ids, texts))) > room(task, 2) // 2:
            raise InputError(f"a label may take at most half of the model's {task.max_length} tokens")
        return ByEntailment(task.tokenizer, task.max_length, **fields, nli=task, hypotheses=texts)
    has_own = " It gives its own labels without that option." if task.label_names else ""
    raise InputError(
        "labels needs a sentence embedder, such as sentence-transformers/all-MiniLM-L6-v2, or a model of "
        f"entailment, such as cross-encoder/nli-MiniLM2-L6-H768, and this model's task is "
        f"{task.name}.{has_own}"
    )


@dataclass(frozen=True)
class ZeroShot(Classify):
    """A long text is cut to the model's limit, and gets a notice."""

    def truncates(self, options: Any, *others: str) -> bool:
        super().truncates(options, *others)
        return True

    @abstractmethod
    def _read(
        self, engine: Engine, rows: Sequence[Texts], truncate: bool
    ) -> tuple[Logits, list[list[Notice]]]:
        """`[rows, labels]`, and each row's notices."""


@dataclass(frozen=True, kw_only=True)
class BySimilarity(ZeroShot):
    embedder: Embed
    label_texts: list[str]
    _label_vectors: list[Logits] = field(default_factory=list, init=False)  # once the first text is read

    def _read(
        self, engine: Engine, rows: Sequence[Texts], truncate: bool
    ) -> tuple[Logits, list[list[Notice]]]:
        if not self._label_vectors:
            embedded = self.embedder.details(engine, self.label_texts, ())
            self._label_vectors[:] = [each["prediction"] for each in embedded]
        found = self.embedder.details(engine, [text for [text] in rows], ())
        vectors = np.stack([each["prediction"] for each in found])
        cosines = similarities(vectors, np.stack(self._label_vectors), "cosine")
        return np.asarray(_COSINE_SCALE * cosines, np.float32), [each.get("notices", []) for each in found]


@dataclass(frozen=True, kw_only=True)
class ByEntailment(ZeroShot):
    nli: Classify
    hypotheses: list[str]

    def _read(
        self, engine: Engine, rows: Sequence[Texts], truncate: bool
    ) -> tuple[Logits, list[list[Notice]]]:
        """As in transformers' pipeline, the labels compete by their logits of entailment."""
        logits, notices, count = [], [], len(self.hypotheses)
        for block in in_blocks(rows, max(1, _PAIRS_AT_ONCE // count)):
            pairs = [(text, hypothesis) for [text] in block for hypothesis in self.hypotheses]
            found, of_pairs = self.nli._read(engine, pairs, truncate)
            logits.append(found[:, _entailment(self.nli)].reshape(-1, count))
            notices += [[notice for own in each for notice in own] for each in in_blocks(of_pairs, count)]
        return np.vstack(logits), notices


def _entailment(task: Classify) -> int | None:
    """The index of that label, if the task has it and reads pairs."""
    found = [i for i, label in enumerate(task.labels) if label.lower().startswith("entail")]
    return found[0] if found and 2 in task.texts_at_once else None
