"""AdamW, over one flat buffer each for the weights, the gradients and the two moments."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.activity import announce
from numbaformer.core.loss import Scalar
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor_files import Pending
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import AdamWStep, Buffer
from numbaformer.machine import check_fits
from numbaformer.training.schedules import Schedule

_ALIGNMENT = 64  # elements; every parameter starts on such a boundary
_MOMENTS = ("first_moment", "second_moment")


class _Attachment(NamedTuple):
    """How a parameter stood when it was gathered."""

    parameter: Parameter
    trainable: bool
    data: Buffer
    grad: Buffer

    @property
    def holds(self) -> bool:
        now = self.parameter
        return now.trainable == self.trainable and now.data is self.data and now.grad is self.grad


class AdamW:
    """Adam with decoupled weight decay, which applies to matrices and not to biases or norms."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        schedule: Schedule | None = None,
    ) -> None:
        if not (0 <= lr < math.inf and 0 <= weight_decay < math.inf and eps > 0):
            raise InputError(f"need lr ≥ 0, weight_decay ≥ 0 and eps > 0, not {lr}, {weight_decay} and {eps}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"betas must be two numbers, at least 0 and below 1, not {betas}")
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.schedule = schedule
        self.steps = 0
        self.pending_norm: Scalar | float | None = None  # `gradient_norm`, perhaps still on the device
        self._model: Module | None = None
        self._places: dict[str, tuple[Parameter, int]] = {}
        self._attached: list[_Attachment] = []
        self._copied: dict[str, NDArray[np.float32]] = {}  # the moments, while they have no buffers

    def __getstate__(self) -> dict[str, Any]:
        """A copied parameter is no view of a copied buffer, so a copy gathers its parameters again."""
        flat = "_backend", "_values", "gradients", "_moments"
        state = {name: value for name, value in vars(self).items() if name not in flat}
        return {
            **state,
            "pending_norm": self.gradient_norm,
            "_places": {},
            "_attached": [],
            "_copied": self.moments(),
        }

    @property
    def rate(self) -> float:
        """The learning rate of the latest step."""
        return self.lr * (self.schedule(max(1, self.steps)) if self.schedule else 1.0)

    @property
    def gradient_norm(self) -> float:
        """The latest step's gradient norm, before clipping. If it was not finite, no weight changed."""
        return math.nan if self.pending_norm is None else float(self.pending_norm)

    def step(self, model: Module, clip_norm: float | None = None) -> None:
        """Update the model from its gradients, and zero them. Ctrl-C leaves the update whole or not made."""
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm must be above 0, not {clip_norm}")
        self._check_is_own(model)
        steps = self.steps
        try:
            self._update(model, math.inf if clip_norm is None else clip_norm)
        except BaseException:
            self._recover(model, steps)
            raise

    def _update(self, model: Module, clip_norm: float) -> None:
        announce("adamw", "update")
        self.attach(model)
        self.steps += 1
        first, second = self.betas
        corrections = 1 - first**self.steps, 1 - second**self.steps
        step = AdamWStep(
            self.rate, first, second, *corrections, self.eps, self.weight_decay, self._decayed, clip_norm
        )
        self.pending_norm = None  # which frees its buffer for the next
        norm = self._backend.empty((1,), np.float32)
        self._backend.adamw(self._values, self.gradients, self._moments, step, norm)
        self.pending_norm = Scalar(self._backend, [(norm, 1.0)])
        for parameter, _ in self._places.values():
            parameter.mark_changed()

    def _recover(self, model: Module, steps: int) -> None:
        """One kernel updates the weights and zeroes the gradients. So if any is left, it has not run."""
        trained = [each for each in model.parameters().values() if each.trainable and each.grad is not None]
        if any(parameter.gradient().any() for parameter in trained):
            self.steps = steps
        for parameter in trained:
            parameter.zero_gradient()  # or it would join the next step's
            parameter.mark_changed()

    def _check_is_own(self, model: Module) -> None:
        if self._model is not None and model is not self._model:
            raise InputError("an optimiser keeps the moments of one model; make another for this one")

    def attach(self, model: Module) -> None:
        """Gather the model's trainable parameters into the flat buffers, unless they are there already."""
        if self._attached and model is self._model and all(each.holds for each in self._attached):
            return
        self._check_is_own(model)
        moments, parameters, device = self.moments(), model.parameters(), model.device
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.trainable}
        if device == "cpu":
            count = sum(parameter.size for parameter in trainable.values())
            what = f"training {count:,} weights, with a gradient and two moments each,"
            check_fits(what, 16 * count, "freeze some layers, or use a smaller model")
        self._attached, self._copied = [], moments  # so that a Ctrl-C from here on loses nothing
        places, size, self._decayed = {}, 0, 0
        for name, parameter in sorted(trainable.items(), key=lambda item: len(item[1].shape) < 2):
            places[name] = parameter, size
            size += -(-parameter.size // _ALIGNMENT) * _ALIGNMENT
            if len(parameter.shape) >= 2:
                self._decayed = size
        backend = self._backend = get_backend(device)
        self._values, self.gradients = backend.zeros(size), backend.zeros(size)
        self._moments = backend.zeros(size), backend.zeros(size)
        self._places = places
        for parameter, start in places.values():
            views = (backend.view(flat, start, parameter.shape) for flat in (self._values, self.gradients))
            parameter.move(device, *views)
        for name, view in self._moment_views().items():
            if name in moments:
                backend.write(view, moments[name])
        self._model, self._copied = model, {}
        self._attached = [_Attachment(p, p.trainable, p.data, p.grad) for p in parameters.values()]

    def moments(self) -> dict[str, NDArray[np.float32]]:
        """A copy of both moments of each parameter, by name."""
        return {name: pending.read() for name, pending in self.pending_moments().items()}

    def pending_moments(self) -> dict[str, Pending]:
        if self._copied:
            return {name: Pending(values.shape, values.copy) for name, values in self._copied.items()}
        views = self._moment_views().items()
        return {name: Pending(view.shape, partial(self._backend.download, view)) for name, view in views}

    def load_moments(self, model: Module, moments: Mapping[str, NDArray[Any]]) -> None:
        self.attach(model)
        views = self._moment_views()
        for name, view in views.items():
            if name not in moments or moments[name].shape != view.shape:
                raise InputError(f"the optimiser's state has no {name} of shape {view.shape}")
        for name, view in views.items():
            self._backend.write(view, np.asarray(moments[name], np.float32))

    def _moment_views(self) -> dict[str, Buffer]:
        return {
            f"{kind}.{name}": self._backend.view(flat, start, parameter.shape)
            for name, (parameter, start) in self._places.items()
            for kind, flat in zip(_MOMENTS, self._moments, strict=True)
        }
