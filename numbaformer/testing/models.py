"""Checks for your own modules, ops and losses."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from numbaformer.core.loss import Loss
from numbaformer.core.module import Module, Parameter
from numbaformer.core.run import Run, Training
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.testing.trial import Array

# float32 blurs the small steps and ReLU's corner the large ones, so each direction tries them all.
_STEPS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5)
_DIRECTIONS = 7
_SECOND_OPINIONS = 2
_ROUNDING = 2.0**-20


def check_gradients(
    function: Callable[..., Tensor | Loss],
    *inputs: Any,
    module: Module | None = None,
    tolerance: float = 0.01,
    seed: int = 0,
) -> float:
    """Compare the backward pass of `function(*inputs)` with finite differences; return the worst error.

    A list of id sequences reaches `function` as tokens, a list of `[length, width]` arrays as a tensor,
    and anything else as it is. The gradients checked are those of the tensors, of the parameters among
    the inputs, and of the parameters of `module`, which by default is `function` or the owner of that
    method. An error is a share of its gradient's size; beyond `tolerance`, an AssertionError names the
    gradient. Dropout is on, with the same mask in every pass. Parameters are left as they were found.
    """
    owner = getattr(function, "__self__", function) if module is None else module
    parameters = owner.parameters() if isinstance(owner, Module) else {}
    parameters |= {f"input {i}": given for i, given in enumerate(inputs) if isinstance(given, Parameter)}
    objective = _Objective(function, inputs, next((p.device for p in parameters.values()), "cpu"), seed)
    parameters = {name: parameter for name, parameter in parameters.items() if parameter.trainable}
    if not parameters and not objective.features:
        raise InputError("there is no gradient to check: give a tensor, a parameter, or module=")

    subjects: dict[str, tuple[Array, Callable[[Array], None]]]
    subjects = {name: (parameter.numpy(), parameter.assign) for name, parameter in parameters.items()}
    subjects |= {name: (values.copy(), _writer(values)) for name, values in objective.features.items()}
    gradients, errors, random = objective.gradients(parameters), {}, np.random.default_rng(seed)
    for name, (values, assign) in subjects.items():
        try:
            errors[name] = objective.error(values, assign, gradients[name], tolerance)
            # A ReLU may sit on its corner, where there is no slope. A wrong backward is wrong nearby too.
            for _ in range(_SECOND_OPINIONS):
                if errors[name] > tolerance:
                    shift = random.normal(0, 0.05, values.shape) * (values if values.any() else 1)
                    assign(nearby := (values + shift).astype(np.float32))
                    error = objective.error(nearby, assign, objective.gradients(parameters)[name], tolerance)
                    errors[name] = min(errors[name], error)
        finally:
            assign(values)
    if wrong := [f"{name} (by {error:.1%})" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"the backward pass disagrees with finite differences for {', '.join(wrong)}")
    return max(errors.values())


def check_export(
    module: Module, *, input_width: int | None = None, opset: int = 18, tolerance: float = 1e-4
) -> float:
    """Export to a scratch folder and return the graph's worst error, as a share of the largest output.

    An AssertionError says why if the module cannot be exported, or the error is beyond `tolerance`.
    """
    from numbaformer.export import ExportError, to_onnx

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            return to_onnx(module, Path(scratch), opset, input_width=input_width, tolerance=tolerance).error
        except ExportError as error:
            raise AssertionError(str(error)) from None


def _writer(target: Array) -> Callable[[Array], None]:
    return lambda values: np.copyto(target, values)


def _is_batch(given: object) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(s, list | np.ndarray) for s in given)


class _Objective:
    """One number that depends on the whole result: a loss itself, or a tensor's sum under random weights."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], device: str, seed: int) -> None:
        self._function, self._device, self._seed = function, device, seed
        self._random = np.random.default_rng(seed)
        self._inputs = {f"input {i}": given for i, given in enumerate(inputs)}
        self.features = {
            name: np.concatenate(Run().tensor(given).sequences())
            for name, given in self._inputs.items()
            if _is_batch(given) and np.ndim(given[0]) == 2
        }
        self._weights: Array = np.ones(1)
        self._noise = 0.0

    def gradients(self, parameters: dict[str, Parameter]) -> dict[str, Array]:
        """By the backward pass."""
        earlier = {parameter: parameter.gradient() for parameter in parameters.values()}
        for parameter in earlier:
            parameter.zero_gradient()
        run = Training(self._device, seed=self._seed)
        try:
            result, operands = self._forward(run)
            values = _values(result)
            if not np.isfinite(values).all():
                raise AssertionError("the result holds NaN or infinity, so it has no gradient to check")
            if isinstance(result, Loss):
                result.backward()
            else:
                self._weights = self._random.standard_normal(values.shape, np.float32)
                run.backward(result, self._weights)
            self._noise = _ROUNDING * float(np.linalg.norm(values * self._weights))
            found = {name: parameter.gradient() for name, parameter in parameters.items()}
            return found | {name: operands[name].grad() for name in self.features}
        finally:
            for parameter, gradient in earlier.items():
                if parameter.grad is not None:
                    run.backend.write(parameter.grad, gradient)

    def error(
        self, values: Array, assign: Callable[[Array], None], gradient: Array, tolerance: float
    ) -> float:
        """The median, over random directions, of how far `gradient` is from the slope along one."""
        if not values.size:
            return 0.0
        if not np.isfinite(gradient).all():
            return np.inf
        size = float(np.sqrt(np.mean(values.astype(np.float64) ** 2))) or 1.0
        # A gradient that float32 cannot tell from 0 is judged against that limit, not against itself.
        scale = max(float(np.linalg.norm(gradient)), self._noise / (_STEPS[0] * size * tolerance), 1e-30)

        def miss(change: Array) -> float:
            ends, heights = [(values + sign * change).astype(np.float32) for sign in (1, -1)], []
            for end in ends:
                assign(end)
                result = self._forward(Training(self._device, seed=self._seed))[0]
                heights.append(float((_values(result) * self._weights).sum()))
            return abs(heights[0] - heights[1] - float((gradient * (ends[0] - np.float64(ends[1]))).sum()))

        errors = []
        for _ in range(_DIRECTIONS):
            direction, best = self._random.choice([-size, size], values.shape), np.inf
            for step in _STEPS:
                best = min(best, miss(step * direction) / (2 * step * size * scale))
                if best < tolerance / 4:
                    break
            errors.append(best)
        return float(np.median(errors))

    def _forward(self, run: Training) -> tuple[Tensor | Loss, dict[str, Any]]:
        operands = dict(self._inputs)
        for name, given in self._inputs.items():
            if name in self.features:
                operands[name] = run.tensor(np.split(self.features[name], np.cumsum([*map(len, given)])[:-1]))
            elif _is_batch(given):
                operands[name] = run.tokens(given)
        result = self._function(*operands.values())
        if not isinstance(result, Tensor | Loss):
            raise InputError(f"the function must return a tensor or a loss, not {type(result).__name__}")
        return result, operands


def _values(result: Tensor | Loss) -> Array:
    return np.array([float(result)] if isinstance(result, Loss) else result.numpy(), np.float64)
