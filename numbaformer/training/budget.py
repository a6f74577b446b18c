"""When a run ends, and its learning rate on the way there."""

from numbaformer.training import schedules
from numbaformer.training.records import TrainingState
from numbaformer.training.settings import RuntimeOptions

_TIMED = 0.25  # of a budget in minutes, whose pace shows how many steps the whole will hold
_LATEST = 1.1  # times the budget. A plan that would end later than this is shortened


class Budget:
    """Minutes become a count of steps, which the state records. No rate depends on the clock after that.

    `closing` is how many steps take as long as the last validation.
    """

    def __init__(
        self, settings: RuntimeOptions, steps_per_epoch: int, warmup: int, closing: int, state: TrainingState
    ) -> None:
        self.minutes, self.warmup, self.closing, self.state = settings.minutes, warmup, closing, state
        self._steps = settings.planned_steps(steps_per_epoch)
        if state.planned_minutes != self.minutes:  # it resumes with another budget
            state.planned_minutes, state.planned_steps = self.minutes, None
        self._is_recorded = state.planned_steps is not None  # by an earlier process, so it is kept exactly

    @property
    def steps(self) -> int | None:
        return self._steps or self.state.planned_steps

    def progress(self) -> float | None:
        """The share that is spent, if there is a budget."""
        if self.steps:
            return min(1.0, self.state.step / self.steps)
        return min(_TIMED, self.state.seconds / (60 * self.minutes)) if self.minutes else None

    def rate(self, step: int) -> float:
        """The share of the peak learning rate."""
        if self._steps:
            return schedules.linear_decay(self.warmup, self._steps)(step)
        if not self.minutes:
            return schedules.inverse_square_root(self.warmup)(step)
        if not self.steps:
            return min(1.0, step / max(1, self.warmup))
        held = self.steps // 3  # the rate has warmed up by then, and then falls to 0
        return min(
            1.0, step / max(1, min(self.warmup, held)), (self.steps + 1 - step) / (self.steps + 1 - held)
        )

    def plan(self) -> None:
        """Follows each step."""
        state, seconds = self.state, 60 * (self.minutes or 0)
        if not seconds or self._is_recorded or state.seconds < _TIMED * seconds:
            return
        fitting = state.step * seconds / state.seconds
        if state.planned_steps is None or state.planned_steps > _LATEST * fitting:
            state.planned_steps = max(state.step, int(fitting) - self.closing)
