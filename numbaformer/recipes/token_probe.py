"""The recipe of a tagger: on few sentences, a linear probe of the tokens' embeddings, then fine-tuning.

Nearly every word is outside the entities, so a random head spends a short run on learning just that.
"""

from typing import Any

import numpy as np

from numbaformer.errors import InputError
from numbaformer.models import Model, Tagger
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.recipes.base import Prepared, Setup, Tuning
from numbaformer.recipes.corrections import Corrections
from numbaformer.recipes.findings import Findings
from numbaformer.recipes.probe import fit_probe, read_out
from numbaformer.training import hyperparameters
from numbaformer.training.problem_types import OneLabel
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult

_FEW_SENTENCES = 3000
_PROBED_TOKENS = 32_768


class TokenProbe(Corrections):
    def options(self, settings: Settings, setup: Setup) -> dict[str, Any]:
        corrections = super().options(settings, setup)
        settings, base = settings.with_defaults(**corrections), setup.base
        if setup.is_own_model and settings.probe:
            raise InputError("probe is for numbaformer's own heads, not for a model= of yours")
        has_new_head = base is not None and not (base.has_same_head or setup.known_labels(settings))
        is_few = len(setup.train) < _FEW_SENTENCES
        return corrections | {"probe": has_new_head and is_few and not (settings.lora or setup.is_own_model)}

    def tuning(self, usual: Tuning, settings: Settings, setup: Setup) -> Tuning:
        """A few held-out sentences could not tell when to stop."""
        if settings.probe and len(setup.train) < hyperparameters.FEW_ROWS:
            return usual._replace(epochs=hyperparameters.tuning_epochs(len(setup.train)))
        return usual

    def prepare(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> Prepared:
        if not settings.probe or setup.resumes:  # and then the checkpoint has the head
            return super().prepare(model, settings, setup, findings)
        assert isinstance(model, Tagger)
        model.to(settings.device)
        order = np.random.default_rng([settings.seed, 3]).permutation(len(setup.train))
        count = np.searchsorted(setup.train.tokens[order].cumsum(), _PROBED_TOKENS) + 1
        rows = setup.train.among(order[:count])

        features = np.vstack(read_out(model, rows.inputs, model.features))
        tags, problem_type = np.concatenate(rows.targets or ()), OneLabel(len(setup.labels))
        if (is_read := tags != IGNORE_INDEX).any():
            weight, bias = fit_probe(features[is_read], problem_type.dense(tags[is_read]), problem_type)
            model.head.load_weights({"weight": weight, "bias": bias})
        return Prepared(changed=("head.",))

    def validated(self, result: ValidationResult, settings: Settings) -> ValidationResult:
        """Without a probe, the best F1 is kept, however small its lead."""
        return super().validated(result if settings.probe else result._replace(error=0.0), settings)
