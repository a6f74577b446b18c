"""The interface that the CUDA back end expects of a driver, over the interpreter."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .errors import KernelError
from .machine import Machine
from .memory import WINDOW, GlobalMemory
from .program import Program

LANES_AT_ONCE = 8192  # a hundred live registers then fit a core's caches
SHARED_BYTES_AT_ONCE = 4 << 20
MOST_SHARED_KILOBYTES = {
    (7, 5): 64,
    (8, 0): 163,
    (8, 7): 163,
    (9, 0): 227,
    (10, 0): 227,
}  # for a block; 99 on the others

_decoded = lru_cache(maxsize=64)(Program)  # decoding a kernel takes as long as ten small launches


@dataclass(frozen=True, eq=False)
class Function:
    program: Program
    shared_bytes: int
    variables: np.ndarray


class EmulatedDriver:
    """Runs each launch before it returns.

    `log` lists ("allocate" | "upload" | "download", (address, size)) and ("launch", the call's arguments).
    `instruction_limit` is how many instructions a batch of blocks may run before it counts as a runaway.
    """

    name = "PTX interpreter"

    def __init__(self, capability=(8, 0), memory_limit=None, instruction_limit=2_000_000):
        self.capability = capability
        self.memory_limit = memory_limit
        self.instruction_limit = instruction_limit
        self.allocated = 0
        self.log = []
        self._memory = GlobalMemory()

    def allocate(self, size):
        if size >= WINDOW or (self.memory_limit is not None and self.allocated + size > self.memory_limit):
            raise MemoryError(f"no room for {size} bytes beside the {self.allocated} in use")
        address = self._memory.allocate(size)
        self.allocated += size
        self.log.append(("allocate", (address, size)))
        return address

    def free(self, address):
        self.allocated -= self._memory.free(address)

    def free_memory(self):
        return (self.memory_limit or WINDOW) - self.allocated

    def zero(self, address, size):
        self._memory.bytes_at(address, size)[:] = 0

    def upload(self, address, array):
        self._memory.bytes_at(address, array.nbytes)[:] = _bytes_of(array)
        self.log.append(("upload", (address, array.nbytes)))

    def download(self, array, address):
        _bytes_of(array)[:] = self._memory.bytes_at(address, array.nbytes)
        self.log.append(("download", (address, array.nbytes)))

    def load(self, ptx, shared_bytes):
        program = _decoded(ptx)
        built_for = divmod(int(program.target[3:].rstrip("af")), 10)
        if built_for > self.capability or (program.target[-1] == "a" and built_for != self.capability):
            raise KernelError(f"{program.target} code does not run on capability {self.capability}")
        most = 1024 * MOST_SHARED_KILOBYTES.get(self.capability, 99)
        if program.static_shared + shared_bytes > most:
            raise KernelError(f"{program.name} asks for more than {most} bytes of shared memory")
        return Function(program, shared_bytes, np.frombuffer(program.variables, np.uint8).copy())

    def launch(self, function, grid, threads, shared_bytes, arguments):
        program, arguments = function.program, bytes(arguments)
        if min(grid) < 1 or max(grid[1:]) > 65535 or not 0 < threads <= program.most_threads:
            raise KernelError(f"{program.name} cannot run on a grid of {grid} with {threads} threads a block")
        if shared_bytes > function.shared_bytes:
            raise KernelError(f"{program.name} was loaded for {function.shared_bytes} bytes of shared memory")
        size = program.sizes["param"]
        if len(arguments) != size:
            raise KernelError(f"{program.name} takes {size} bytes of arguments, not {len(arguments)}")
        self.log.append(("launch", (function, grid, threads, shared_bytes, arguments)))
        self._memory.enter_module(function.variables)
        blocks = math.prod(grid)
        shared_size = max(1, program.static_shared + shared_bytes)
        at_once = min(LANES_AT_ONCE // threads, SHARED_BYTES_AT_ONCE // shared_size)
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                numbers = np.arange(first, min(first + at_once, blocks))
                machine = Machine(program, self._memory, grid, numbers, threads, shared_bytes, arguments)
                machine.run(self.instruction_limit)

    def load_graph(self, launches):
        return list(launches)

    def launch_graph(self, graph):
        for launch in graph:
            self.launch(*launch)

    def free_graph(self, graph):
        graph.clear()

    def synchronize(self):
        """Nothing is ever in flight."""


def _bytes_of(array):
    if not array.flags.c_contiguous:
        raise ValueError("the array is not contiguous")
    return array.reshape(-1).view(np.uint8)
