"""A run's progress, on standard error."""

import math
import sys
import time
from collections import deque
from datetime import timedelta
from importlib.util import find_spec
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

RESUME_ADVICE = "The same command with --resume goes on from there."

_SHOWN_STEPS = 50  # the loss that is shown is the mean of the latest so many
_SECONDS_BETWEEN_LINES = 30  # where there is no terminal to draw a bar on


class Display:
    """A bar with the loss, the speed and the time left, and notes above it."""

    def __init__(self, visible: bool = True) -> None:
        # A notebook can draw a bar only with ipywidgets. Without that it gets lines, as a log file does.
        jupyter = None if find_spec("ipywidgets") else False
        self._console = Console(
            stderr=True, quiet=not visible, markup=False, emoji=False, highlight=False, force_jupyter=jupyter
        )
        is_terminal = self._console.is_terminal and "ipykernel" not in sys.modules  # which sets FORCE_COLOR
        self._live = visible and (is_terminal or self._console.is_jupyter)
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("starting; kernels compile on their first use", total=None)
        self._last_line = time.monotonic()
        self._recent: deque[dict[str, Any]] = deque(maxlen=_SHOWN_STEPS)
        self._tokens = self._seconds = 0.0  # fading sums
        self.status = ""

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)
        self._last_line = time.monotonic()

    def show(self, result: str) -> None:
        """What the command is for, which goes to standard output."""
        if not self._console.quiet:
            print(result)

    def share(self, what: str, done: float) -> None:
        """Of some work before the first step."""
        status = f"{what}: {done:.0%}"
        self._bar.update(self._task, description=status, total=1, completed=done)
        if not self._live and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.note(status)

    def report(self, text: str) -> None:
        """What the user asked for by name, and so sees even with no progress bar."""
        print(text, file=sys.stderr)

    def measure(self, history: list[dict[str, Any]], tokens: int, seconds: float) -> None:
        """Take in the history's latest lines, and how many tokens were trained on in the latest seconds."""
        self._recent.extend(record for record in history if record["loss"] is not None)
        self._tokens = 0.8 * self._tokens + tokens
        self._seconds = 0.8 * self._seconds + seconds

    def update(self, step: int, seconds: float, share: float | None) -> None:
        """`share` is how much of the budget is spent, if there is one."""
        tokens = sum(record["tokens"] for record in self._recent)
        loss = sum(record["loss"] * record["tokens"] for record in self._recent) / (tokens or math.nan)
        speed = self._tokens / self._seconds if self._seconds else 0.0
        self.status = f"step {step}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        if share:
            self.status += f"  {timedelta(seconds=round(seconds * (1 - share) / share))} left"
        total = None if share is None else 1
        self._bar.update(self._task, description=self.status, total=total, completed=share)
        if not self._live and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.note(self.status)
