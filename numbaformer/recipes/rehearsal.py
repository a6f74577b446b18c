"""Made-up texts that stand in for the data from which a model learned its labels, since that is gone.

They are bred. Random tokens come first, and each label's surest texts are then mixed and
mutated. The result is no language, but its features lie where those of that label's real texts do.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

from numbaformer.core.layout import Paired
from numbaformer.recipes.comparison import texts_between
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.problem_types import Array

Texts: TypeAlias = list[Array]  # the ids of one text, or of a pair's two

_GENERATIONS = 5
_PER_LABEL, _MOST_AT_ONCE = 32, 1024  # texts in a generation
_SHORTEST, _LONGEST = 6, 12  # tokens
_FROM_VOCABULARY, _FROM_DATA = 0.2, 0.15  # the shares of a child's tokens that come from neither parent


class Breeder:
    """`rate` gives `[sequences, labels]`: how surely the model finds each label in each sequence."""

    def __init__(
        self, tokenizer: Tokenizer, rate: Callable[[list[Any]], Array], max_length: int, rng: Generator
    ) -> None:
        self.tokenizer, self.rate, self.max_length, self.rng = tokenizer, rate, max_length, rng
        self.marks = set(tokenizer.add_special_tokens([], [])[0])
        special = [*tokenizer.special_tokens.values(), *self.marks]
        self.vocabulary = np.setdiff1d(np.arange(tokenizer.vocab_size), special)

    def breed(self, inputs: Sequence[Any], names: Sequence[str], avoided: Sequence[int]) -> list[Any]:
        """The best sequences for each label. They begin from the run's `inputs`, and the labels' `names`.

        They get none of the `avoided` tokens, unless from a name.
        """
        if len(allowed := np.setdiff1d(self.vocabulary, avoided)):
            self.vocabulary = allowed
        real = [self._texts_in(ids) for ids in inputs]
        real = [
            [np.where(np.isin(text, avoided), self._any(len(text)), text) for text in row] for row in real
        ]
        sides = max(map(len, real))
        real = [texts for texts in real if len(texts) == sides]
        own = np.concatenate([text for texts in real for text in texts])
        count = max(4, min(_PER_LABEL, _MOST_AT_ONCE // len(names)))

        chosen = self.rng.integers(len(real), size=count * len(names))
        generation = [[self._mutated(text[:_LONGEST], own, 0.8, 0) for text in real[i]] for i in chosen]
        spelled = self.tokenizer.encode_batch(
            [name.replace("_", " ") for name in names], special_tokens=False
        )
        generation += [[np.array(ids)] * sides for ids in spelled if ids]

        kept, ratings = list[Texts](), np.zeros((0, len(names)), np.float32)
        for _ in range(_GENERATIONS):
            kept += generation
            ratings = np.vstack([ratings, self.rate(list(map(self._joined, generation)))])
            best = np.argsort(-ratings, 0, kind="stable")[:count].T  # [labels, count]
            parents = [self.rng.choice(rows[: count // 4 + 1], 2) for rows in best for _ in range(count)]
            generation = [self._child(kept[first], kept[second], own) for first, second in parents]
            survivors = np.unique(best)
            kept, ratings = [kept[i] for i in survivors], ratings[survivors]
        return list(map(self._joined, kept))

    def _texts_in(self, ids: Any) -> Texts:
        runs = [np.array(run) for run in texts_between(ids, self.marks)]
        return runs[: 2 if isinstance(ids, Paired) or len(runs) == 2 else 1] or [self.vocabulary[:1]]

    def _child(self, first: Texts, second: Texts, own: Array) -> Texts:
        texts = []
        for parents in zip(first, second, strict=True):
            length = self.rng.integers(_SHORTEST, _LONGEST + 1)
            inherited = self.rng.choice(np.concatenate(parents), length)
            texts.append(self._mutated(inherited, own, _FROM_VOCABULARY, _FROM_DATA))
        return texts

    def _mutated(self, text: Array, own: Array, from_vocabulary: float, from_data: float) -> Array:
        lots = self.rng.random(len(text))
        text = np.where(lots < from_vocabulary + from_data, self.rng.choice(own, len(text)), text)
        return np.where(lots < from_vocabulary, self._any(len(text)), text)

    def _any(self, count: int) -> Array:
        return self.rng.choice(self.vocabulary, count)

    def _joined(self, texts: Texts) -> Any:
        marks = len(self.tokenizer.add_special_tokens(*([] for _ in texts))[0])
        room = min(_LONGEST, (self.max_length - marks) // len(texts))
        ids, _, second = self.tokenizer.add_special_tokens(*(text[:room].tolist() for text in texts))
        return Paired(ids, second) if len(texts) == 2 else ids
