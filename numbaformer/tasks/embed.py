"""Embeddings from any encoder: one for each text, or one for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.models import Encoder
from numbaformer.ops.pool import Pooling
from numbaformer.tasks.base import Engine, Task, in_batches
from numbaformer.tasks.truncation import encode_rows
from numbaformer.text.tokenizer import Tokenizer, normalizers
from numbaformer.text.words import without_word_cuts


@dataclass(frozen=True)
class Embed(Task):
    """The task of an encoder with no head. Other tasks' models embed with its defaults."""

    name, model_class = "embed", Encoder
    pooling: str = "mean"
    normalise: bool = False
    lower_case: bool = False
    features: int | None = None  # how many of a vector's first features are kept, if not all

    def __post_init__(self) -> None:
        specification = self.tokenizer.specification
        if self.lower_case and {"type": "Lowercase"} not in (steps := normalizers(specification)):
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
            object.__setattr__(self, "tokenizer", Tokenizer({**specification, "normalizer": normalizer}))

    @classmethod
    def of(cls, task: Task) -> "Embed":
        return task if isinstance(task, Embed) else cls(without_word_cuts(task.tokenizer), task.max_length)

    @classmethod
    def read(cls, *_: Any) -> NoReturn:
        raise InputError("embed has nothing to learn from: train an encoder with mlm, classify or tag")

    tokenise = dataset = read  # type: ignore[assignment]

    def predict(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> NoReturn:
        raise InputError("this encoder has no head: use embed for its vectors, or train with --from")

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> NoReturn:
        self.predict(engine, [], [])

    def embeddings(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], per_token: bool = False
    ) -> list[NDArray[np.float32]]:
        found: dict[int, NDArray[np.float32]] = {}

        for indices, batch in in_batches(encode_rows(self, [[text.strip()] for text in texts], lines)):
            each = np.split(engine.embeddings(batch), np.cumsum([len(ids) for ids in batch])[:-1])
            found.update(zip(indices, each if per_token else map(self.pooler.of, each), strict=True))
        return [found[i] for i in range(len(texts))]

    @property
    def pooler(self) -> Pooling:
        return Pooling(self.pooling, self.normalise, self.features)
