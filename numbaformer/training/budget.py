"""When a run ends, and its learning rate on the way there."""

from numbaformer.training import schedules
from numbaformer.training.records import TrainingState
from numbaformer.training.settings import Settings

_TIMED = 0.25  # of a budget in minutes, whose pace shows how many steps the whole will hold
_CHECKED = 0.1  # of it, between two looks at the pace after that
_LATEST = 1.05  # times the budget. A plan that would end later than this is shortened


def warm_hold_decay(warmup: int, hold: float, steps: int, step: int) -> float:
    """The share of the peak learning rate: it warms up, holds for that share of the run, and falls to 0."""
    held = max(warmup, int(steps * hold))
    if step <= held:
        return min(1.0, step / max(1, warmup))
    return schedules.linear_decay(held, steps)(step)


class Budget:
    """Minutes become a count of steps, which the state records. A resumed run keeps to that count.

    `closing` is how many steps take as long as the last validation.
    """

    def __init__(self, settings: Settings, steps_per_epoch: int, closing: int, state: TrainingState) -> None:
        self.minutes, self.warmup = settings.minutes, settings.warmup or 0
        self.closing, self.state = closing, state
        self._steps = settings.planned_steps(steps_per_epoch)
        if state.planned_minutes != self.minutes:  # it resumes with another budget
            state.planned_minutes, state.planned_steps = self.minutes, None
        self._is_recorded = state.planned_steps is not None  # by an earlier process, so it is kept exactly
        self.hold, self._looked = settings.hold or 0.0, (0, 0.0)  # the step and the seconds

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
        if not (steps := self.steps):
            rising = min(1.0, step / max(1, self.warmup))
            return rising if self.minutes else schedules.inverse_square_root(self.warmup)(step)
        if not self.minutes:
            return warm_hold_decay(self.warmup, self.hold, steps, step)
        hold = max(self.hold, 1 / 3)  # the plan is made while the rate holds
        return warm_hold_decay(min(self.warmup, int(steps * hold)), hold, steps, step)

    def plan(self) -> None:
        """Follows each step. The pace is that since it last looked."""
        state, seconds, (step, since) = self.state, 60 * (self.minutes or 0), self._looked
        stretch = _TIMED if state.planned_steps is None else _CHECKED
        if not seconds or self._is_recorded or state.seconds - since < stretch * seconds:
            return
        self._looked, pace = (state.step, state.seconds), (state.step - step) / (state.seconds - since)
        latest = state.step + pace * (_LATEST * seconds - state.seconds)
        if state.planned_steps is None or state.planned_steps > latest:
            fitting = int(pace * (seconds - state.seconds)) - self.closing
            state.planned_steps = state.step + max(0, fitting)
