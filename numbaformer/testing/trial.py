"""One run of a kernel: inputs that its format holds exactly, poisoned outputs, and the comparison."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer import reference
from numbaformer.kernels.protocol import Backend, Buffer, Dropout, Spans

Array: TypeAlias = NDArray[Any]
Case: TypeAlias = dict[str, Any]

# float32 rounds to 24 bits. The other 7 are for long sums, and for polynomials in place of exp and erf.
FLOAT32_BOUND = 2.0**-17
_UNDERFLOW = 1e-20
_GUARD = 64
_SENTINEL = 0.4375


class Format(NamedTuple):
    """Bounds are twice the worst relative error of one rounding. tf32 may truncate."""

    bits: int  # significant bits of a multiply's operands
    operand_bound: float
    storage_bound: float


FORMATS = {
    "float32": Format(24, 2.0**-23, 2.0**-23),
    "int8": Format(24, 2.0**-23, 2.0**-23),  # only `linear` differs, and its property allows for that
    "int4": Format(24, 2.0**-23, 2.0**-23),
    "tf32": Format(11, 2.0**-9, 2.0**-23),
    "bfloat16": Format(8, 2.0**-7, 2.0**-7),
}


class Property(NamedTuple):
    """A claim about some kernels. `run(trial, **case)` drives them and records what it finds."""

    run: Callable[..., None]
    fixed: Sequence[Case]  # the widest coverage comes first, since slow devices run only a few


class Finding(NamedTuple):
    """The error of one number, and its bound, both relative to the size of the terms that made it."""

    error: float = 0.0
    bound: float = FLOAT32_BOUND
    detail: str = ""

    @property
    def severity(self) -> float:
        """Above 1 is a failure."""
        return self.error / self.bound


@dataclass
class HeldWeight:
    """A `Weight`, with what it and its gradient held before the kernel ran."""

    data: Buffer
    grad: Buffer | None
    values: Array
    earlier_grad: Array
    version: int = 0
    storage: str = "float32"
    is_matrix: bool = True
    is_table: bool = False
    packed: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def numpy(self) -> Array:
        return self.values.astype(np.float32)


class Trial:
    """Makes one case's buffers, through the protocol alone, and keeps its worst finding."""

    def __init__(self, backend: Backend, seed: int) -> None:
        self.backend = backend
        self.format = FORMATS[backend.precision]
        self.random = np.random.default_rng(seed)
        self.worst = Finding()
        self._inputs: list[tuple[Buffer, Array]] = []
        self._guarded: list[tuple[Buffer, int, float]] = []

    def rounded(self, values: ArrayLike) -> Array:
        """The nearest values that a multiply in this precision takes exactly, as float64."""
        fraction, exponent = np.frexp(np.asarray(values, np.float64))
        return np.asarray(
            np.ldexp(np.rint(np.ldexp(fraction, self.format.bits)), exponent - self.format.bits)
        )

    def normal(self, *shape: int, deviation: float = 1.0) -> Array:
        return self.rounded(self.random.normal(0, deviation, shape))

    def input(self, values: Array) -> Buffer:
        """Activations that the kernel must leave as they are."""
        buffer = self.backend.upload(values.astype(np.float32))
        self._inputs.append((buffer, values))
        return buffer

    def output(self, *shape: int) -> Buffer:
        """Activations full of NaN."""
        return self.backend.upload(np.full(shape, np.nan, np.float32))

    def floats(self, values: Array, guard: float = _SENTINEL) -> Buffer:
        """Writable float32, between guards that the kernel must leave as they are."""
        memory = np.full(_GUARD * (math.ceil(values.size / _GUARD) + 2), guard, np.float32)
        memory[_GUARD : _GUARD + values.size] = values.ravel()
        flat = self.backend.zeros(memory.size)
        self.backend.write(flat, memory)
        self._guarded.append((flat, values.size, guard))
        return self.backend.view(flat, _GUARD, values.shape)

    def float_output(self, *shape: int) -> Buffer:
        return self.floats(np.full(shape, np.nan))

    def integers(self, values: ArrayLike) -> Buffer:
        return self.backend.stage(np.ascontiguousarray(values, np.int32))

    def weight(self, *shape: int, deviation: float = 1.0, trainable: bool = False) -> HeldWeight:
        """A gradient starts with something in it, since kernels must add to it."""
        values, earlier_grad = self.normal(*shape, deviation=deviation), self.normal(*shape, deviation=0.125)
        grad = self.floats(earlier_grad) if trainable else None
        return HeldWeight(self.floats(values, guard=np.nan), grad, values, earlier_grad)

    def rewrite(self, weight: HeldWeight) -> None:
        """Change a weight as an update would, so that a stale copy of it shows."""
        weight.values = -weight.values[::-1]
        self.backend.write(weight.data, np.ascontiguousarray(weight.values, np.float32))
        weight.version += 1

    def load(self, weight: HeldWeight, kind: str) -> None:
        """As from a file of this type, if one is named: the back end may keep the weight only packed."""
        if kind:
            if on_cpu := self.backend.device == "cpu":  # which alone looks at the type
                import_module("ml_dtypes")  # which gives NumPy bfloat16
            stored = weight.values.astype(kind if on_cpu else "float32")
            weight.values, weight.version = stored.astype(np.float64), weight.version + 1
            self.backend.write(weight.data, stored.astype(np.float32))
            weight.packed.clear()
            if storage := self.backend.pack(weight, stored):
                weight.data, weight.storage = None, storage

    def spans(self, lengths: Sequence[int], starts: Sequence[int] | None = None) -> Spans:
        """Without `starts`, the sequences are packed."""
        first_rows = np.cumsum([0, *lengths])[:-1] if starts is None else starts
        return Spans(self.integers(np.stack([first_rows, lengths], axis=1)), max(lengths, default=0))

    def dropout(
        self, rate: float, tokens: int, features: int, heads: int = 1
    ) -> tuple[Dropout | None, Array]:
        """The kernel's argument, and what it multiplies each of `[heads, tokens, features]` by."""
        if not rate:
            return None, np.ones((heads, tokens, features))
        keys = self.random.integers(-(2**31), 2**31, tokens)
        site, threshold = int(self.random.integers(1000)), round(rate * 65536)
        scale = float(np.float32(65536 / (65536 - threshold)))
        kept = [reference.dropout_mask(keys, site, features, threshold, head) for head in range(heads)]
        return Dropout(self.integers(keys), site, threshold, scale), np.stack(kept) * scale

    def compare(
        self,
        name: str,
        found: Array,
        expected: ArrayLike,
        terms: ArrayLike = 0.0,
        operands: ArrayLike = 0.0,
        stored: ArrayLike = 0.0,
    ) -> None:
        """Record the worst element. With no sizes given, the two must be equal; NaN equals NaN.

        Each size is, for every element, the sum of the absolute contributions that rounding can disturb:
        `terms` in float32 arithmetic, `operands` as intermediate results that enter a multiply, and
        `stored` as activations.
        """
        wanted = np.asarray(expected, np.float64)
        if found.shape != wanted.shape:
            self._record(Finding(math.inf, detail=f"{name} has shape {found.shape}, not {wanted.shape}"))
            return
        if not wanted.size:
            return
        sizes = [np.broadcast_to(size, wanted.shape) for size in (terms, operands, stored)]
        sizes = [np.where(np.isfinite(wanted), size, 0) for size in sizes]
        sizes[0] = sizes[0] + _UNDERFLOW
        bounds = (FLOAT32_BOUND, self.format.operand_bound, self.format.storage_bound)
        allowed = sum(size * bound for size, bound in zip(sizes, bounds, strict=True))
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(abs(found - wanted), nan=np.inf, posinf=np.inf)
        distance[(found == wanted) | (np.isnan(found) & np.isnan(wanted))] = 0
        severity = distance / allowed
        at = tuple(int(index) for index in np.unravel_index(severity.argmax(), wanted.shape))
        size = max(size[at] for size in sizes)
        detail = f"{name}{list(at)} is {found[at]:.8g}, not {wanted[at]:.8g}"
        if wrong := np.argwhere(severity > 1).tolist():
            detail += f"; {len(wrong)} of {list(wanted.shape)} are wrong, from {wrong[0]} to {wrong[-1]}"
        self._record(Finding(float(distance[at] / size), float(np.asarray(allowed)[at] / size), detail))

    def expect(self, name: str, buffer: Buffer, expected: ArrayLike, **sizes: ArrayLike) -> None:
        """`compare`, for a buffer on the device."""
        self.compare(name, self.backend.download(buffer), expected, **sizes)

    def expect_added(
        self, name: str, weight: HeldWeight | None, gradient: Array, terms: Array, **sizes: ArrayLike
    ) -> None:
        """`gradient` was added to the weight's own, if it has one."""
        if weight is not None and weight.grad is not None:
            total, size = weight.earlier_grad + gradient, abs(weight.earlier_grad) + terms
            self.expect(name, weight.grad, total, terms=size, **sizes)
            self.expect(f"the weight beside {name}", weight.data, weight.values)

    def finish(self) -> Finding:
        """The worst finding, now counting any input or guard that was written to."""
        for number, (buffer, values) in enumerate(self._inputs):
            self.expect(f"input {number}, which must not change, ", buffer, values)
        for flat, size, guard in self._guarded:
            guards = np.delete(self.backend.download(flat), slice(_GUARD, _GUARD + size))
            self.compare(f"the guard round {size} floats", guards, np.full(guards.shape, guard))
        return self.worst

    def _record(self, finding: Finding) -> None:
        if finding.severity > self.worst.severity:
            self.worst = finding
