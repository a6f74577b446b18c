"""Vectors from any encoder: one for each text, or one for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.tasks.base import Engine, Start, Task, for_batches
from numbaformer.tasks.framing import framed
from numbaformer.text.data import Data, Reading
from numbaformer.training.settings import Settings


@dataclass(frozen=True)
class Embed(Task):
    """The task of an encoder with no head. Other tasks' models embed with its defaults."""

    name = "embed"
    pooling: str = "mean"
    normalise: bool = False
    lower_case: bool = False

    @classmethod
    def of(cls, task: Task) -> "Embed":
        return (
            task if isinstance(task, Embed) else cls(task.tokenizer, task.max_length, composes=task.composes)
        )

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> NoReturn:
        raise InputError("embed has nothing to learn from: train an encoder with mlm, classify or tag")

    def predict(self, engine: Engine, texts: Sequence[str], first: int = 1, /, **options: Any) -> NoReturn:
        raise InputError("this encoder has no head: use embed for its vectors, or train with --from")

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> NoReturn:
        self.predict(engine, [])

    def vectors(
        self, engine: Engine, texts: Sequence[str], per_token: bool, first: int = 1
    ) -> list[NDArray[np.float32]]:
        texts = [self.spelled(text).strip() for text in texts]
        rows = [[text.lower() if self.lower_case else text] for text in texts]
        found: dict[int, NDArray[np.float32]] = {}

        def embed(indices: list[int], batch: list[Any]) -> None:
            each = np.split(engine.vectors(batch), np.cumsum([len(ids) for ids in batch])[:-1])
            found.update(zip(indices, each if per_token else map(self._pool, each), strict=True))

        for_batches(engine, framed(self, rows, range(first, first + len(rows))), embed)
        return [found[i] for i in range(len(texts))]

    def _pool(self, tokens: NDArray[np.float32]) -> NDArray[np.float32]:
        kept = {"mean": tokens, "first": tokens[:1], "last": tokens[-1:]}[self.pooling]
        vector: NDArray[np.float32] = kept.sum(0) / max(1, len(kept))
        return vector / max(1e-12, float(np.linalg.norm(vector))) if self.normalise else vector


TASK = Embed
