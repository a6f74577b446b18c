"""The few-shot recipe for pictures, where an epoch takes as long as on many thousands of sentences."""

import logging
import math

from numbaformer.recipes.base import Setup, Tuning
from numbaformer.recipes.few_shot import FewShot
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.head_fitting import HeadFitting
from numbaformer.training.problem_types import Array
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_HOPED_GAIN = 0.5  # the share of a probe's mistakes that fine-tuning might mend
_ENOUGH_TUNED = 40  # held-out rows, which show a fine-tuning that has gone wrong


class _ProbeFirst(HeadFitting):
    def _cross_validate(self, folds: list[Array], findings: Findings) -> Outcome:
        """Fine-tuning is tried only if these rows could tell its gain from chance, and on few folds."""
        if self.settings.probe and self.settings.keep_start:
            logits = [self._head(self._without(held)).logits(self._features_of(held)) for held in folds]
            frozen = self._validated(folds, logits, 1 / self.problem_type.softening)
            found = (
                f"On {sum(map(len, folds)):,} held-out rows, {frozen.name} is {frozen.score:.1f} ± "
                f"{frozen.error:.1f} with the encoder frozen"
            )
            if _HOPED_GAIN * (100 - frozen.score) <= 2 * frozen.error:
                log.info(f"{found}. They could not show a gain from fine-tuning; --epochs 3 does it anyway.")
                return Outcome(False, frozen)
            log.info(f"{found}, so fine-tuning is worth a try.")
        return super()._cross_validate(folds[: math.ceil(_ENOUGH_TUNED / len(folds[0]))], findings)


class FewPictures(FewShot):
    head_fitting = _ProbeFirst

    def tuning(self, usual: Tuning, settings: Settings, setup: Setup) -> Tuning:
        """Whoever asks for adapters wants them trained."""
        tuning = super().tuning(usual, settings, setup)
        return tuning._replace(keep_start=tuning.keep_start and not settings.lora)

    def _probes(self, settings: Settings, setup: Setup) -> bool:
        """With LoRA too, since a few epochs are too short for a random head."""
        return setup.base is not None and not setup.base.has_same_head
