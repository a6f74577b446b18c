"""Where the time goes on the processor: each op's kernels, forward and backward, and all the rest."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from numbaformer.core import activity
from numbaformer.errors import InputError
from numbaformer.kernels import training_projections


@dataclass
class OpRecord:
    calls: int = 0
    seconds: float = 0.0  # in kernels and round them
    flop: float = 0.0  # of its matrix products, on real and visible tokens only
    launches: list[tuple[int, float]] = field(default_factory=list)  # the tasks and the seconds of each

    @property
    def kernel_seconds(self) -> float:
        return sum(seconds for _, seconds in self.launches)

    @property
    def serial_seconds(self) -> float:
        """What more cores could not shorten: Python, and launches of a single task."""
        return self.seconds - sum(seconds for tasks, seconds in self.launches if tasks > 1)

    @property
    def tasks(self) -> int:
        """Half of its kernels' time is in launches of at most this many tasks."""
        left = self.kernel_seconds / 2
        return next((tasks for tasks, seconds in sorted(self.launches) if (left := left - seconds) <= 0), 0)


class Profile:
    """Times the CPU's kernels inside `with`, which may be entered again and again. `str` gives the table."""

    def __init__(self, device: str = "cpu", precision: str = "float32") -> None:
        backend = training_projections(device, precision).backend if device == "cpu" else None
        if backend is None or (profiler := backend.profiler) is None:
            raise InputError(f"only the cpu can be profiled, not {device}; on a GPU, use Nsight Systems")
        self._profiler, self._precision = profiler, backend.precision
        self.ops: dict[tuple[str, str], OpRecord] = defaultdict(OpRecord)  # by name and direction

    def __enter__(self) -> Self:
        self._current, self._since = self.ops["", ""], time.perf_counter()
        activity.listeners.append(self._switch)
        self._profiler.listeners.append(self._launched)
        return self

    def __exit__(self, *_: object) -> None:
        self._current.seconds += time.perf_counter() - self._since
        activity.listeners.remove(self._switch)
        self._profiler.listeners.remove(self._launched)

    def _switch(self, op: str, direction: str, resumes: bool) -> None:
        now = time.perf_counter()
        self._current.seconds += now - self._since
        self._current, self._since = self.ops[op, direction], now
        self._current.calls += not resumes

    def _launched(self, tasks: int, seconds: float, flop: Callable[[], float]) -> None:
        start = time.perf_counter()
        self._current.launches.append((tasks, seconds))
        self._current.flop += flop()
        self._since += time.perf_counter() - start  # counting is no part of the op

    def __str__(self) -> str:
        records, peak = self.ops.values(), self._profiler.peak()
        total = sum(record.seconds for record in records)
        if not any(record.launches for record in records):
            return "No kernel ran while the profile was on."

        def row(name: str, calls: object, seconds: float, flop: float, *more: str) -> str:
            rate = (f"{flop / seconds / 1e9:,.0f}", f"{flop / seconds / peak:.0%}") if flop else ("", "")
            return _line(name, calls, f"{1000 * seconds:,.1f}", f"{seconds / total:.1%}", *rate, *more)

        lines = [_line("op", "calls", "ms", "share", "GFLOP/s", "of peak", "tasks", "serial")]
        for name, op in sorted(self.ops.items(), key=lambda item: -item[1].kernel_seconds):
            if op.launches:
                splitting = f"{op.tasks:,}", f"{op.serial_seconds / op.seconds:.0%}"
                lines.append(row(" ".join(name), f"{op.calls:,}", op.kernel_seconds, op.flop, *splitting))
        serial = sum(record.serial_seconds for record in records) / total
        return "\n".join(
            [
                *lines,
                row("outside kernels", "", total - sum(record.kernel_seconds for record in records), 0),
                row("total", "", total, sum(record.flop for record in records), "", f"{serial:.0%}"),
                f"The measured peak in {self._precision} is {peak / 1e9:,.0f} GFLOP/s.",
            ]
        )


def _line(name: str, *cells: object) -> str:
    return f"{name:<34}" + "".join(f"{cell:>10}" for cell in cells).rstrip()
