"""Correcting a classifier or a tagger with data that lacks some of its labels, without losing those.

Only the head's rows for the labels in the data change, and as little as they can. If that is not enough, the
whole model is fine-tuned, on the data together with made-up texts that keep the model's earlier answers.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbaformer.data.packed import Packed
from numbaformer.data.tags import OUTSIDE
from numbaformer.errors import InputError
from numbaformer.losses import multi_hot
from numbaformer.models import Classifier, Model, Tagger
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.recipes.base import Prepared, Recipe, Setup
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.least_change import Goal, Head, change_least, decisions, leads
from numbaformer.recipes.probe import read_out
from numbaformer.recipes.rehearsal import Breeder
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import Array
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

ENOUGH_EXAMPLES = 5  # of a label, for the data alone to keep it in mind

_MANY_ROWS = 500  # which repay fine-tuning
_FITTED_ITEMS = 8192  # the head is fitted to about so many at most
_LEAST_LEARNED = 0.75  # the share of its mistakes that the head must mend, or the whole model is fine-tuned
_KNOWN_MARGIN, _NEW_MARGIN = 0.4, 0.6  # of the model's usual lead. A new label has no other examples
_BLAMED_ROWS = 100


class Corrections(Recipe):
    """The recipe of a model with labels. If it labels each token, its labels are these BIO `tags`."""

    def __init__(self, tags: Sequence[str] | None = None) -> None:
        self.tags = tags

    def options(self, settings: Settings, setup: Setup) -> dict[str, Any]:
        """Whether the base model's labels are kept, and whether the data is too thin to keep them known."""
        base = setup.base
        if setup.resumes:
            return {}
        can_keep = setup.tokenizer and not setup.is_own_model and settings.keep_labels is not False
        if not (base and base.labels and can_keep):
            return super().options(settings, setup)

        fewest = self._counts(setup)[: base.labels].min()
        # With validation data of its own, a run's ids may come from the cache, and then no labels were read.
        is_thin = not setup.may_hold_out or (setup.is_valid_given and fewest < ENOUGH_EXAMPLES)
        if not (is_thin if settings.rehearse is None else settings.rehearse):
            return {"keep_labels": True}

        if settings.probes_or_folds:
            raise InputError(
                f"probe and folds need examples of every label of {base.name}: leave them out to correct "
                "that model, or give --no-keep-labels"
            )
        if not set(setup.texts_at_once) & set(base.texts_at_once):
            raise InputError(
                f"{base.name} reads {base.texts_at_once[0]} text(s) a row, but the data has "
                f"{setup.texts_at_once[0]}: check --columns, or give --no-keep-labels"
            )
        # A budget alone is no request to risk the labels that are absent.
        return {"keep_labels": True, "rehearse": True, "keep_start": None if fewest else True}

    def is_slow(self, settings: Settings) -> bool:
        return bool(settings.rehearse)

    def prepare(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> Prepared:
        if not settings.rehearse:
            return Prepared()
        if (outcome := findings.settled()) and not outcome.tunes:  # to go on tuning, it needs its texts again
            return Prepared(outcome)
        assert isinstance(model, Classifier | Tagger)
        model.to(settings.device)
        tags = self.tags
        labelling = Tagging(model, tags) if tags else Labelling(model, setup.labels, self.is_exclusive)
        examples = Correction(labelling, self._counts(setup), settings, setup).run()
        return Prepared(findings.conclude(Outcome(tunes=examples is not None)), ("head.",), examples)

    def validated(self, result: ValidationResult, settings: Settings) -> ValidationResult:
        """Rows that lack some of the labels cannot calibrate them all."""
        return result._replace(scale=1.0, shift=0.0) if settings.rehearse else result

    def _counts(self, setup: Setup) -> Array:
        """Each label's examples. A tag gets the count of its type's words."""
        targets = setup.train.targets or ()
        ids = targets.ids if isinstance(targets, Packed) else np.hstack(list(targets)).astype(int)
        counts = np.bincount(ids[ids != IGNORE_INDEX], minlength=len(setup.labels))
        if self.tags is None:
            return counts
        types = np.unique([tag[2:] for tag in self.tags], return_inverse=True)[1]
        return np.asarray(np.bincount(types, counts)[types], int)


class Labelling:
    """How a classifier's examples meet its head: a sequence is one item, which has a row of features."""

    boldness = 1.0  # times the margins by which corrections are learned

    def __init__(self, model: Classifier | Tagger, names: Sequence[str], is_exclusive: bool) -> None:
        self.model, self.names, self.is_exclusive = model, list(names), is_exclusive
        self.is_one_answer = self.is_exclusive and isinstance(model, Classifier)  # for a whole text

    def features(self, inputs: Sequence[Any]) -> list[Array]:
        """`[items, width]` for each sequence."""
        return read_out(self.model, inputs, self.model.features)

    def flags(self, target: Any) -> Array:
        """`[items, labels]`."""
        return multi_hot([[target] if self.is_exclusive else target], len(self.names))

    def target(self, flags: Array) -> Any:
        return int(flags.argmax()) if self.is_exclusive else np.flatnonzero(flags[0])

    def completed(self, flags: Array, said: Array, is_absent: Array) -> Array:
        """The data says nothing of the labels that it lacks, so what the model `said` of those stands."""
        return flags if self.is_exclusive else np.asarray(flags | (said & is_absent))

    def rows_to_fit(self, counts: Array) -> Array:
        return np.flatnonzero(counts)


class Tagging(Labelling):
    """Each token is an item, and the `names` are BIO tags."""

    boldness = 0.5  # most words are outside every entity, by a lead that no entity has

    def __init__(self, model: Classifier | Tagger, names: Sequence[str]) -> None:
        super().__init__(model, names, is_exclusive=True)
        self.is_outside = np.array(names) == OUTSIDE

    def flags(self, target: Any) -> Array:
        return np.asarray(np.asarray(target)[:, None] == np.arange(len(self.names)))

    def target(self, flags: Array) -> Any:
        return np.where(flags.any(1), flags.argmax(1), IGNORE_INDEX).astype(np.int32)

    def completed(self, flags: Array, said: Array, is_absent: Array) -> Array:
        is_unmarked = flags[:, self.is_outside].any(1) & said[:, is_absent].any(1)
        return np.where(np.expand_dims(is_unmarked, 1), said, flags)

    def rows_to_fit(self, counts: Array) -> Array:
        """Moving O would move every type's edge."""
        return np.flatnonzero(counts * ~self.is_outside)


class Correction:
    """The first `known` labels are the base model's, and the head has that model's rows for them."""

    def __init__(self, labelling: Labelling, counts: Array, settings: Settings, setup: Setup) -> None:
        assert setup.tokenizer
        self.labelling, self.counts, self.known = labelling, counts, setup.known_labels(settings)
        self.train, self.tokenizer = setup.train, setup.tokenizer
        self.settings, self.rng = settings, np.random.default_rng([settings.seed, 6])
        self.head = Head(*(each.numpy() for each in labelling.model.head.parameters().values()))

    def run(self) -> Examples | None:
        """Leaves the model with its corrected head. Returns what to fine-tune on, unless that is enough."""
        log.info("Making up texts that stand in for the data from which the model learned its labels.")
        rows = self._sample()
        inputs = [self.train.inputs[i] for i in rows]
        found = self.labelling.features(inputs)
        wanted = [self._wanted(row, each) for row, each in zip(rows, found, strict=True)]
        made_up = self._breed(inputs, self._blamed(inputs, found, wanted))
        features = self.labelling.features(made_up)
        rehearsed = np.vstack(features)

        goal = self._goal(np.vstack(found), np.vstack(wanted), rehearsed)
        head = change_least(self.head, self.labelling.rows_to_fit(self.counts), goal, rehearsed)
        self.labelling.model.head.load_weights(head._asdict())
        before, after = int(goal.mistakes(self.head).sum()), int(goal.mistakes(head).sum())

        if self.settings.keep_start and self._is_enough(before, after):
            log.info(
                f"The model made {before:,} mistake(s) on your data, and with a corrected head it makes "
                f"{after:,}. To know how good it is, evaluate it on other data, with every label. "
                "--no-keep-start fine-tunes it all, at a risk to the other labels."
            )
            return None
        log.info(
            f"Fine-tuning on your rows, and on {len(made_up):,} made-up ones that keep the other labels."
        )
        return self._with_rehearsal(made_up, features)

    def _sample(self) -> list[int]:
        order = self.rng.permutation(len(self.train))
        count = np.searchsorted(self.train.predictions[order].cumsum(), _FITTED_ITEMS) + 1
        return sorted(order[:count].tolist())

    def _is_enough(self, before: int, after: int) -> bool:
        """Whether to stop at a head that has brought its mistakes from `before` down to `after`."""
        if len(self.train) > _MANY_ROWS:
            # Tuned on some labels alone, a classifier learns that only made-up text has the others.
            return self.labelling.is_one_answer and not self.counts[: self.known].all()
        return after <= (1 - _LEAST_LEARNED) * before

    def _blamed(self, inputs: list[Any], found: list[Array], wanted: list[Array]) -> list[int]:
        """The tokens behind the model's mistakes. Rehearsing those would undo the corrections.

        A tagger's are those that it tags wrongly. In a classifier's row, one is blamed: that which, on its
        own, most surely gives the wrong answer.
        """
        said = list(map(self._said, found))
        if isinstance(self.labelling, Tagging):
            are_wrong = np.concatenate([(due & ~own).any(1) for due, own in zip(wanted, said, strict=True)])
            return list(np.concatenate(inputs)[are_wrong])
        wrong: list[tuple[Array, Array]] = []  # ids, and flags for the labels that they should not get
        for ids, due, own in zip(inputs, wanted, said, strict=True):
            labels = (own & ~due)[0, : self.known]
            if labels.any() and len(wrong) < _BLAMED_ROWS:
                wrong.append((np.asarray(ids), labels))
        if not wrong:
            return []
        tokens = np.unique(np.concatenate([ids for ids, _ in wrong]))
        alone = [self.tokenizer.add_special_tokens([token])[0] for token in tokens.tolist()]
        sureness = self._sureness(np.vstack(self.labelling.features(alone)))
        blamed = []
        for ids, labels in wrong:
            of_each_token = sureness[tokens.searchsorted(ids)][:, labels].max(1)
            blamed.append(int(ids[of_each_token.argmax()]))
        return blamed

    def _breed(self, inputs: Sequence[Any], avoided: list[int]) -> list[Any]:
        def rate(sequences: list[Any]) -> Array:
            return np.stack([self._sureness(each).max(0) for each in self.labelling.features(sequences)])

        breeder = Breeder(self.tokenizer, rate, self.labelling.model.config.max_length, self.rng)
        return breeder.breed(inputs, self.labelling.names[: self.known], avoided)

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

    def _goal(self, features: Array, wanted: Array, rehearsed: Array) -> Goal:
        is_exclusive = self.labelling.is_exclusive
        if is_exclusive:  # a word's later tokens have no tag
            features, wanted = features[wanted.any(1)], wanted[wanted.any(1)]
        lead = float(np.median(leads(self.head.logits(rehearsed)[:, : self.known], is_exclusive)))
        shares = np.where(np.arange(len(self.counts)) < self.known, _KNOWN_MARGIN, _NEW_MARGIN)
        return Goal.to_learn(features, wanted, self.labelling.boldness * lead * shares, is_exclusive)

    def _with_rehearsal(self, made_up: list[Any], features: list[Array]) -> Examples:
        """The data, and the made-up rows with the base model's answers. The fewer repeat, to be as many."""
        labelling, train = self.labelling, self.train
        targets = list(train.targets or ())
        if not labelling.is_one_answer:
            for first in range(0, len(train), _MANY_ROWS):
                block = labelling.features(train.inputs[first : first + _MANY_ROWS])
                for row, found in enumerate(block, first):
                    targets[row] = labelling.target(self._wanted(row, found))

        answers = [labelling.target(self._said(each)) for each in features]
        everything = Examples(
            [*train.inputs, *made_up],
            targets + answers,
            np.append(train.predictions, list(map(len, features))),
            np.append(train.tokens, list(map(len, made_up))),
        )
        real, others = np.split(np.arange(len(everything)), [len(train)])
        count = max(len(real), len(others))
        return everything.among(np.append(np.resize(real, count), np.resize(others, count)))
