"""The CPU back end: kernels in plain Python over register tiles, compiled by Numba."""

from numbaformer.errors import DeviceError
from numbaformer.kernels.cpu.backend import CpuBackend
from numbaformer.kernels.cpu.simd.target import HAS_BFLOAT16, PROCESSOR
from numbaformer.kernels.protocol import Backend


def open_backend(precision: str) -> Backend:
    if precision == "bfloat16" and not HAS_BFLOAT16:
        raise DeviceError(
            f"bfloat16 needs a processor with AVX-512 BF16 (AMD Zen 4 or Intel Sapphire Rapids, or later), "
            f"and the kernels are compiled for {PROCESSOR[1]}, without it: use --precision float32"
        )
    return CpuBackend(precision)
