"""What a recipe has found so far. The run's folder keeps it, so that resuming need not find it again."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.training.problem_types import Array
from numbaformer.training.records import CHECKPOINT
from numbaformer.training.validation import ValidationResult

FINDINGS = "few_shot.json"


class Outcome(NamedTuple):
    tunes: bool = True  # False if the encoder is better left as it is
    cross_validated: ValidationResult | None = None  # which stands in for validation


@dataclass
class Findings:
    folder: Path
    data_digest: str
    epochs: int | None  # the budget that they hold for
    folds: list[Array] = field(default_factory=list)  # the logits of each fold that has been fine-tuned
    outcome: Outcome | None = None  # once it is known, the folds are dropped
    distances: list[float] = field(
        default_factory=list
    )  # of those folds' rows, from the rows that they learned
    version: int = 2  # of the recipe with which the run began

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / FINDINGS)
        try:
            findings = cls(folder, stored["data_digest"], stored["epochs"], version=stored.get("version", 1))
            findings.folds = [np.array(logits, np.float32) for logits in stored["folds"]]
            findings.distances = list(map(float, stored.get("distances", ())))
            if stored["outcome"]:
                tunes, result = stored["outcome"]
                if result:
                    result = ValidationResult(**{**result, "shift": np.array(result["shift"])})
                findings.outcome = Outcome(tunes, result)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / FINDINGS} is damaged: {error}") from None
        return findings

    def write(self) -> None:
        stored: dict[str, Any] = {**vars(self), "folds": [logits.tolist() for logits in self.folds]}
        del stored["folder"]
        if self.outcome and (result := self.outcome.cross_validated):
            shift = np.asarray(result.shift).tolist()
            stored["outcome"] = self.outcome.tunes, {**result._asdict(), "shift": shift}
        write_json(self.folder / FINDINGS, stored)

    def conclude(self, outcome: Outcome) -> Outcome:
        """Store the outcome, and return it to the last bit as a resumed run will read it."""
        self.outcome, self.folds = outcome, []
        self.write()
        return self.read(self.folder).outcome or outcome

    def settled(self) -> Outcome | None:
        """The outcome, if a checkpoint also has the weights that the recipe left."""
        return self.outcome if (self.folder / CHECKPOINT).exists() else None


def has_findings(folder: Path) -> bool:
    """Whether there is such a file, and a run wrote it."""
    with suppress(InputError):
        return bool(Findings.read(folder))
    return False
