"""Guessing the labels of texts from their embeddings, and fitting a head to the guesses.

The labels' names give a first guess. Then, as in k-means, each label's centre moves to the texts that it has,
and those texts are guessed again. A text's nearest neighbours have a say too, and so do the names to the end.
"""

from dataclasses import dataclass

import numpy as np

from numbaformer.core.logits import log_softmax
from numbaformer.inference.scope import unit
from numbaformer.recipes.least_change import Head
from numbaformer.recipes.probe import fit_probe
from numbaformer.training.problem_types import Array, OneLabel

# The weights of the evidence for a label, in logits.
_OF_NAME = 8.0  # times the cosine with its name
_OF_PROBE = 3.0  # times the logit of a probe of the labelled rows
_OF_CENTRE = 14.0  # times the cosine with its centre
_OF_NEIGHBOURS = 3.0  # times the share of the nearest texts that have it
_OF_SIZE = -0.5  # times the logarithm of its share of the texts, so that no label swallows the others

_FIRST_SHARPENING = 2.5  # of the first guess, which has no centres to add to it
_NEIGHBOURS = 10
_ROUNDS = 8
_LEAST_AGREEMENT = 0.5, 0.85  # of a later guess with the first: if that is by names, and if by many rows
_NAME_ROWS = 5  # labelled rows that a label's name is worth in the first guess
_KNOWN_WEIGHT = 3.0  # of a row with a label, in rows without
_COSINES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _SoftLabels(OneLabel):
    """A row's targets are probabilities, times its weight."""

    def loss(self, logits: Array, wanted: Array) -> tuple[Array, Array]:
        log_probs = log_softmax(logits)
        return -(wanted * log_probs).sum(1), wanted.sum(1, keepdims=True) * np.exp(log_probs) - wanted


def fit_with_guesses(names: Array, labelled: Array, flags: Array, unlabelled: Array) -> Head:
    """From the features of each label's name, of the rows with these `flags`, and of the other texts."""
    labels = len(names)
    known = np.vstack([np.eye(labels), flags]).astype(np.float32)
    features = np.vstack([names, labelled, unlabelled])
    prior = _OF_NAME * unit(features) @ unit(names).T
    trust = len(labelled) / (len(labelled) + _NAME_ROWS * labels)  # in those rows, beside the names
    if trust:
        probe = Head(*fit_probe(features[: len(known)], known, _SoftLabels(labels)))
        prior = (1 - trust) * prior + trust * _OF_PROBE * probe.logits(features)

    targets = _guess(features, prior, known, float(np.interp(trust, (0, 1), _LEAST_AGREEMENT)))
    targets[: len(known)] *= _KNOWN_WEIGHT
    return Head(*fit_probe(features, targets, _SoftLabels(labels)))


def _guess(features: Array, prior: Array, known: Array, least_agreement: float) -> Array:
    """`[rows, labels]` probabilities. The first rows keep their `known` ones."""
    vectors = unit(features)
    vectors = unit(vectors - vectors.mean(0))  # what all the texts share tells no label from another
    rows, labels = prior.shape
    count = int(np.clip(rows // labels // 3, 1, _NEIGHBOURS))  # few enough to be of the text's own label
    neighbours = _nearest(vectors, count)

    def votes(guesses: Array) -> Array:
        return np.asarray(_OF_NEIGHBOURS * sum(guesses[each] for each in neighbours.T) / max(count, 5))

    def probabilities(logits: Array) -> Array:
        guesses: Array = np.exp(log_softmax(logits))
        guesses[: len(known)] = known
        return guesses

    first = probabilities(_FIRST_SHARPENING * prior)
    guesses = probabilities(_FIRST_SHARPENING * prior + votes(first))
    for _ in range(_ROUNDS):
        logits = prior + _OF_CENTRE * _cosines_with_centres(vectors, guesses) + votes(guesses)
        sizes = probabilities(logits).sum(0)
        later = probabilities(logits + _OF_SIZE * np.log(sizes))
        # Texts cluster by their topics. If the labels are not topics, the guesses drift away for good.
        if _agreement(first.argmax(1), later.argmax(1), labels) < least_agreement:
            return first
        guesses = later
    return guesses


def _cosines_with_centres(vectors: Array, guesses: Array) -> Array:
    """Each row is left out of the centres that it is compared with, or it would confirm its own guess."""
    totals = guesses.T @ vectors  # [labels, width]
    products = vectors @ totals.T
    squared_lengths = np.square(totals).sum(1) - 2 * guesses * products + np.square(guesses)
    return np.asarray((products - guesses) / np.sqrt(squared_lengths.clip(1e-3)))


def _nearest(vectors: Array, count: int) -> Array:
    """`[rows, count]`: the indices of each row's nearest others."""
    found, at_once = [], max(1, _COSINES_AT_ONCE // len(vectors))
    for first in range(0, len(vectors), at_once):
        cosines = vectors[first : first + at_once] @ vectors.T
        np.fill_diagonal(cosines[:, first:], -np.inf)
        found.append(np.argpartition(cosines, -count, 1)[:, -count:].copy())
    return np.vstack(found)


def _agreement(first: Array, second: Array, labels: int) -> float:
    """Cohen's kappa: 1 if the two always agree, and 0 if they do as often as chance would have it."""
    by_chance = np.bincount(first, minlength=labels) @ np.bincount(second, minlength=labels) / len(first) ** 2
    return float((np.mean(first == second) - by_chance) / max(1e-9, 1 - by_chance))
