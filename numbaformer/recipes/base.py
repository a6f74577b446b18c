"""A recipe is the stage before a run's first step, from a model and examples to a model.

It may also measure the model after the last step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.losses import LossFunction
from numbaformer.models import Model
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult


class Inherited(NamedTuple):
    """How the base model stands to the run."""

    name: str
    labels: int  # how many it has, if the run's labels begin with them; otherwise 0
    has_same_head: bool
    is_embedder: bool
    texts_at_once: tuple[int, ...]


class Setup(NamedTuple):
    """What a recipe is told of a run."""

    train: Examples
    valid: Examples
    loss: LossFunction | None
    tokenizer: Tokenizer | None
    labels: Sequence[str]
    texts_at_once: tuple[int, ...]
    base: Inherited | None
    is_own_model: bool  # whether the user's code builds it
    resumes: bool
    may_hold_out: bool  # False if reading found that every row must be learned
    is_valid_given: bool

    def known_labels(self, settings: Settings) -> int:
        """How many labels, from the first on, take the base model's rows of the head."""
        return self.base.labels if self.base and settings.keep_labels else 0


class Tuning(NamedTuple):
    """How to fine-tune, where the user does not say."""

    lr: float  # for a base model of width 384
    epochs: int | None  # None leaves the end to early stopping
    keep_start: bool  # whether the model is of use before its first step, and so may be the best


class Prepared(NamedTuple):
    outcome: Outcome = Outcome()
    changed: tuple[str, ...] = ()  # how the names of the weights that the recipe has changed begin
    examples: Examples | None = None  # to train on, in place of the data's


class Recipe:
    """The plain recipe, which trains the model as it was built. A task's `Dataset` may name another."""

    is_exclusive = True  # whether labels compete, or each is a yes or a no of its own

    def options(self, settings: Settings, setup: Setup) -> dict[str, Any]:
        """Defaults for its own options."""
        if settings.rehearse:
            raise InputError("rehearse needs --from a classifier or a tagger whose labels are kept")
        return {}

    def tuning(self, usual: Tuning, settings: Settings, setup: Setup) -> Tuning:
        """What it makes of the task's `usual` fine-tuning."""
        return usual

    def is_slow(self, settings: Settings) -> bool:
        """If so, the run's folder keeps its findings, and the run can resume from before its first step."""
        return False

    def prepare(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> Prepared:
        """Leave the model as its first step should find it. Only rank 0 calls this."""
        return Prepared()

    def validated(self, result: ValidationResult, settings: Settings) -> ValidationResult:
        """What it makes of the task's selection metric."""
        return result

    def finish(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> dict[str, Any]:
        """The task's fields that only the trained model can decide. Only rank 0 calls this."""
        return {}
