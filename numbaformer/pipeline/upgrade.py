"""All that exists only for folders that earlier releases stored. Each is brought up to date as it loads."""

from copy import copy, deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from numbaformer.files import read_json
from numbaformer.pipeline.folders import RUN, has_weights
from numbaformer.pretrained.folders import description_file
from numbaformer.recipes.base import Recipe, Setup
from numbaformer.recipes.few_shot import FewShot
from numbaformer.recipes.findings import FINDINGS, Findings, Outcome
from numbaformer.recipes.head_fitting import HeadFitting
from numbaformer.tasks.base import Task
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.problem_types import Array, OneLabel
from numbaformer.training.records import read_state
from numbaformer.training.settings import Settings, read_toml
from numbaformer.training.validation import ValidationResult

# A run from before these options existed must not get today's defaults for them.
_OFF_UNLESS_SAVED = {"sampled_softmax": 0, "hold": 0.0, "probe": False, "folds": 0, "drop_copies": False}
_FIELDS_UNLESS_SAVED = {
    "word_rule": {"groups_posts": True},
    "validates_in_windows": False,
    "reads_message_fields": False,
}


def upgraded_fields(kind: type[Task], description: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A task's stored fields. One that is missing gets the value with which the model was trained."""
    stored: dict[str, Any] = dict(description["task_config"])
    if "format_version" not in description:  # a checkpoint's, which has just been worked out
        return stored
    names = {each.name for each in fields(kind)}
    for name in names & _FIELDS_UNLESS_SAVED.keys():
        stored.setdefault(name, deepcopy(_FIELDS_UNLESS_SAVED[name]))
    if "default_fills_in" in names and stored.get("default_prompt"):
        stored.setdefault("default_fills_in", True)
    if stored.get("chat_template") and stored.get("chat_variables") is None:
        stored["chat_variables"] = _guessed_chat_variables(tokenizer)
    return stored


def storable_fields(folder: Path, found: dict[str, Any]) -> dict[str, Any]:
    """A run that began before its task had one of these fields ends without it."""
    stored = read_json(description_file(folder))["task_config"]
    return {name: value for name, value in found.items() if name in stored}


def stored_settings(folder: Path, kind: type[Task]) -> dict[str, Any]:
    """The run's `run.toml`."""
    off = {name: value for name, value in _OFF_UNLESS_SAVED.items() if kind.takes(name)}
    return off | read_toml(folder / RUN)


def stored_findings(folder: Path, setup: Setup, settings: Settings) -> Findings:
    """A run may have kept none. Unless it has finished, its folds are then found again, dealt as before."""
    if (folder / FINDINGS).exists():
        return Findings.read(folder)
    state, epochs = read_state(folder), read_toml(folder / RUN).get("epochs")
    findings = Findings(folder, state.data_digest, epochs, version=0)
    kept_its_probe = not state.step and not len(setup.valid) and has_weights(folder)
    if kept_its_probe or (epochs and state.step == epochs * setup.train.steps_per_epoch(settings)):
        findings.outcome = Outcome(tunes=False)
    return findings


def upgraded_recipe(recipe: Recipe, findings: Findings) -> Recipe:
    """A run goes on with the cross-validation that it began with."""
    if isinstance(recipe, FewShot) and findings.version < 2:
        recipe = copy(recipe)
        recipe.head_fitting = _HeadFitting1 if findings.version else _HeadFitting0
    return recipe


class _HeadFitting1(HeadFitting):
    """It calibrates from a fitted guess, and keeps a probe that scores 80 if fine-tuning is worse at all."""

    def _compare(
        self, folds: list[Array], frozen: list[Array], tuned: list[Array]
    ) -> tuple[ValidationResult, ValidationResult]:
        probed = frozen[: len(tuned)]
        self._is_good = self._validated(folds, frozen, self._guess(frozen, frozen)).score >= 80
        before = self._validated(folds, probed, self._guess(probed, probed))
        after = self._validated(folds, tuned, self._guess(tuned, probed))
        if isinstance(self.problem_type, OneLabel):
            after = after._replace(scale=(1 - len(folds[0]) / len(self.train)) ** 0.5 * after.scale)
        return before, after

    def _guess(self, logits: list[Array], probed: list[Array]) -> float:
        if not (self.settings.probe and isinstance(self.problem_type, OneLabel)):
            return 1.0
        before, after = (np.sqrt(np.vstack(each).var(1).mean()) for each in (probed, logits))
        shrinking = before / after if before > 0 and after > 0 else 1
        return float(1.2 * self.problem_type.outputs ** (1 / 3) * shrinking)

    def _is_clearly_better(self, frozen: ValidationResult, tuned: ValidationResult) -> bool:
        return self._is_good or super()._is_clearly_better(frozen, tuned)


class _HeadFitting0(_HeadFitting1):
    """It holds out a row without its copies."""

    def _distinct(self) -> Array:
        return self.order


def _guessed_chat_variables(tokenizer: Tokenizer) -> dict[str, str]:
    names = {index: name for name, index in tokenizer.special_tokens.items()}
    marks = tokenizer.add_special_tokens([])[0]
    opening = names.get(marks[0], "") if marks else ""
    return {"bos_token": opening, "eos_token": "</s>" if "</s>" in names.values() else ""}
