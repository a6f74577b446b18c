"""Distilling an encoder. The student learns the teacher's outputs, and also its embedding of every token.

One text then teaches thousands of numbers, where its label would teach one (Jiao and others, 2020).
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbaformer import ops
from numbaformer.core.layout import Paired
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.inference.passes import by_sequence, finite, in_batches
from numbaformer.models import Encoder
from numbaformer.recipes.imitation import SoftTargets, Vectors
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import Array

_TOKENS_AT_ONCE = 2048
_SAMPLED_TOKENS = 12_000  # on which the projection and the student's head are fitted
_STATES_WEIGHT = 24.0  # on the share of the embeddings' variance that the student misses
_MEANS_WEIGHT = 2.0  # in the projection, of the texts' mean embeddings beside the tokens' own
_RIDGE = 1e-2
_QUIET_BLOCKS = 0.3  # times the usual first weights of the layers that add to the residual stream


class Lesson(NamedTuple):
    """What the teacher makes of one sequence."""

    states: Array  # [tokens, the student's width]
    outputs: Array  # one row, or one for each token


@dataclass(frozen=True)
class Lessons(Examples):
    """Examples whose targets are `Lesson`s."""

    def digest(self) -> str:
        digest = hashlib.sha256()
        for ids, lesson in zip(self.inputs, self.targets or (), strict=True):
            digest.update(np.array(ids, np.int32).tobytes() + lesson.outputs.tobytes())
        return digest.hexdigest()


class Teacher:
    """A model, as a student sees it. The student's token `i` is the teacher's `kept[i]`.

    `sample` has some sequences of the student's tokens, in a random order. `width` is the student's, if that
    is not the teacher's own.
    """

    def __init__(
        self,
        model: Encoder,
        precision: str,
        imitation: SoftTargets,
        kept: Array,
        sample: Sequence[Any],
        width: int | None = None,
    ) -> None:
        self.model, self.precision, self.imitation, self.kept = model, precision, imitation, kept
        self.basis: Array | None = None  # from its features to the student's
        self.scale, self.shift = 1.0, 0.0  # of its outputs

        enough = int(np.searchsorted(np.cumsum(list(map(len, sample))), _SAMPLED_TOKENS)) + 1
        whole = self._lessons(sample[:enough], np.float32)
        self.scale, self.shift = imitation.units(np.vstack([each.outputs for each in whole]))
        if width is not None:
            self.basis = _principal_axes([each.states for each in whole], width)
        self.sample = [self._as_taught(*lesson) for lesson in whole]
        self.variance = float(np.vstack([each.states for each in self.sample]).var(0).sum()) or 1.0

    def examples(self, inputs: Sequence[Any], report: Callable[[float], None] | None = None) -> Lessons:
        """`report` is told the share that is done."""
        lessons = self._lessons(inputs, np.float16, report)
        return Lessons(inputs, lessons, np.ones(len(inputs), np.int64), np.array(list(map(len, inputs))))

    def _lessons(
        self, inputs: Sequence[Any], dtype: Any, report: Callable[[float], None] | None = None
    ) -> list[Lesson]:
        found: dict[int, Lesson] = {}
        done, total = 0, sum(map(len, inputs))
        for indices, batch in in_batches(inputs, _TOKENS_AT_ONCE):
            run = Run(self.model.device, self.precision, for_encoder=True)
            hidden = self.model.encode(run.inputs(list(map(self._own_ids, batch))))
            outputs = self.imitation.outputs(self.model, hidden)
            taught = self._as_taught(finite(hidden.numpy(), "embeddings"), finite(outputs.numpy()))
            states = by_sequence(taught.states.astype(dtype), hidden.layout.lengths.tolist())
            rows = by_sequence(taught.outputs.astype(dtype), outputs.layout.lengths.tolist())
            found.update(zip(indices, map(Lesson, states, rows), strict=True))
            done += len(taught.states)
            if report:
                report(done / total)
        return [found[index] for index in range(len(inputs))]

    def _own_ids(self, ids: Any) -> Any:
        own = self.kept[ids].tolist()
        return Paired(own, ids.second) if isinstance(ids, Paired) else own

    def _as_taught(self, states: Array, outputs: Array) -> Lesson:
        if self.basis is not None:
            states = states @ self.basis
            outputs = outputs @ self.basis if isinstance(self.imitation, Vectors) else outputs
        return Lesson(states, (outputs - self.shift) / self.scale)

    def start_shallow(self, student: Any) -> None:
        """The student has the teacher's weights already. Its head is put in the units that are taught."""
        # Many of the table's rows are in no text, and would fall out of step with those that are.
        student.embedding.table.trainable = False
        if not isinstance(self.imitation, Vectors):
            weight, bias = student.head.weight, student.head.bias
            weight.assign(weight.numpy() / self.scale)
            bias.assign((bias.numpy() - self.shift) / self.scale)

    def start_narrow(self, student: Any, tokenizer: Tokenizer) -> None:
        """The student begins as a bag of words: a token's row is the teacher's embedding of it alone."""
        alone = [tokenizer.add_special_tokens([token])[0] for token in range(len(self.kept))]
        place = tokenizer.add_special_tokens([0])[1]
        student.embedding.table.assign([each.states[place] for each in self._lessons(alone, np.float32)])
        for name, parameter in student.parameters().items():
            if name.endswith(("attention.output.weight", "feed_forward.contract.weight")):
                parameter.assign(_QUIET_BLOCKS * parameter.numpy())
        if not isinstance(self.imitation, Vectors):
            self._fit_head(student)

    def _fit_head(self, student: Any) -> None:
        """Ridge regression, from the embeddings that the student is about to learn."""
        features = student.features(Run().tensor([each.states for each in self.sample])).numpy()
        outputs = np.vstack([each.outputs for each in self.sample])
        centre = features.mean(0)
        x = (features - centre).astype(np.float64)
        covariance = x.T @ x
        penalty = _RIDGE * np.trace(covariance) / len(covariance) + 1e-6
        weight = np.linalg.solve(covariance + penalty * np.eye(len(covariance)), x.T @ outputs).T
        student.head.load_weights({"weight": weight, "bias": outputs.mean(0) - weight @ centre})


