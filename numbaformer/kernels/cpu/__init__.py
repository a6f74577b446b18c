"""The CPU back end: float32 kernels in plain Python over register tiles, compiled by Numba."""

from numbaformer.kernels.cpu.backend import CpuBackend
from numbaformer.kernels.protocol import Backend


def open_backend(precision: str) -> Backend:
    """`get_backend` has checked that the precision is float32."""
    return CpuBackend()
