"""A run's progress, on standard error."""

import sys
import time
from datetime import timedelta
from importlib.util import find_spec
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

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

    def report(self, text: str) -> None:
        """What the user asked for by name, and so sees even with no progress bar."""
        print(text, file=sys.stderr)

    def update(self, step: int, loss: float, speed: float, seconds: float, share: float | None) -> None:
        """`share` is how much of the budget is spent, if there is one."""
        self.status = f"step {step}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        if share:
            self.status += f"  {timedelta(seconds=round(seconds * (1 - share) / share))} left"
        total = None if share is None else 1
        self._bar.update(self._task, description=self.status, total=total, completed=share)
        if not self._live and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.note(self.status)
