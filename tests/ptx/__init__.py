"""A NumPy interpreter of PTX behind the CUDA driver's interface, to test kernels with no GPU.

Each register is an array with a lane for each thread, or a scalar while all threads agree. Threads run
in lock-step, which would hide races, so `shared.py` checks that barriers order every shared access.
"""

from .driver import EmulatedDriver
from .errors import KernelError, UnsupportedError

__all__ = ["EmulatedDriver", "KernelError", "UnsupportedError"]
