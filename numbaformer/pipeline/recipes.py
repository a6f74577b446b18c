"""The stage between building a model and its first step: which recipe for few rows applies, if any."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from numbaformer.models.encoder import SequencePredictor
from numbaformer.pipeline.inheritance import labelling_of
from numbaformer.pipeline.plan import Plan, learns_to_compare
from numbaformer.recipes.comparison import learn_to_compare
from numbaformer.recipes.corrections import Correction
from numbaformer.recipes.few_shot import HeadFitting
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.tasks.base import Engine
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.examples import Examples
from numbaformer.training.objectives import Verdict
from numbaformer.training.records import CHECKPOINT
from numbaformer.training.settings import Settings


def has_slow_recipe(settings: Settings) -> bool:
    """Such a run keeps its findings."""
    return bool(settings.probe or settings.rehearse or (settings.folds or 0) > 1)


def apply_recipe(planned: Plan, folder: Path, findings: Findings, ranks: Ranks) -> tuple[Examples, Outcome]:
    """Leave the model as its first step should find it. Returns what to train on, and whether to.

    Rank 0 does the work, and the others get its result.
    """
    model, settings, train = planned.model, planned.settings, planned.dataset.train
    if planned.blueprint.builder or not (planned.dataset.objective or settings.rehearse):
        return train, Outcome()
    model.to(settings.device)
    examples, outcome = ranks.gathered(
        _apply(planned, folder, findings) if ranks.rank == 0 else (None, Outcome())
    )[0]
    if ranks.size > 1:
        compares = learns_to_compare(planned.task, settings)
        changed = [each for name, each in model.parameters().items() if compares or name.startswith("head.")]
        values = ranks.gathered([each.numpy() for each in changed] if ranks.rank == 0 else [])[0]
        for parameter, own in zip(changed, values, strict=True):
            parameter.assign(own)
    return examples or train, outcome


def selection_metric(planned: Plan, engine: Engine) -> Callable[[], Verdict | tuple[str, float]] | None:
    """By which the best model is kept."""
    if (metric := planned.dataset.selection_metric) is None:
        return None
    if planned.settings.rehearse:  # rows that lack some of the labels cannot calibrate them all
        return lambda: Verdict(*metric(engine))._replace(scale=1.0, shift=0.0)
    return partial(metric, engine)


def _apply(planned: Plan, folder: Path, findings: Findings) -> tuple[Examples | None, Outcome]:
    """Returns any examples that take the place of the data's."""
    task, model, dataset, settings = planned.task, planned.model, planned.dataset, planned.settings
    outcome = findings.outcome if has_slow_recipe(settings) else Outcome()
    needs_rows = settings.rehearse and (outcome is None or outcome.tunes)
    if outcome and (folder / CHECKPOINT).exists() and not needs_rows:  # the checkpoint has the weights
        return None, outcome

    examples = None
    if settings.rehearse:
        labelling = labelling_of(task, model)
        examples = Correction(labelling, planned.known_labels, dataset.train, task.tokenizer, settings).run()
        outcome = Outcome(tunes=examples is not None)
    else:
        assert isinstance(model, SequencePredictor)
        assert dataset.objective is not None
        if learns_to_compare(task, settings):
            learn_to_compare(model, dataset.train.inputs, task.tokenizer, settings)
        known = planned.known_labels
        fitting = HeadFitting(model, dataset.train, dataset.objective, dataset.hints, known, settings)
        outcome = fitting.run(task.tokenizer, findings, partial(findings.write, folder))
    if not has_slow_recipe(settings):
        return examples, outcome
    findings.outcome, findings.folds = outcome, []
    findings.write(folder)
    return examples, Findings.read(folder).outcome or outcome  # to the last bit as a resumed run will have it
