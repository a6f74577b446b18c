"""Chooses how each matrix is quantised, by trying the ways on the activations of sample texts.

Smoothing (Xiao and others, 2023) divides an input's large features, and multiplies their weights to match.
Or a few outlying features are multiplied apart, in float32, as in LLM.int8() (Dettmers and others, 2022).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.roles import is_decoder_only
from numbaformer.core.run import Run
from numbaformer.export.rounding import BLOCKS, INTEGER_LIMIT, relative_error, rounded
from numbaformer.export.tracing import Writer, call
from numbaformer.inference.search import generate

_RANGE_ERROR = 0.06  # of a product in a stack of six layers, up to which its input may share one scale
_OUTLIERS = 16  # features; twice as many gain little more
_SMOOTHING_GAIN = 0.8  # of the error, which pays for one more node
_HEADROOM = 1.1  # of a range, for texts whose activations go further than the samples'
_SMALL = 1 << 12  # weights of a matrix, such as a classifier's head, that gains nothing from fewer bits
_TOKENS, _OUTPUTS = 192, 192  # on which the errors are measured
_RANDOM_ROWS, _RANDOM_LENGTH = 2, 256
_TARGET_LENGTH = 24


class Range(NamedTuple):
    """Of an input that is rounded to unsigned bytes, which every processor multiplies fastest."""

    step: float
    zero: np.uint8

    @classmethod
    def of(cls, x: NDArray[np.float32]) -> "Range":
        low, high = _HEADROOM * min(float(x.min()), 0), _HEADROOM * max(float(x.max()), 1e-6)
        step = (high - low) / 254
        return cls(step, np.uint8(np.ceil(-low / step)))

    def apply(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.asarray(np.rint(x / np.float32(self.step)) * np.float32(self.step))


class Plan(NamedTuple):
    """For one matrix. The default suits any input."""

    range: Range | None = None
    smoothing: NDArray[np.float32] | None = None  # a factor for each feature of the input
    outliers: NDArray[np.intp] | None = None  # features that are multiplied in float32
    is_exact: bool = False
    is_per_token: bool = False  # whether each token of the input gets one scale, as the graph runs

    def to_round(self, matrix: NDArray[np.float32]) -> NDArray[np.float32]:
        """The weights that are quantised. It changes `matrix`."""
        if self.smoothing is not None:
            matrix /= self.smoothing
        if self.outliers is not None:
            matrix[:, self.outliers] = 0
        return matrix

    def input_factors(self, width: int) -> NDArray[np.float32]:
        """The smoothing, with 0 for the outliers, which must not set a token's scale."""
        factors = np.ones(width, np.float32) if self.smoothing is None else self.smoothing.copy()
        if self.outliers is not None:
            factors[self.outliers] = 0
        return factors


def calibrate(
    model: Module, bits: int, samples: Sequence[Any], writer: Writer | None, per_token: bool = False
) -> dict[Parameter, Plan]:
    """`samples` are sequences of ids. With none, every matrix is left to the default plan.

    A scale `per_token` is tried where a range will not do, for a runtime that is slow on blocks.
    """
    # Raw features differ too much in size to share a scale.
    projection = getattr(getattr(model, "embedding", None), "projection", None)
    raw = projection.parameters().values() if isinstance(projection, Module) else ()
    plans = dict.fromkeys(raw, Plan(is_exact=True))
    if not samples:
        return plans
    # A language model mostly runs a token at a time, where a range gains no speed.
    config: Any = getattr(model, "config", None)
    depth = max(6, config.encoder_layers + config.decoder_layers)  # the layers' errors add as squares
    allowed = _RANGE_ERROR * (6 / depth) ** 0.5
    range_error = allowed if bits == 8 and not is_decoder_only(model) else 0
    run = _Observing(model.device, bits, range_error, allowed if per_token else 0)
    shape = _RANDOM_ROWS, min(_RANDOM_LENGTH, config.max_length)
    batches = [[*samples, *np.random.default_rng(0).integers(config.vocab_size, size=shape).tolist()]]
    if writer is not None and (start := writer.rules.start) is not None:
        starts, limit = [[start]] * len(batches[0]), min(_TARGET_LENGTH, writer.rules.max_length - 1)
        found = generate(writer.engine, starts, batches[0], limits=limit, end=writer.rules.ends)
        batches.append([[start, *each.tokens] for each in found])
    with suppress(_ReachedVocabulary):
        call(model, *map(run.tokens, batches))
    return run.plans


class _ReachedVocabulary(Exception):
    """The last matrix has its plan, so the logits, which could be large, are not needed."""


