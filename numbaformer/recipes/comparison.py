"""Teaching an embedder to compare two texts that it reads together, with no labels.

It has only ever read one text at a time, so it would memorise a few labelled pairs. But it knows how alike
any two texts are, by the cosine of their embeddings. It learns to give that cosine for made-up pairs, and the
head that is then fitted finds the likeness among its features.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Paired, Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.probe import read_out
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training import schedules
from numbaformer.training.examples import Batch
from numbaformer.training.loop import make_trainer, take_steps
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

Ids = list[int]

_STEPS, _ROWS = 125, 16
_LONGEST = 40  # tokens of a made-up text, which bounds the time
_LR_FACTOR = 2  # on the run's own rate, which is low so that few labels are not memorised


class _Likeness(Model):
    """The predictor's encoder, under a head of its own."""

    def __init__(self, predictor: SequencePredictor, rng: Generator) -> None:
        self.config, self.predictor = predictor.config, predictor
        self.head = nn.Linear(self.config.width, 1, rng)
        self.head.weight.assign(0.3 * self.head.weight.numpy())

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Any,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        features = self.predictor.features(self.predictor.encode(run.tokens(inputs)))
        return ops.squared_error(self.head(features), targets, total=total)


def learn_to_compare(
    model: SequencePredictor, inputs: Sequence[Ids], tokenizer: Tokenizer, settings: Settings
) -> None:
    """`inputs` are the run's pairs, among their special tokens."""
    rng, special = np.random.default_rng([settings.seed, 5]), tokenizer.add_special_tokens([], [])[0]
    rows = (texts_between(ids, special) for ids in inputs)
    if not (real := [texts for texts in rows if len(texts) == 2]):
        return
    log.info("Learning to compare two texts, on pairs that are made up from yours.")
    longest = min(_LONGEST, (model.config.max_length - len(special)) // 2)
    pairs = list(islice(_made_up(real, longest, rng), _STEPS * _ROWS))

    alone = [[tokenizer.add_special_tokens(text)[0] for text in side] for side in zip(*pairs, strict=True)]
    u, v = (np.vstack(read_out(model, side, _embedding)) for side in alone)
    cosines = (u * v).sum(1, keepdims=True)
    wanted = (cosines - cosines.mean()) / max(1e-6, cosines.std())
    joined = [
        Paired(ids, second) for ids, _, second in (tokenizer.add_special_tokens(*pair) for pair in pairs)
    ]

    trainer = make_trainer(_Likeness(model, rng), settings.updated({"lr": _LR_FACTOR * (settings.lr or 0.0)}))
    trainer.optimiser.schedule = schedules.linear_decay(_STEPS // 10, _STEPS)

    def update(first: int) -> list[Batch]:
        rows = joined[first : first + _ROWS]
        return [Batch(rows, list(wanted[first : first + _ROWS]), len(rows), sum(map(len, rows)))]

    take_steps(trainer, map(update, range(0, len(pairs), _ROWS)), _STEPS)


def texts_between(ids: Sequence[int], special: Collection[int]) -> list[Ids]:
    """The runs of ids that the special tokens set apart."""
    return [list(run) for is_special, run in groupby(ids, special.__contains__) if not is_special]


def _embedding(hidden: Tensor) -> Tensor:
    return ops.l2_normalise(ops.pool(hidden, "mean"))


def _made_up(real: Sequence[Sequence[Ids]], longest: int, rng: Generator) -> Iterator[tuple[Ids, Ids]]:
    """A text with an edited copy of itself, with its own partner, or with any other: from alike to unlike."""
    tokens = np.concatenate([text for pair in real for text in pair])

    def pick(count: int) -> int:
        return int(rng.integers(count))

    def part(text: Ids) -> Ids:
        start = pick(max(0, len(text) - longest) + 1)
        return text[start : start + longest]

    def edited(text: Ids, share: float) -> Ids:
        """That share of its tokens is deleted, replaced, or has another put before it."""
        found: Ids = []
        others, lots = rng.choice(tokens, len(text)).tolist(), rng.random(len(text))
        for token, other, lot in zip(text, others, lots, strict=True):
            if lot >= share:
                found.append(token)
            else:
                edits: list[Ids] = [[], [other], [other, token]]
                found += edits[int(3 * lot / share)]
        return found[:longest] or text

    while True:
        pair, side, kind = real[pick(len(real))], pick(2), rng.random()
        first = edited(part(pair[side]), 0.3 * rng.random())
        if kind < 0.5:
            second = edited(first, 0.8 * rng.random() ** 1.5)
        elif kind < 0.85:
            second = edited(part(pair[1 - side]), 0.3 * rng.random())
        else:
            second = part(real[pick(len(real))][pick(2)])
        yield (first, second) if rng.random() < 0.5 else (second, first)
