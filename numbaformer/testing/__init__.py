"""Checks of the kernels against the reference, and of your own modules and ops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from numbaformer.testing.kernels import KERNEL_PROPERTIES, check_kernel, check_kernels
from numbaformer.testing.models import check_export, check_gradients

if TYPE_CHECKING:
    from numbaformer.testing import strategies

__all__ = [
    "KERNEL_PROPERTIES",
    "check_export",
    "check_gradients",
    "check_kernel",
    "check_kernels",
    "strategies",
]


def __getattr__(name: str) -> Any:
    if name != "strategies":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")  # which imports Hypothesis
