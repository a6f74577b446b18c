"""What a run writes as it goes: its history, and the checkpoint from which it can resume."""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from numbaformer.core.module import Module
from numbaformer.core.tensor_files import Pending, TensorFile, load_weights, write_tensors
from numbaformer.errors import InputError
from numbaformer.training.trainer import Trainer

WEIGHTS, CHECKPOINT, HISTORY = "model.safetensors", "checkpoint.safetensors", "history.jsonl"
TIMES = "times.jsonl"  # apart from the history, which is the same bytes whenever a run is repeated
_STATE = "standing"  # the key of a checkpoint's metadata
_BEST_SCORE = "best_merit"  # what that calls `best_score`

Callback = Callable[[dict[str, Any]], object]  # which is given each line of the history


@dataclass
class TrainingState:
    """How far a run has come."""

    data_digest: str
    step: int = 0
    seconds: float = 0.0
    best_loss: float = math.inf
    best_score: float = -math.inf  # its selection metric, or else minus its loss
    best_step: int = 0
    stale: int = 0  # validations since the last real improvement
    skipped: int = 0  # steps in a row whose gradient was not finite
    planned_minutes: float | None = None  # a budget, and the steps that were found to fit in it
    planned_steps: int | None = None


class Store(Protocol):
    """Where a run keeps its best model."""

    path: Path

    @property
    def stored(self) -> Module:
        """The weights that change."""

    def write(self, weights: Mapping[str, Pending]) -> None: ...

    def restore(self) -> None:
        """Leave the model with what was last written."""


class WeightsFile:
    def __init__(self, folder: Path, model: Module) -> None:
        self.path, self.stored = folder / WEIGHTS, model

    def write(self, weights: Mapping[str, Pending]) -> None:
        write_tensors(self.path, weights)

    def restore(self) -> None:
        load_weights(self.stored, self.path)


def save_checkpoint(folder: Path, trainer: Trainer, state: TrainingState) -> None:
    """The history reaches the disk first, so that it is never behind the checkpoint."""
    for name in (HISTORY, TIMES) if state.step else ():
        with (folder / name).open("ab") as file:
            os.fsync(file.fileno())
    stored = asdict(state)
    stored[_BEST_SCORE] = stored.pop("best_score")
    write_tensors(folder / CHECKPOINT, trainer.pending_state(), {_STATE: json.dumps(stored)})


def read_state(folder: Path) -> TrainingState:
    return _open_checkpoint(folder / CHECKPOINT)[1]


def check_same_data(folder: Path, stored_digest: str, data_digest: str) -> None:
    if stored_digest != data_digest:
        raise InputError(
            f"the run in {folder} was started on other data or another base model, so it cannot resume"
        )


def is_untrained(folder: Path) -> bool:
    """Whether there is a checkpoint of ours from before the first step."""
    with suppress(InputError):
        return read_state(folder).step == 0
    return False


def _open_checkpoint(path: Path) -> tuple[TensorFile, TrainingState]:
    try:
        file = TensorFile(path)
        stored = dict(json.loads(file.metadata[_STATE]))
        stored["best_score"] = stored.pop(_BEST_SCORE, -math.inf)
        return file, TrainingState(**stored)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def load_checkpoint(folder: Path, trainer: Trainer, data_digest: str) -> TrainingState:
    """Put the trainer where the checkpoint left off, if there is one."""
    path = folder / CHECKPOINT
    if not path.exists():
        return TrainingState(data_digest)
    arrays, state = _open_checkpoint(path)
    check_same_data(folder, state.data_digest, data_digest)
    try:
        trainer.load_state(arrays)
    except InputError as error:
        raise InputError(f"{path} belongs to another model: {error}") from None
    return state


def rewind_history(folder: Path, steps: int) -> None:
    """Forget the steps after the checkpoint, which are about to be taken again."""
    with (folder / HISTORY).open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(file.readline()) for _ in range(steps)))
    with (folder / TIMES).open("a+b") as file:
        kept = file.seek(0)
        with suppress(ValueError):  # at the end, or at a line that a kill tore
            while json.loads(line := file.readline())["step"] <= steps:
                kept += len(line)
        file.truncate(kept)


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one record, not {callback!r:.60}")


def append_history(folder: Path, records: list[dict[str, Any]], state: TrainingState) -> None:
    times = [{"step": state.step, "seconds": round(state.seconds, 3)}]
    for name, objects in ((HISTORY, records), (TIMES, times)):
        with (folder / name).open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(each) + "\n" for each in objects)
