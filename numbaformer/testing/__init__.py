"""Checks of the kernels against the reference, and of your own modules and ops."""

from numbaformer.testing import strategies
from numbaformer.testing.kernels import KERNEL_PROPERTIES, check_kernel, check_kernels

__all__ = ["KERNEL_PROPERTIES", "check_kernel", "check_kernels", "strategies"]
