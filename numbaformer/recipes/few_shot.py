"""The recipe of a classifier or a scorer: a linear probe, then fine-tuning; on few rows, cross-validated."""

from collections.abc import Sequence
from typing import Any

from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.base import Prepared, Setup, Tuning
from numbaformer.recipes.comparison import learn_to_compare
from numbaformer.recipes.corrections import Corrections
from numbaformer.recipes.findings import Findings
from numbaformer.recipes.head_fitting import FOLDS, HeadFitting
from numbaformer.training.hyperparameters import FEW_ROWS
from numbaformer.training.problem_types import ProblemType, SeveralLabels
from numbaformer.training.settings import Settings

_FEW_PAIRS = 700  # on more, their own labels teach the encoder to compare sooner
_EPOCHS_AFTER_COMPARING = 3


class FewShot(Corrections):
    """`hints` has a sequence for each label, such as its name, which the probe learns as one more row."""

    head_fitting = HeadFitting

    def __init__(self, problem_type: ProblemType, hints: Sequence[Any] = ()) -> None:
        super().__init__()
        self.problem_type, self.hints = problem_type, hints
        self.is_exclusive = not isinstance(problem_type, SeveralLabels)

    def options(self, settings: Settings, setup: Setup) -> dict[str, Any]:
        corrections = super().options(settings, setup)
        settings = settings.with_defaults(**corrections)
        if setup.is_own_model and settings.probes_or_folds:
            raise InputError("probe and folds are for numbaformer's own heads, not for a model= of yours")
        if setup.is_own_model or settings.rehearse:
            return corrections | {"probe": False, "folds": 1}
        return corrections | {
            "probe": self._probes(settings, setup),
            "folds": 1 if len(setup.valid) else FOLDS,
        }

    def tuning(self, usual: Tuning, settings: Settings, setup: Setup) -> Tuning:
        if not settings.probe:
            return usual._replace(keep_start=usual.keep_start and bool(settings.rehearse))
        if not self.problem_type.pairs:
            return usual
        # Few pairs are soon memorised, but a short and gentle tuning always gains on their probe.
        lr = usual.lr / 2 if len(setup.train) < FEW_ROWS else usual.lr
        return Tuning(lr, usual.epochs and min(usual.epochs, _EPOCHS_AFTER_COMPARING), keep_start=False)

    def is_slow(self, settings: Settings) -> bool:
        return settings.probes_or_folds or super().is_slow(settings)

    def prepare(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> Prepared:
        if setup.is_own_model or settings.rehearse:
            return super().prepare(model, settings, setup, findings)
        if outcome := findings.settled():
            return Prepared(outcome)

        assert isinstance(model, SequencePredictor)
        model.to(settings.device)
        changed: tuple[str, ...] = ("head.",)
        if settings.probe and self.problem_type.pairs and setup.tokenizer:
            learn_to_compare(model, setup.train.inputs, setup.tokenizer, settings)
            changed = tuple(model.parameters())
        outcome = self.head_fitting(model, settings, setup, self.problem_type, self.hints).run(findings)
        return Prepared(findings.conclude(outcome) if self.is_slow(settings) else outcome, changed)

    def _probes(self, settings: Settings, setup: Setup) -> bool:
        """Only a new head is fitted so. With LoRA it starts at random, as it does in peft."""
        base = setup.base
        if base is None or base.has_same_head or setup.known_labels(settings) or settings.lora:
            return False
        if not self.problem_type.pairs:
            return True
        # A probe finds nothing in the features of a pair, unless the encoder first learns to compare.
        is_hurried = settings.steps or settings.minutes
        return base.is_embedder and len(setup.train) < _FEW_PAIRS and not is_hurried
