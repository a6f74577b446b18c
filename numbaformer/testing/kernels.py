"""Run the kernel properties on a back end."""

from collections.abc import Iterator
from typing import NamedTuple

from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend
from numbaformer.testing import (
    arithmetic_properties,
    attention_properties,
    linear_properties,
    llama_properties,
    mixed_properties,
    recurrent_properties,
    row_properties,
)
from numbaformer.testing.trial import Case, Finding, Property, Trial

KERNEL_PROPERTIES: dict[str, Property] = {
    **row_properties.PROPERTIES,
    **arithmetic_properties.PROPERTIES,
    **linear_properties.PROPERTIES,
    **llama_properties.PROPERTIES,
    **attention_properties.PROPERTIES,
    **recurrent_properties.PROPERTIES,
}


class KernelReport(NamedTuple):
    """The error that came closest to its bound. Both are relative to the terms that made the number."""

    name: str
    error: float
    bound: float
    passed: bool


def check_kernel(name: str, backend: Backend, examples: int = 25) -> float:
    """The worst error of one property. Beyond its bound, an AssertionError gives the case and the element."""
    worst = _worst_finding(name, backend, examples)
    if worst.severity > 1:
        raise AssertionError(f"error {worst.error:.2g} is over its bound {worst.bound:.2g} in {worst.detail}")
    return worst.error


def check_kernels(backend: Backend, examples: int = 25) -> Iterator[KernelReport]:
    """A report on each property in turn, passed or not."""
    for name in _properties_of(backend):
        worst = _worst_finding(name, backend, examples)
        yield KernelReport(name, worst.error, worst.bound, worst.severity <= 1)


def _properties_of(backend: Backend) -> dict[str, Property]:
    """In int8, training has kernels of its own."""
    return KERNEL_PROPERTIES | (mixed_properties.PROPERTIES if backend.precision == "int8" else {})


def _worst_finding(name: str, backend: Backend, examples: int) -> Finding:
    """Stops at the first failure."""
    properties = _properties_of(backend)
    if name not in properties:
        raise InputError(f"there is no property {name!r}; choose from {', '.join(properties)}")
    if examples < 1:
        raise InputError(f"examples must be at least 1, not {examples}")
    claim, worst = properties[name], Finding()
    for number, case in enumerate(_cases(name, claim, examples)):
        trial, label = Trial(backend, seed=number), f"{name}, example {number}, {case}"
        try:
            claim.run(trial, **case)
        except Exception as error:
            error.add_note(f"in {label}")
            raise
        finding = trial.finish()
        if finding.severity > worst.severity:
            worst = finding._replace(detail=f"{label}: {finding.detail}")
        if worst.severity > 1:
            break
    return worst


def _cases(name: str, claim: Property, examples: int) -> list[Case]:
    fixed = list(claim.fixed)
    if examples <= len(fixed):
        return fixed[:examples]
    from numbaformer.testing.random_cases import draw_cases  # so the fixed ones need no Hypothesis

    return [*fixed, *draw_cases(name, examples - len(fixed))][:examples]
