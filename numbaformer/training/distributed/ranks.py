"""The processes of an MPI job: how they find each other, agree, and fail together.

Every exchange is a meeting that each rank attends, and a rank that has failed brings its error to the next.
So no rank waits for ever, and all of them raise the same error.
"""

import io
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import Error, InputError
from numbaformer.machine import processor_quota

Value = TypeVar("Value")

# What launchers say of a job's size. Slurm's comes last, since mpiexec may start its own helpers with srun.
_SLURM = "SLURM_STEP_NUM_TASKS"
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", _SLURM
_PIECE = 1 << 22  # elements a reduction: MPI counts in 32 bits, and takes scratch memory of the same size
_LONGEST_NAP = 0.05  # seconds


class Placement(NamedTuple):
    """Where a rank runs."""

    host: str
    processors: frozenset[int]  # those that it may use


class Ranks:
    """A process on its own, which needs no MPI."""

    rank, size = 0, 1
    host_rank, host_size = 0, 1  # among the ranks of this host

    def gathered(self, value: Value) -> list[Value]:
        """Every rank's value, once all have come this far."""
        return [value]

    def add(self, array: NDArray[np.float32], number: float) -> float:
        """Sum a flat array over the ranks, in place, and return the sum of a number."""
        return number

    def threads(self) -> int | None:
        """This rank's share of its host, if it must share."""
        return None

    def describe(self) -> list[str]:
        return []

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that ends on every rank at once: with the same error, if any rank raises one.

        Only rank 0 is heard in it.
        """
        yield

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """The others enter the block after rank 0 has left it. It must hold no exchange."""
        if self.rank:
            self.gathered(None)
        yield
        if not self.rank:
            self.gathered(None)


class MpiRanks(Ranks):
    def __init__(self, world: Any) -> None:
        self._world, self.rank, self.size = world, world.rank, world.size
        self._announced = False  # whether every rank knows of the error that is being raised
        everywhere = range(os.cpu_count() or 1)
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else everywhere
        self._placements = self.gathered(Placement(socket.gethostname(), frozenset(usable)))
        here = [
            rank
            for rank, placement in enumerate(self._placements)
            if placement.host == self._placements[self.rank].host
        ]
        self.host_rank, self.host_size = here.index(self.rank), len(here)
        self._neighbours = [self._placements[rank].processors for rank in here]

    def gathered(self, value: Value) -> list[Value]:
        values, errors = zip(*self._meet(value, None), strict=True)
        for error in filter(None, errors):
            self._announced = True
            raise error
        return list(values)

    def add(self, array: NDArray[np.float32], number: float) -> float:
        from mpi4py.MPI import IN_PLACE

        total = sum(self.gathered(number))
        for start in range(0, array.size, _PIECE):
            self._world.Allreduce(IN_PLACE, array[start : start + _PIECE])
        return total

    def threads(self) -> int:
        return share_of_host(self._neighbours, self.host_rank, processor_quota())

    def describe(self) -> list[str]:
        hosts = len({placement.host for placement in self._placements})
        used, present = len(frozenset().union(*self._neighbours)), os.cpu_count() or 1
        notes = [f"Sharing each batch among {self.size} ranks on {hosts} host{'s' * (hosts > 1)}."]
        if 2 * used <= present:
            notes.append(
                f"The ranks here are pinned to {used} of {present} processors. "
                "If the others are free, launch with --bind-to none."
            )
        return notes

    @contextmanager
    def together(self) -> Iterator[None]:
        from mpi4py import MPI

        log, self._announced = logging.getLogger("numbaformer"), False
        level = log.level
        if self.rank:
            log.setLevel(logging.CRITICAL)
        try:
            with redirect_stderr(io.StringIO()) if self.rank else nullcontext():
                yield
            self.gathered(None)
        except BaseException as error:
            if isinstance(error, MPI.Exception) or not isinstance(error, Exception):
                # It may have come in the middle of an exchange, so there can be no further meeting.
                print(f"Rank {self.rank} ends the job: {error!r}", file=sys.stderr, flush=True)
                self._world.Abort(130 if isinstance(error, KeyboardInterrupt) else 1)
            if not self._announced:
                first = next(other for _, other in self._meet(None, self._for_the_others(error)) if other)
                if self.rank:
                    raise first from error
            raise
        finally:
            log.setLevel(level)

    def _meet(self, value: Any, error: Error | None) -> list[tuple[Any, Error | None]]:
        """MPI waits by spinning, on a core that a slower rank may need. Naps add a hundredth to a wait."""
        arrival, everyone = time.monotonic(), self._world.Ibarrier()
        while not everyone.Test():
            time.sleep(min(_LONGEST_NAP, (time.monotonic() - arrival) / 100))
        return list(self._world.allgather((value, error)))

    def _for_the_others(self, error: BaseException) -> Error:
        where = f"rank {self.rank}, on {socket.gethostname()}, failed: " if self.rank else ""
        if isinstance(error, Error):
            return type(error)(f"{where}{error}")
        if isinstance(error, OSError | MemoryError):
            return Error(f"{where}{str(error) or 'there is not enough memory'}")
        return Error(where + "".join(traceback.format_exception(error)).rstrip())


def share_of_host(processors: Sequence[frozenset[int]], index: int, quota: int | None) -> int:
    """Threads for one of a host's ranks. A processor is divided among the ranks that may use it."""
    share = sum(1 / sum(each in theirs for theirs in processors) for each in processors[index])
    return max(1, int(min(share, quota / len(processors) if quota else share) + 1e-6))


def join() -> Ranks:
    """The job that a launcher made this process part of. Without one, MPI is not even imported."""
    name = next((name for name in _SIZES if os.environ.get(name, "").isdecimal()), None)
    return _job(name) if name and int(os.environ[name]) > 1 else Ranks()


@cache
def _job(variable: str) -> Ranks:
    try:
        return _connect(variable)
    except InputError as error:
        if variable != _SLURM:
            raise
        # srun also starts runs that are meant to be separate. If they share a folder, its lock refuses them.
        logging.getLogger(__name__).warning(f"This run trains alone. If it should not: {error}.")
        return Ranks()


def _connect(variable: str) -> Ranks:
    size = int(os.environ[variable])
    launched = f"this is one of {size} processes that a launcher started ({variable} is {size})"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"{launched}, but MPI cannot be loaded ({str(error).partition(chr(10))[0]}): run "
            'pip install ".[mpi]" in numbaformer\'s folder, with an MPI library at hand, or start one process'
        ) from None
    if MPI.COMM_WORLD.size != size:
        library, _ = MPI.get_vendor()
        raise InputError(
            f"{launched}, but {library}, which mpi4py loaded, counts {MPI.COMM_WORLD.size}: "
            f"the launcher belongs to another MPI, so use the mpiexec that came with {library}"
        )
    return MpiRanks(MPI.COMM_WORLD.Dup())  # apart from any messages of the caller's own
