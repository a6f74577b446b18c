"""Correcting a classifier or a tagger with data that lacks some of its labels, without losing those.

Only the head's rows for the labels in the data change, and as little as they can. If that is not enough, the
whole model is fine-tuned, on the data together with made-up texts that keep the model's earlier answers.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbaformer.core.run import Run
from numbaformer.data.batching import batch_by_length
from numbaformer.data.packed import Packed
from numbaformer.data.tags import OUTSIDE
from numbaformer.models import Classifier, Tagger
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.models.classifier import multi_hot
from numbaformer.recipes.least_change import Goal, Head, change_least, decisions, leads
from numbaformer.recipes.probe import features_of
from numbaformer.recipes.rehearsal import Breeder
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.objectives import Array
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

ENOUGH_EXAMPLES = 5  # of a label, for the data alone to keep it in mind

_FITTED_ROWS = 500  # the head is fitted to no more, and more repay fine-tuning
_LEAST_LEARNED = 0.9  # the share of its mistakes that the head must mend, or the whole model is fine-tuned
_KNOWN_MARGIN = 0.4  # of the model's usual lead. A new label has no other examples, so it gets all of that
_TOKENS_AT_ONCE = 2048


def count_examples(train: Examples, tags: Sequence[str] | None, labels: int) -> Array:
    """For each label. If the labels are `tags`, each gets the count of its type's words."""
    assert isinstance(train.targets, Packed)
    ids = train.targets.ids
    counts = np.bincount(ids[ids != IGNORE_INDEX], minlength=labels)
    if tags is None:
        return counts
    types = np.unique([tag[2:] for tag in tags], return_inverse=True)[1]
    return np.asarray(np.bincount(types, counts)[types], int)


class Labelling:
    """How a classifier's examples meet its head: a sequence is one item, which has a row of features."""

    def __init__(self, model: Classifier | Tagger, names: Sequence[str]) -> None:
        self.model, self.names = model, list(names)
        self.is_exclusive = not getattr(model, "multi_label", False)

    def features(self, inputs: Sequence[Any]) -> list[Array]:
        """`[items, width]` for each sequence."""
        assert isinstance(self.model, Classifier)
        return list(features_of(self.model, inputs)[:, None])

    def flags(self, target: Any) -> Array:
        """`[items, labels]`."""
        return multi_hot([[target] if self.is_exclusive else target], len(self.names))

    def target(self, flags: Array) -> Any:
        return int(flags.argmax()) if self.is_exclusive else np.flatnonzero(flags[0])

    def completed(self, flags: Array, said: Array, is_absent: Array) -> Array:
        """The data says nothing of the labels that it lacks, so what the model `said` of those stands."""
        return flags if self.is_exclusive else np.asarray(flags | (said & is_absent))

    def counts(self, train: Examples) -> Array:
        return count_examples(train, None, len(self.names))

    def rows_to_fit(self, counts: Array) -> Array:
        return np.flatnonzero(counts)


class Tagging(Labelling):
    """Each token is an item, and the `names` are BIO tags."""

    def __init__(self, model: Tagger, names: Sequence[str]) -> None:
        super().__init__(model, names)
        self.is_outside = np.array(names) == OUTSIDE

    def features(self, inputs: Sequence[Any]) -> list[Array]:
        found, lengths = dict[int, Array](), np.array(list(map(len, inputs)))
        for rows in batch_by_length(lengths, tokens=_TOKENS_AT_ONCE):
            tokens = Run(self.model.device).tokens([inputs[i] for i in rows.tolist()])
            features = self.model.features(self.model.encode(tokens)).numpy()
            found.update(zip(rows.tolist(), np.split(features, lengths[rows].cumsum()[:-1]), strict=True))
        return [found[i] for i in range(len(inputs))]

    def flags(self, target: Any) -> Array:
        return np.asarray(np.asarray(target)[:, None] == np.arange(len(self.names)))

    def target(self, flags: Array) -> Any:
        return np.where(flags.any(1), flags.argmax(1), IGNORE_INDEX).astype(np.int32)

    def completed(self, flags: Array, said: Array, is_absent: Array) -> Array:
        is_unmarked = flags[:, self.is_outside].any(1) & said[:, is_absent].any(1)
        return np.where(is_unmarked[:, None], said, flags)

    def counts(self, train: Examples) -> Array:
        return count_examples(train, self.names, len(self.names))

    def rows_to_fit(self, counts: Array) -> Array:
        """Moving O would move every type's edge."""
        return np.flatnonzero(counts * ~self.is_outside)