class _Observing(Run):
    """Makes a plan for each matrix, from the input that an op is about to multiply it with."""

    def __init__(self, device: str, bits: int, range_error: float, token_error: float) -> None:
        super().__init__(device)
        self._bits, self._range_error, self._token_error = bits, range_error, token_error
        self.plans: dict[Parameter, Plan] = {}

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__name__ == "feed_forward" and len(args) == 5:  # whose hidden layer would stay unseen
            x, w1, b1, w2, b2 = args
            hidden = ops.activate(ops.linear(x, w1, b1), kwargs.get("activation", "relu"))
            return ops.linear(hidden, w2, b2, residual=kwargs.get("residual"))
        if function.__name__ == "linear" and len(args) > 1:
            x, matrix, *_ = args
            is_shared = matrix in self.plans
            self.plans[matrix] = Plan() if is_shared else self._plan(x.numpy(), matrix)
            if matrix.is_table:
                raise _ReachedVocabulary
        return super().apply(function, args, kwargs)

    def _plan(self, x: NDArray[np.float32], matrix: Parameter) -> Plan:
        if matrix.size <= _SMALL and matrix.shape[0] < 16 and not matrix.is_table:
            return Plan(is_exact=True)
        values, bits = matrix.numpy(), 8 if matrix.is_table else self._bits
        smoothing = _smoothing(x, values)
        sample = x[:: max(1, len(x) // _TOKENS)]
        weights = values[:: max(1, len(values) // _OUTPUTS)]
        expected = _centred(sample @ weights.T)

        def error(plan: Plan) -> float:
            inputs = sample if plan.smoothing is None else sample * plan.smoothing
            own = plan.to_round(weights.copy())
            if plan.range is not None:
                found = plan.range.apply(inputs) @ rounded(own, INTEGER_LIMIT).values().T
            elif plan.is_per_token:
                found = rounded(sample * plan.input_factors(x.shape[1]), 127).values()
                found = found @ rounded(own, 127).values().T
            else:
                inputs = rounded(inputs, 127, BLOCKS[bits]).values()
                found = inputs @ rounded(own, 2 ** (bits - 1) - 1, BLOCKS[bits]).values().T
            if plan.outliers is not None:
                found += sample[:, plan.outliers] @ weights[:, plan.outliers].T
            return relative_error(_centred(found), expected)

        if self._range_error and not matrix.is_table:
            for plan in _with_ranges(x, smoothing):
                if error(plan) <= self._range_error:
                    return plan
        if self._token_error and bits == 8:
            for plan in _per_token(x, smoothing, matrix.is_table):
                # The error of the last matrix adds to no later layer's.
                if error(plan) <= (_RANGE_ERROR if matrix.is_table else self._token_error):
                    return plan
        plain, smooth = Plan(), Plan(smoothing=smoothing)
        return smooth if error(smooth) < _SMOOTHING_GAIN * error(plain) else plain


def _with_ranges(x: NDArray[np.float32], smoothing: NDArray[np.float32]) -> Iterator[Plan]:
    """The fastest first."""
    yield Plan(Range.of(x))
    yield Plan(Range.of(x * smoothing), smoothing)
    if x.shape[1] > 4 * _OUTLIERS:
        outliers = _outliers(x)
        yield Plan(Range.of(np.delete(x, outliers, 1)), outliers=outliers)


def _per_token(x: NDArray[np.float32], smoothing: NDArray[np.float32], is_table: bool) -> Iterator[Plan]:
    """The fastest first. A table's rows are read too, so none of its features can be set apart."""
    yield Plan(smoothing=smoothing, is_per_token=True)
    if x.shape[1] > 4 * _OUTLIERS and not is_table:
        yield Plan(smoothing=smoothing, outliers=_outliers(x * smoothing), is_per_token=True)


def _outliers(x: NDArray[np.float32]) -> NDArray[np.intp]:
    return np.sort(np.maximum(x.max(0), -x.min(0)).argsort()[-_OUTLIERS:])


def _smoothing(x: NDArray[np.float32], matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """It evens out each feature's size between the input and the weights.

    A feature that the samples hardly reach counts as an ordinary one, since other texts may reach it.
    """
    inputs = np.maximum(x.max(0), -x.min(0))
    weights = np.maximum(matrix.max(0), -matrix.min(0))
    inputs, weights = (np.maximum(each, np.median(each) + 1e-12) for each in (inputs, weights))
    factors = np.sqrt(weights / inputs)
    return np.asarray(factors / np.median(factors), np.float32)


def _centred(products: NDArray[np.float32]) -> NDArray[np.float32]:
    """Without what all of a token's outputs share, which a softmax or a LayerNorm ignores."""
    return np.asarray(products - products.mean(1, keepdims=True))
