"""From files and options to a trained model in a folder."""

import logging
import zlib
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from numbaformer.core.run import trainable_precision
from numbaformer.data.cache import CACHE
from numbaformer.data.sources import Data, paths_of
from numbaformer.errors import InputError
from numbaformer.files import FilePath, remove_shared
from numbaformer.inference.engine import NativeEngine
from numbaformer.kernels.protocol import Backend
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.folders import RUN, RunFolder, has_weights
from numbaformer.pipeline.loading import BaseRecord, load_base_model, open_device, read_blueprint
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.plan import Plan, plan
from numbaformer.pipeline.recipes import apply_recipe, has_slow_recipe, selection_metric
from numbaformer.pipeline.upgrade import missing_findings, stored_settings
from numbaformer.pretrained.adapters import AdapterFile, Layout, write_settings
from numbaformer.pretrained.folders import description_file
from numbaformer.recipes.findings import FINDINGS, Findings
from numbaformer.tasks import get_task
from numbaformer.training.display import Display
from numbaformer.training.distributed.data_parallel import ParallelEngine
from numbaformer.training.distributed.ranks import Ranks, join
from numbaformer.training.fit import Fit
from numbaformer.training.guards import announced_signals, held_signals
from numbaformer.training.profile import Profile
from numbaformer.training.records import CHECKPOINT, check_same_data
from numbaformer.training.settings import DataOptions, RuntimeOptions, Settings, read_toml, write_toml

log = logging.getLogger(__name__)

# If the data's options change anything, the ids' digest shows it.
_FREE_ON_RESUME = {each.name for each in fields(DataOptions) + fields(RuntimeOptions)}


