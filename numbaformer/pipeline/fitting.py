"""The last stage of training: apply the task's recipe, take the steps, and write the run's folder."""

import logging
import zlib
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.data.cache import CACHE
from numbaformer.errors import InputError
from numbaformer.files import read_json, remove_shared, write_json
from numbaformer.inference.engine import NativeEngine
from numbaformer.kernels.protocol import Backend
from numbaformer.pipeline.folders import RUN, RunFolder, has_weights
from numbaformer.pipeline.loading import BaseRecord
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.plan import Plan
from numbaformer.pipeline.upgrade import storable_fields, stored_findings, upgraded_recipe
from numbaformer.pretrained.adapters import AdapterFile, write_settings
from numbaformer.pretrained.folders import description_file
from numbaformer.pretrained.peft import WeightNames
from numbaformer.recipes.base import Prepared
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.tasks.base import Engine
from numbaformer.training.display import RESUME_ADVICE, Display
from numbaformer.training.distributed.data_parallel import ParallelEngine
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.fit import Fit
from numbaformer.training.guards import announced_signals, held_signals
from numbaformer.training.loop import make_trainer
from numbaformer.training.records import CHECKPOINT, Callback, Store, WeightsFile, check_same_data
from numbaformer.training.settings import write_toml
from numbaformer.training.trainer import validation_precision
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Where a run computes and writes."""

    folder: RunFolder
    ranks: Ranks
    backend: Backend
    display: Display
    source: dict[str, Any]  # the task and the files, which `run.toml` has beside the settings
    base: BaseRecord | None  # of a run that stores only an adapter


def fit(plan: Plan, place: Place, callback: Callback | None = None) -> Pipeline:
    folder, ranks, display = place.folder, place.ranks, place.display
    with ranks.together():
        ranks.gathered(None)  # every rank has seen the folder as it was
        for note in (*plan.notes, *ranks.describe()):
            display.note(note)
        folder.begin()
        run, findings = _start(plan, place)
        run.callback = callback

    with held_signals() as signals, ranks.together(), display:  # no rank ends before the checkpoint
        folder.has_progress = lambda: bool(run.saved_step or run.state.best_step)
        if plan.task.known_scope and not run.is_over():  # a finished run goes on, and its features will move
            plan = _with_fields(plan, place, {"scope": None})
        if folder.writes:
            if not (folder.path / CHECKPOINT).exists():
                run.save()  # so that a run which is killed at any later moment can resume
            _describe(plan, place)
        run.run(display, signals)
        if run.is_over():
            plan = _finished(plan, place, findings)
        if folder.writes:
            folder.drop_replaced()
            if run.is_over():
                _forget_text(folder.path)
    return _pipeline(plan)


def _start(plan: Plan, place: Place) -> tuple[Fit, Findings | None]:
    """Apply the recipe, and take up any checkpoint. Only rank 0 has the recipe's findings."""
    model, dataset, settings, path = plan.model, plan.dataset, plan.settings, place.folder.path
    digest = dataset.train.digest() + dataset.valid.digest() + (place.base.digest if place.base else "")
    findings = _findings(plan, place, digest) if place.ranks.rank == 0 else None
    prepared = _apply_recipe(plan, place, findings)

    store: Store = WeightsFile(path, model)
    if place.base:
        store = AdapterFile(path, model, _weight_names(plan), place.backend)
    trainer = make_trainer(model, settings, plan.setup.loss, place.ranks)
    train = prepared.examples or dataset.train
    run = Fit(trainer, train, dataset.valid, settings, store, place.ranks, digest)
    run.cross_validated = prepared.outcome.cross_validated
    run.tunes = prepared.outcome.tunes or run.state.step > 0
    if dataset.selection_metric:
        engine = ParallelEngine(place.ranks, model, validation_precision(model))
        run.selection_metric = partial(_validate, plan, engine)
    _check_agreement(run)
    return run, findings


def _finished(plan: Plan, place: Place, findings: Findings | None) -> Plan:
    """With the task's fields that the recipe finds in the trained model. The folder gets them too."""
    own = plan.dataset.recipe.finish(plan.model, plan.settings, plan.setup, findings) if findings else {}
    return _with_fields(plan, place, place.ranks.gathered(own and storable_fields(place.folder.path, own))[0])