class Correction:
    """The first `known` labels are the base model's, and the head has that model's rows for them."""

    def __init__(
        self, labelling: Labelling, known: int, train: Examples, tokenizer: Tokenizer, settings: Settings
    ) -> None:
        self.labelling, self.known, self.train, self.tokenizer = labelling, known, train, tokenizer
        self.settings, self.rng = settings, np.random.default_rng([settings.seed, 6])
        self.head = Head(*(each.numpy() for each in labelling.model.head.parameters().values()))
        self.counts = labelling.counts(train)

    def run(self) -> Examples | None:
        """Leaves the model with its corrected head. Returns what to fine-tune on, unless that is enough."""
        log.info("Making up texts that stand in for the data from which the model learned its labels.")
        rows = self._sample()
        made_up = self._breed([self.train.inputs[i] for i in rows])
        features = self.labelling.features(made_up)
        rehearsed = np.vstack(features)

        goal = self._goal(rows, rehearsed)
        head = change_least(self.head, self.labelling.rows_to_fit(self.counts), goal, rehearsed)
        self.labelling.model.head.load_weights(head._asdict())
        before, after = int(goal.mistakes(self.head).sum()), int(goal.mistakes(head).sum())

        is_learned = len(rows) == len(self.train) and after <= (1 - _LEAST_LEARNED) * before
        if is_learned and self.settings.keep_start:
            log.info(
                f"The model made {before:,} mistake(s) on your data, and with a corrected head it makes "
                f"{after:,}. To know how good it is, evaluate it on other data, with every label."
            )
            return None
        log.info(
            f"Fine-tuning on your rows, and on {len(made_up):,} made-up ones that keep the other labels."
        )
        return self._with_rehearsal(made_up, features)

    def _sample(self) -> list[int]:
        return sorted(self.rng.permutation(len(self.train))[:_FITTED_ROWS].tolist())

    def _breed(self, inputs: Sequence[Any]) -> list[Any]:
        def rate(sequences: list[Any]) -> Array:
            return np.stack([self._sureness(each).max(0) for each in self.labelling.features(sequences)])

        breeder = Breeder(self.tokenizer, rate, self.labelling.model.config.max_length, self.rng)
        return breeder.breed(inputs, self.labelling.names[: self.known])

    def _sureness(self, features: Array) -> Array:
        """`[items, known labels]`, which grows with each label's probability in the base model."""
        logits = self.head.logits(features)[:, : self.known]
        return (
            logits - np.logaddexp.reduce(logits, 1, keepdims=True) if self.labelling.is_exclusive else logits
        )

    def _said(self, features: Array) -> Array:
        """The base model's answers."""
        flags = np.zeros((len(features), len(self.counts)), bool)
        logits = self.head.logits(features)[:, : self.known]
        flags[:, : self.known] = decisions(logits, self.labelling.is_exclusive)
        return flags

    def _wanted(self, row: int, features: Array) -> Array:
        flags = self.labelling.flags((self.train.targets or ())[row])
        return self.labelling.completed(flags, self._said(features), self.counts == 0)

    def _goal(self, rows: list[int], rehearsed: Array) -> Goal:
        is_exclusive = self.labelling.is_exclusive
        found = self.labelling.features([self.train.inputs[i] for i in rows])
        features = np.vstack(found)
        wanted = np.vstack([self._wanted(row, each) for row, each in zip(rows, found, strict=True)])
        if is_exclusive:  # a word's later tokens have no tag
            features, wanted = features[wanted.any(1)], wanted[wanted.any(1)]
        lead = float(np.median(leads(self.head.logits(rehearsed)[:, : self.known], is_exclusive)))
        shares = np.where(np.arange(len(self.counts)) < self.known, _KNOWN_MARGIN, 1.0)
        return Goal(features, wanted, np.maximum(1, lead * shares).astype(np.float32), is_exclusive)

    def _with_rehearsal(self, made_up: list[Any], features: list[Array]) -> Examples:
        """The data, and about as many made-up rows or more, which have the base model's answers."""
        labelling, train = self.labelling, self.train
        targets = list(train.targets or ())
        if isinstance(labelling, Tagging) or not labelling.is_exclusive:
            for first in range(0, len(train), _FITTED_ROWS):
                for row, found in enumerate(
                    labelling.features(train.inputs[first : first + _FITTED_ROWS]), first
                ):
                    targets[row] = labelling.target(self._wanted(row, found))

        repeats = max(1, len(train) // len(made_up))
        inputs = made_up * repeats
        targets += [labelling.target(self._said(each)) for each in features] * repeats
        predictions = np.append(train.predictions, [len(each) for each in features] * repeats)
        tokens = np.append(train.tokens, list(map(len, inputs)))
        return Examples([*train.inputs, *inputs], targets, predictions, tokens)
