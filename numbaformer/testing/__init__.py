"""Checks of the kernels against the reference, and of your own modules and ops."""

from numbaformer.testing import strategies
from numbaformer.testing.kernels import KERNEL_PROPERTIES, check_kernel, check_kernels
from numbaformer.testing.models import check_export, check_gradients

__all__ = [
    "KERNEL_PROPERTIES",
    "check_export",
    "check_gradients",
    "check_kernel",
    "check_kernels",
    "strategies",
]