@dataclass(frozen=True)
class StudentLoss:
    imitation: SoftTargets
    variance: float  # of the teacher's embeddings, summed over their features

    def __call__(self, model: Any, run: Run, inputs: Any, lessons: Sequence[Lesson], *_: Any) -> Loss:
        hidden = model.encode(run.inputs(inputs, "inputs"))
        states = np.vstack([each.states for each in lessons], dtype=np.float32)
        outputs = np.vstack([each.outputs for each in lessons], dtype=np.float32)
        on_outputs = self.imitation.loss(self.imitation.outputs(model, hidden), outputs)
        return on_outputs + ops.squared_error(hidden, states) * (_STATES_WEIGHT / self.variance)


def _principal_axes(states: Sequence[Array], width: int) -> Array:
    """`[the teacher's width, width]`, which keeps the most of the tokens' embeddings and of their means.

    It does not centre them, since that would change their cosines. Its outputs have a mean square of 1.
    """

    def moments(rows: Array) -> Array:
        return np.asarray(rows.T @ rows / max(1e-12, float(np.square(rows).sum())))

    tokens, means = np.vstack(states), np.array([each.mean(0) for each in states])
    _, axes = np.linalg.eigh(moments(tokens) + _MEANS_WEIGHT * moments(means))  # the least first
    axes = axes[:, -width:]
    axes = np.pad(axes, ((0, 0), (0, width - axes.shape[1])))
    # A rotation gives every feature about the same variance, which a norm and 8-bit products both prefer.
    rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))
    basis = (axes @ rotation).astype(np.float32)
    return np.asarray(basis / (np.sqrt(np.square(tokens @ basis).mean()) or 1))
