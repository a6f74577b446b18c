"""What a task provides: its data, its model, its predictions and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.search import Engine
from numbaformer.text.pairs import Data, Reading
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

Item = TypeVar("Item")


class Prediction(NamedTuple):
    text: str
    confidence: float  # from 0 to 1; for written text, the geometric mean of its tokens' probabilities


class Plan(NamedTuple):
    """Everything that a run needs."""

    task: "Task"
    model: Model
    train: Examples
    valid: Examples
    settings: Settings  # with the task's choices filled in
    notes: list[str]  # what the user should be told


@dataclass(frozen=True)
class Task(ABC):
    """Besides the tokenizer, a task's fields are saved in `config.json`."""

    name: ClassVar[str]
    tokenizer: Tokenizer

    @classmethod
    @abstractmethod
    def plan(cls, data: Data, valid: Data | None, settings: Settings) -> Plan:
        """Read the data, and choose whatever the settings leave open."""

    @abstractmethod
    def engine(self, model: Model, precision: str) -> Engine:
        """A native model, in the form in which the ONNX runner offers an exported one."""

    @abstractmethod
    def predict(self, engine: Engine, texts: Sequence[str], **options: Any) -> list[Prediction]:
        """One prediction for each text, in order."""

    @abstractmethod
    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The metrics, by name."""


def hold_out(items: Sequence[Item], seed: int) -> tuple[list[Item], list[Item]]:
    """Split off one item in twenty for validation: at least one, and at most 1,000."""
    if len(items) < 2:
        raise InputError("one example is too few to train and validate on: give more, or --valid")
    count = min(1000, max(1, len(items) // 20))
    held = set(np.random.default_rng(seed).choice(len(items), count, replace=False).tolist())
    return [item for i, item in enumerate(items) if i not in held], [items[i] for i in sorted(held)]


def list_lines(numbers: Sequence[int]) -> str:
    """The first few line numbers, for a message."""
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
