"""What a recipe has found so far. The run's folder keeps it, so that resuming need not find it again."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.training.objectives import Array, Verdict

FINDINGS = "few_shot.json"


class Outcome(NamedTuple):
    tunes: bool = True  # False if the encoder is better left as it is
    verdict: Verdict | None = None  # of cross-validation, which stands in for validation


@dataclass
class Findings:
    data_digest: str
    epochs: int | None  # the budget that they hold for
    folds: list[Array] = field(default_factory=list)  # the logits of each fold that has been fine-tuned
    outcome: Outcome | None = None  # once it is known, the folds are dropped
    groups_copies: bool = True  # whether a row's copies are held out with it

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / FINDINGS)
        try:
            findings = cls(**stored)
            findings.folds = [np.array(logits, np.float32) for logits in stored["folds"]]
            if stored["outcome"]:
                tunes, verdict = stored["outcome"]
                if verdict:
                    verdict = Verdict(**{**verdict, "shift": np.array(verdict["shift"])})
                findings.outcome = Outcome(tunes, verdict)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / FINDINGS} is damaged: {error}") from None
        return findings

    def write(self, folder: Path) -> None:
        stored = {**vars(self), "folds": [logits.tolist() for logits in self.folds]}
        if self.outcome and (verdict := self.outcome.verdict):
            shift = np.asarray(verdict.shift).tolist()
            stored["outcome"] = self.outcome.tunes, {**verdict._asdict(), "shift": shift}
        write_json(folder / FINDINGS, stored)


def has_findings(folder: Path) -> bool:
    """Whether there is such a file, and a run wrote it."""
    with suppress(InputError):
        return bool(Findings.read(folder))
    return False
