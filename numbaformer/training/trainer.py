"""One training step: from lists of token ids to updated weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Sequences
from numbaformer.core.run import Run, Training, trainable_precision
from numbaformer.core.tensor import Loss
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.training.optimiser import AdamW


class Trainer:
    """Trains a model on `device`, moving it there; by default, where it already is. `seed` fixes dropout."""

    def __init__(
        self,
        model: Model,
        optimiser: AdamW,
        *,
        clip_norm: float | None = 1.0,
        label_smoothing: float = 0.0,
        precision: str = "float32",
        device: str | None = None,
        seed: int = 0,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm must be above 0, not {clip_norm}")
        self.backend = get_backend(device or model.device, trainable_precision(precision))
        self.model, self.optimiser = model.to(self.backend.device), optimiser
        self.clip_norm, self.label_smoothing, self.seed = clip_norm, label_smoothing, seed
        optimiser.attach(model)

    def step(self, inputs: Sequences, targets: Any = None) -> Loss:
        """One update. Returns the mean loss from before it; only `float(loss)` waits for the device."""
        return self.accumulate([(inputs, targets)])

    def accumulate(self, batches: Sequence[tuple[Sequences, Any]]) -> Loss:
        """One update from several `(inputs, targets)` in turn, equal to one from them all together."""
        model, backend, row = self.model, self.backend, 0
        total = sum(model.count_targets(*batch) for batch in batches) if len(batches) > 1 else None
        summed = Loss(backend, [])
        try:
            for inputs, targets in batches:
                step = self.optimiser.steps
                run = Training(backend.device, backend.precision, seed=self.seed, step=step, first_row=row)
                loss = model.loss(run, inputs, targets, self.label_smoothing, total)
                loss.backward()
                summed.parts += loss.parts
                row += len(inputs)
        except BaseException:
            for parameter in model.parameters().values():  # or half an update would leak into the next
                parameter.zero_gradient()
            raise
        if not row:
            raise InputError("the batch has no sequences")
        self.optimiser.step(model, self.clip_norm)
        return summed

    def evaluate(self, inputs: Sequences, targets: Any = None) -> Loss:
        """The mean loss with no dropout, no label smoothing and no update."""
        return self.model.loss(Run(self.backend.device, self.backend.precision), inputs, targets)

    def state(self) -> dict[str, NDArray[Any]]:
        """The weights, the moments and the step: all that a trainer on any device needs to go on."""
        weights = {f"weight.{name}": values for name, values in self.model.weights().items()}
        return {**weights, **self.optimiser.moments(), "steps": np.array([self.optimiser.steps])}

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        if "steps" not in state:
            raise InputError("the trainer's state has no count of steps")
        names = [name for name in state if name.startswith("weight.")]
        self.model.load_weights({name.removeprefix("weight."): state[name] for name in names})
        self.optimiser.load_moments(self.model, state)
        self.optimiser.steps = int(state["steps"][0])
