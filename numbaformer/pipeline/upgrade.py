"""All that exists only for runs that earlier releases stored. Each is brought up to date as it is loaded."""

from pathlib import Path
from typing import Any

from numbaformer.pipeline.folders import RUN, has_weights
from numbaformer.pipeline.plan import Plan
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.tasks.base import Task
from numbaformer.training.records import read_state
from numbaformer.training.settings import read_toml

# A run from before these options existed must not get today's defaults for them.
_OFF_UNLESS_SAVED = {"sampled_softmax": 0, "hold": 0.0, "probe": False, "folds": 0}


def stored_settings(folder: Path, kind: type[Task]) -> dict[str, Any]:
    """The run's `run.toml`."""
    off = {name: value for name, value in _OFF_UNLESS_SAVED.items() if kind.takes(name)}
    return off | read_toml(folder / RUN)


def missing_findings(folder: Path, planned: Plan) -> Findings:
    """For a run that kept none. Unless it has finished, its folds are found again, dealt as before."""
    state = read_state(folder)
    findings = Findings(state.data_digest, read_toml(folder / RUN).get("epochs"), groups_copies=False)
    kept_its_probe = not state.step and not len(planned.dataset.valid) and has_weights(folder)
    per_epoch = planned.dataset.train.steps_per_epoch(planned.settings)
    if kept_its_probe or (findings.epochs and state.step == findings.epochs * per_epoch):
        findings.outcome = Outcome(tunes=False)
    return findings