def train(
    task: str,
    data: Data | None = None,
    *,
    out: FilePath,
    valid: Data | None = None,
    config: FilePath | None = None,
    model: Builder | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Pipeline:
    """Train a model into the folder `out`, and return the one that did best in validation.

    The options are the fields of `training.settings.Settings`. They override the TOML file `config`,
    which may also name the `files` and `valid`. With `resume`, the run in `out` goes on, if there is one.
    With `overwrite`, it is replaced. `model` is a function from the chosen `Config` to a model of your own.
    Under `mpiexec`, every rank makes the same call, and they train one model together.
    """
    ranks = join()
    with ExitStack() as held:  # the folder's lock, and what undoes a start that fails
        with ranks.together():
            kind, folder = get_task(task), RunFolder(Path(out), held, writes=ranks.rank == 0)
            with ranks.first_rank_first():  # which fills the caches that the others read
                folder.open(resume, overwrite)
                resumed = folder.path if folder.resumes else None
                data, valid, settings = _settle(task, data, valid, config, options, resumed)
                folder.check_is_not_read(settings.from_)
                files = {"files": paths_of(data), "valid": None if valid is None else paths_of(valid)}
                if ranks.size > 1:
                    _refuse_pipes([*(files["files"] or ()), *(files["valid"] or ())])
                backend = _open_device(settings, ranks)
                if resumed:
                    _check_builder(resumed, model)
                packer = backend if settings.lora else None  # a frozen matrix is needed only packed
                base = (
                    load_base_model(settings.from_, model, packer, tuned_for=task)[0]
                    if settings.from_
                    else None
                )
                recorded = BaseRecord.of(base) if base and settings.lora else None
                folder.lock()  # no sooner, since a new folder could hide a model of the same name on the Hub
                planned = plan(kind, data, valid, settings, folder.path, base, model, folder.resumes)
                del base  # its weights have been taken
            ranks.gathered(None)  # every rank has seen the folder as it was
            run = _Run(planned, folder, ranks, recorded, {"task": task, **files})
            display = Display(progress and ranks.rank == 0)
            for note in (*planned.notes, *ranks.describe()):
                display.note(note)
            fit = run.prepare(backend, display)
        with held_signals() as signals, ranks.together(), display:  # no rank ends before the checkpoint
            run.finish(fit, display, signals)
    return run.pipeline


class _Run:
    """A planned run in its folder. `source` has the entries of `run.toml` that are no settings."""

    def __init__(
        self, planned: Plan, folder: RunFolder, ranks: Ranks, base: BaseRecord | None, source: dict[str, Any]
    ) -> None:
        self.planned, self.folder, self.ranks, self.base, self.source = planned, folder, ranks, base, source
        self.layout = Layout(planned.blueprint.family, planned.task.name)
        engine = NativeEngine(planned.model, planned.settings.precision)
        self.pipeline = Pipeline(planned.task, engine, planned.model, planned.blueprint)

    def prepare(self, backend: Backend, display: Display) -> Fit:
        """Apply the recipe for few rows, if there is one, and take up any checkpoint."""
        planned, path = self.planned, self.folder.path
        model, dataset, settings = planned.model, planned.dataset, planned.settings
        digest = dataset.train.digest() + dataset.valid.digest() + (self.base.digest if self.base else "")
        self.folder.begin()
        findings = self._findings(digest) if self.folder.writes else None
        message = "Stopped before the first step. The same command with --resume goes on from there."
        with announced_signals(partial(display.report, message)) if findings else nullcontext():
            train, outcome = apply_recipe(planned, path, findings or Findings(digest, None), self.ranks)

        metric = selection_metric(planned, ParallelEngine(self.ranks, model, settings.precision))
        store = AdapterFile(path, model, self.layout, backend) if self.base else None
        fit = Fit(model, train, dataset.valid, settings, path, metric, self.ranks, store, digest)
        fit.cross_validated, fit.tunes = outcome.verdict, outcome.tunes or fit.state.step > 0
        _check_agreement(fit)
        return fit

    def finish(self, fit: Fit, display: Display, signals: list[int]) -> None:
        self.folder.has_progress = lambda: bool(fit.saved_step or fit.state.best_step)
        if fit.writes:
            if not (fit.folder / CHECKPOINT).exists():
                fit.save()  # so that a run which is killed at any later moment can resume
            self._describe()
        fit.run(display, signals)
        if fit.writes:
            self.folder.drop_replaced()
            if fit.is_over():
                _forget_text(fit.folder)

    def _findings(self, digest: str) -> Findings | None:
        """What the recipe has found so far. From here on, a run that has a slow one can resume."""
        path, settings = self.folder.path, self.planned.settings
        if not has_slow_recipe(settings):
            return None
        if not self.folder.resumes:
            findings = Findings(digest, settings.epochs)
            findings.write(path)
            self._describe()
            return findings
        findings = Findings.read(path) if (path / FINDINGS).exists() else missing_findings(path, self.planned)
        check_same_data(path, findings.data_digest, digest)
        if findings.epochs != settings.epochs:  # a fold takes as many epochs as the run
            return replace(findings, epochs=settings.epochs, folds=[], outcome=None)
        return findings

    def _describe(self) -> None:
        """Write all that a folder has but its weights and its history."""
        path, base = self.folder.path, self.base
        write_toml(path / RUN, {**self.source, **asdict(self.planned.settings)})
        if not has_weights(path):
            self.pipeline.describe(path, **{"base_digest": base.digest} if base else {})
            if base:
                write_settings(path, self.planned.model, self.layout, base.name, base.revision)


def _settle(
    task: str,
    data: Data | None,
    valid: Data | None,
    config: FilePath | None,
    options: dict[str, Any],
    resumed: Path | None,
) -> tuple[Data, Data | None, Settings]:
    """The options override the TOML file, which overrides the settings of the run that is `resumed`."""
    saved = stored_settings(resumed, get_task(task)) if resumed else {}
    configured = {} if config is None else read_toml(config)
    for table in (configured, saved):
        if (other := table.pop("task", task)) != task:
            raise InputError(f"the settings are for the task {other}, not {task}")
        files, valid_files = table.pop("files", None), table.pop("valid", None)
        data, valid = files if data is None else data, valid_files if valid is None else valid
    if data is None:
        raise InputError("there is nothing to train on: give the data's files")
    before = Settings().updated(saved)
    settings = before.updated(configured).updated(options)
    free = _FREE_ON_RESUME
    if task != "embed" and _rows_an_update(settings) == _rows_an_update(before):  # its batch is its negatives
        free = free | {"batch_size", "accumulate"}
    for name, value in asdict(before).items() if resumed else ():
        if name not in free and getattr(settings, name) != value:
            raise InputError(
                f"the run in {resumed} has {name.rstrip('_')} = {value}, which cannot change when it resumes"
            )
    return data, valid, settings


def _check_builder(resumed: Path, builder: Builder | None) -> None:
    if description_file(resumed).exists() and read_blueprint(resumed, builder).builder is not builder:
        raise InputError(f"the run in {resumed} was started with no model=, so it cannot resume with one")


def _rows_an_update(settings: Settings) -> tuple[int, int | None]:
    """Where batches are sized in tokens: how many of them, and their size."""
    return (settings.batch_size or 1) * (settings.accumulate or 1), settings.batch_tokens


def _forget_text(folder: Path) -> None:
    """The training text can be read back from its ids, and a finished model's folder gets shared."""
    try:
        remove_shared(folder / CACHE)
    except OSError as error:
        log.warning(f"Could not remove {folder / CACHE}, which holds the training text: {error.strerror}.")


def _refuse_pipes(paths: list[str]) -> None:
    for path in map(Path, paths):
        if path.is_fifo() or path.is_char_device() or path.is_socket():
            raise InputError(f"{path} can be read only once, but every rank needs it: save it as a file")


def _open_device(settings: Settings, ranks: Ranks) -> Backend:
    if settings.profile:
        Profile(settings.device, settings.precision)  # which refuses a device that it cannot time
    if settings.device == "cuda":
        from numbaformer.kernels.cuda import choose_gpu

        choose_gpu(ranks.host_rank)
    threads = settings.threads or ranks.threads()
    return open_device(settings.device, trainable_precision(settings.precision), threads)


def _check_agreement(fit: Fit) -> None:
    """Ranks that differ would add up the gradients of different models, or wait for each other."""
    own = {"data": fit.state.data_digest, "--out": fit.folder, "checkpoint": fit.state.step}
    own |= {name.rstrip("_"): value for name, value in asdict(fit.settings).items() if name != "threads"}
    if fit.ranks.size > 1:
        own["first weights"] = [
            zlib.crc32(each.numpy().data) for each in fit.trainer.model.parameters().values()
        ]
    first, *others = fit.ranks.gathered(own)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if theirs[name] != first[name]):
            raise InputError(
                f"ranks 0 and {rank} differ in their {name}: "
                "every rank needs the same command, with its files and --out on a file system that all share"
            )