def _with_fields(plan: Plan, place: Place, fields: dict[str, Any]) -> Plan:
    if all(getattr(plan.task, name) == value for name, value in fields.items()):
        return plan
    plan = plan._replace(task=replace(plan.task, **fields))
    if place.folder.writes:
        file = description_file(place.folder.path)
        description = read_json(file)
        write_json(file, {**description, "task_config": description["task_config"] | fields})
    return plan


def _apply_recipe(plan: Plan, place: Place, findings: Findings | None) -> Prepared:
    """Rank 0 does the work, and the others get its result."""
    prepared, ranks = Prepared(), place.ranks
    if findings:
        recipe = upgraded_recipe(plan.dataset.recipe, findings)
        announce = partial(place.display.report, f"Stopped before the first step. {RESUME_ADVICE}")
        with announced_signals(announce) if recipe.is_slow(plan.settings) else nullcontext():
            prepared = recipe.prepare(plan.model, plan.settings, plan.setup, findings)
    if ranks.size == 1:
        return prepared

    prepared = ranks.gathered(prepared)[0]
    changed = [each for name, each in plan.model.parameters().items() if name.startswith(prepared.changed)]
    weights = ranks.gathered([each.numpy() for each in changed] if ranks.rank == 0 else [])[0]
    for parameter, values in zip(changed, weights, strict=True):
        parameter.assign(values)
    return prepared


def _findings(plan: Plan, place: Place, digest: str) -> Findings:
    """What the recipe has found so far. From here on, a run that has a slow one can resume."""
    path, settings = place.folder.path, plan.settings
    if not plan.dataset.recipe.is_slow(settings):
        return Findings(path, digest, settings.epochs, outcome=Outcome())
    if not place.folder.resumes:
        findings = Findings(path, digest, settings.epochs)
        findings.write()
        _describe(plan, place)
        return findings
    findings = stored_findings(path, plan.setup, settings)
    check_same_data(path, findings.data_digest, digest)
    if findings.epochs != settings.epochs:  # a fold takes as many epochs as the run
        return replace(findings, epochs=settings.epochs, folds=[], distances=[], outcome=None)
    return findings


def _validate(plan: Plan, engine: Engine) -> ValidationResult:
    assert plan.dataset.selection_metric
    result = ValidationResult(*plan.dataset.selection_metric(engine))
    return plan.dataset.recipe.validated(result, plan.settings)


def _describe(plan: Plan, place: Place) -> None:
    """Write all that a folder has but its weights and its history."""
    path, base = place.folder.path, place.base
    write_toml(path / RUN, place.source | asdict(plan.settings))
    if has_weights(path):
        return
    _pipeline(plan).describe(path, **{"base_digest": base.digest} if base else {})
    if base:
        write_settings(path, plan.model, _weight_names(plan), base.name, base.revision)


def _pipeline(plan: Plan) -> Pipeline:
    engine = NativeEngine(plan.model, validation_precision(plan.model))
    return Pipeline(plan.task, engine, plan.model, plan.blueprint)


def _weight_names(plan: Plan) -> WeightNames:
    return WeightNames(plan.blueprint.family, plan.task.hub_head)


def _forget_text(folder: Path) -> None:
    """The training text can be read back from its ids, and a finished model's folder gets shared."""
    try:
        remove_shared(folder / CACHE)
    except OSError as error:
        log.warning(f"Could not remove {folder / CACHE}, which holds the training text: {error.strerror}.")


def _check_agreement(run: Fit) -> None:
    """Ranks that differ would add up the gradients of different models, or wait for each other."""
    if run.ranks.size == 1:
        return
    own = {"data": run.state.data_digest, "--out": run.folder, "checkpoint": run.state.step}
    own |= {name.rstrip("_"): value for name, value in asdict(run.settings).items() if name != "threads"}
    own["first weights"] = [zlib.crc32(each.numpy().data) for each in run.trainer.model.parameters().values()]
    first, *others = run.ranks.gathered(own)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs[name] != first[name]]:
            raise InputError(
                f"ranks 0 and {rank} differ in their {differing[0]}: "
                "every rank needs the same command, with its files and --out on a file system that all share"
            )
