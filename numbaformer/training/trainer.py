"""One training step: from a batch to updated weights."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.module import Module
from numbaformer.core.roles import Translates
from numbaformer.core.run import Run, Training, trainable_precision
from numbaformer.core.shared_prefix import count_shared
from numbaformer.core.tensor_files import Pending, pending_weights
from numbaformer.errors import InputError
from numbaformer.kernels import training_projections
from numbaformer.losses import LossFunction
from numbaformer.machine import check_fits
from numbaformer.models import Model
from numbaformer.models.sizes import tape_bytes
from numbaformer.training.optimiser import AdamW

Batches: TypeAlias = Sequence[tuple[Sequences, Any]]


def validation_precision(model: Module) -> str:
    """float32, unless there are frozen weights in bfloat16, which it would have to hold a second time."""
    is_narrow = any(each.storage == "bfloat16" for each in model.parameters().values())
    return "bfloat16" if is_narrow else "float32"


class Trainer:
    """Trains a model on `device`, moving it there; by default, where it already is. `seed` fixes dropout.

    `loss` takes the place of the model's own. If it has a `count_targets`, so does that.
    """

    shares_prefix = False  # as its runs do

    def __init__(
        self,
        model: Model,
        optimiser: AdamW,
        *,
        loss: LossFunction | None = None,
        clip_norm: float | None = 1.0,
        label_smoothing: float = 0.0,
        precision: str = "float32",
        device: str | None = None,
        seed: int = 0,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm must be above 0, not {clip_norm}")
        if loss is not None and not callable(loss):
            raise InputError(f"loss must be a function with the arguments of Model.loss, not {loss!r:.60}")
        self.loss = loss
        self.precision = trainable_precision(precision)
        projections = training_projections(device or model.device, precision)
        projections.compile_ahead()
        self.backend = projections.backend
        self.model, self.optimiser = model.to(self.backend.device), optimiser
        self.clip_norm, self.label_smoothing, self.seed = clip_norm, label_smoothing, seed
        self.stored: Module = model  # the weights that its state holds
        optimiser.attach(model)
        self._most_tokens = 0  # in a batch
        self._translates = isinstance(model, Translates)
        self._tape_bytes = tape_bytes(model) if self.backend.device == "cpu" else 0  # a GPU refuses by itself

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "backend": (self.backend.device, self.precision)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device, precision = state["backend"]
        vars(self).update(state, precision=precision, backend=training_projections(device, precision).backend)

    def step(self, inputs: Sequences, targets: Any = None) -> Loss:
        """One update. Returns the mean loss from before it; only `float(loss)` waits for the device."""
        return self.accumulate([(inputs, targets)])

    def accumulate(self, batches: Batches, candidates: Candidates | None = None) -> Loss:
        """One update from several `(inputs, targets)` in turn, equal to one from them all together."""
        try:
            loss = self._find_gradients(batches, candidates)
            if not any(len(inputs) for inputs, _ in batches):
                raise InputError("the batch has no sequences")
            self.optimiser.step(self.model, self.clip_norm)
        except BaseException:
            for parameter in self.model.parameters().values():  # or half an update would leak into the next
                parameter.zero_gradient()
            raise
        return loss

    def evaluate(self, inputs: Sequences, targets: Any = None) -> Loss:
        """The mean loss with no dropout, no label smoothing and no update."""
        run = Run(self.backend.device, validation_precision(self.model))
        run.shares_prefix = self.shares_prefix
        return self._loss(run, inputs, targets)

    def trim(self) -> None:
        """Beside frozen weights, the pool is much of the memory, so free the blocks of earlier batches."""
        if self.stored is not self.model:
            self._most_tokens = 0
            self.backend.trim()

    def state(self) -> dict[str, NDArray[Any]]:
        """The weights, the moments and the step: all that a trainer on any device needs to go on."""
        return {name: pending.read() for name, pending in self.pending_state().items()}

    def pending_state(self) -> dict[str, Pending]:
        steps = Pending((1,), np.array([self.optimiser.steps]).copy, "I64")
        return {"steps": steps, **pending_weights(self.stored, "weight."), **self.optimiser.pending_moments()}

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        if "steps" not in state:
            raise InputError("the trainer's state has no count of steps")
        self.stored.load_weights(state, "weight.")
        self.optimiser.load_moments(self.model, state)
        self.optimiser.steps = int(state["steps"][0])

    def _find_gradients(self, batches: Batches, candidates: Candidates | None) -> Loss:
        total = self._count_targets(batches) if len(batches) > 1 else None
        return self._backward(batches, 0, total, candidates)

    def _count_targets(self, batches: Batches) -> int:
        count = getattr(self.loss, "count_targets", None) or self.model.count_targets
        return sum(count(*batch) for batch in batches)

    def _loss(self, run: Run, inputs: Sequences, targets: Any, *options: Any) -> Loss:
        """In training the `options` are the label smoothing and the update's count of targets."""
        if self.loss is None:
            return self.model.loss(run, inputs, targets, *options)
        label_smoothing, total = options or (0.0, None)
        loss = self.loss(self.model, run, inputs, targets, label_smoothing, total)
        if not isinstance(loss, Loss):
            raise InputError(f"loss must return a Loss, not a {type(loss).__name__}: reduce it with ops.mean")
        return loss

    def _backward(self, batches: Batches, row: int, total: int | None, candidates: Candidates | None) -> Loss:
        """Add the gradients of an update's rows from `row` on. The whole update has `total` targets."""
        backend, step, summed = self.backend, self.optimiser.steps, Loss({})
        for inputs, targets in batches:
            self._check_size(inputs, targets)
            run = Training(
                backend.device,
                self.precision,
                seed=self.seed,
                step=step,
                first_row=row,
                candidates=candidates,
            )
            run.shares_prefix = self.shares_prefix
            with backend.asynchronous():
                loss = self._loss(run, inputs, targets, self.label_smoothing, total)
                loss.backward()
            summed += loss
            row += len(inputs)
        return summed

    def _check_size(self, inputs: Sequences, targets: Any) -> None:
        with suppress(TypeError):  # the model names what is wrong with a malformed batch
            sides = (inputs, targets) if self._translates else (inputs,)
            tokens = min(sum(map(len, side)) for side in sides)
            tokens -= (len(inputs) - 1) * count_shared(inputs) if self.shares_prefix else 0
            advice = "give its rows to accumulate in smaller batches"
            check_fits(f"a batch of {tokens:,} tokens", tokens * self._tape_bytes, advice)
            if tokens > self._most_tokens:  # smaller batches can borrow the blocks of the largest
                self.trim()
                self._most_tokens = tokens
