"""From files and options to a trained model in a folder."""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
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
from numbaformer.models.encoder import SequencePredictor
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.folders import CONFIG, RUN, TOKENIZER, check_vacant_for_run, is_resumable
from numbaformer.pipeline.loading import BaseRecord, load_base_model, open_device, read_blueprint
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.plan import Plan, applies, learns_to_compare, plan
from numbaformer.pretrained.adapters import ADAPTER_CONFIG, AdapterFile, Layout, write_settings
from numbaformer.recipes.comparison import learn_to_compare
from numbaformer.recipes.few_shot import HeadFitting, HeadStart
from numbaformer.tasks import get_task
from numbaformer.training.display import Display
from numbaformer.training.distributed.data_parallel import ParallelEngine
from numbaformer.training.distributed.ranks import Ranks, join
from numbaformer.training.fit import Fit
from numbaformer.training.guards import held_signals, sole_run
from numbaformer.training.profile import Profile
from numbaformer.training.records import CHECKPOINT, HISTORY, TIMES, is_untrained
from numbaformer.training.settings import DataOptions, RuntimeOptions, Settings, read_toml, write_toml

log = logging.getLogger(__name__)

# If the data's options change anything, the ids' digest shows it.
_FREE_ON_RESUME = {each.name for each in fields(DataOptions) + fields(RuntimeOptions)}
# A run.toml of format 1 may lack them.
_OFF_UNLESS_SAVED = {"sampled_softmax": 0, "hold": 0.0, "probe": False, "folds": 0}


def train(
    task: str,
    data: Data | None = None,
    *,
    out: FilePath,
    valid: Data | None = None,
    config: FilePath | None = None,
    model: Builder | None = None,
    resume: bool = False,
    progress: bool = True,
    **options: Any,
) -> Pipeline:
    """Train a model into the folder `out`, and return the one that did best in validation.

    The options are the fields of `training.settings.Settings`. They override the TOML file `config`,
    which may also name the `files` and `valid`. With `resume`, the run in `out` goes on, if there is one.
    `model` is a function from the chosen `Config` to a model of your own.
    Under `mpiexec`, every rank makes the same call, and they train one model together.
    """
    ranks = join()
    with ranks.together():
        kind, folder = get_task(task), Path(out)
        with ranks.first_rank_first():  # which fills the caches that the others read
            if ranks.rank == 0 and (is_resumable(folder) or is_untrained(folder)):
                with sole_run(folder):  # a folder that is in use is refused before the slow work
                    if not is_resumable(folder):  # a start was killed between its first two files
                        remove_shared(folder / CHECKPOINT)
            resuming = resume and is_resumable(folder)
            if not resuming:
                check_vacant_for_run(folder)
            data, valid, settings = _settle(task, data, valid, config, options, folder if resuming else None)
            named = {
                "task": task,
                "files": paths_of(data),
                "valid": None if valid is None else paths_of(valid),
            }
            if ranks.size > 1:
                _refuse_pipes([*(named["files"] or ()), *(named["valid"] or ())])
            backend = _open_device(settings, ranks)
            if resuming and (folder / CONFIG).exists() and read_blueprint(folder, model).builder is not model:
                raise InputError(
                    f"the run in {folder} was started with no model=, so it cannot resume with one"
                )
            packer = backend if settings.lora else None  # a frozen matrix is needed only packed
            base = load_base_model(settings.from_, model, packer)[0] if settings.from_ else None
            planned = plan(kind, data, valid, settings, folder, base, model)
            recorded = BaseRecord.of(base) if base and settings.lora else None
            del base  # its weights have been taken
        built, dataset = planned.model, planned.dataset
        display = Display(progress and ranks.rank == 0)
        for note in (*planned.notes, *ranks.describe()):
            display.note(note)
        start = _head_start(planned, ranks)
        engine = ParallelEngine(ranks, built, settings.precision)
        selection_metric = dataset.selection_metric and partial(dataset.selection_metric, engine)
        layout = Layout(planned.blueprint.family, planned.task.name)
        store = AdapterFile(folder, built, layout, backend) if recorded else None
        fit = Fit(
            built,
            dataset.train,
            dataset.valid,
            planned.settings,
            folder,
            selection_metric,
            ranks,
            store,
            recorded.digest if recorded else "",
        )
        if start:
            fit.cross_validated, fit.tunes = start.verdict, start.tunes or fit.state.step > 0
        _check_agreement(fit)
        pipeline = Pipeline(planned.task, NativeEngine(built, settings.precision), built, planned.blueprint)

    def describe() -> None:
        pipeline.describe(folder, **{"base_digest": recorded.digest} if recorded else {})
        if recorded:
            write_settings(folder, built, layout, recorded.name, recorded.revision)

    with (
        held_signals() as signals,
        ranks.together(),  # so that a signal ends no rank before the checkpoint is written
        _own_folder(fit, describe, named, resuming) if fit.writes else nullcontext(),
        display,
    ):
        fit.run(display, signals)
        if fit.writes and fit.is_over():
            _forget_text(folder)
    return pipeline


def _settle(
    task: str,
    data: Data | None,
    valid: Data | None,
    config: FilePath | None,
    options: dict[str, Any],
    resumed: Path | None,
) -> tuple[Data, Data | None, Settings]:
    """The options override the TOML file, which overrides the settings of the run that is `resumed`."""
    saved = read_toml(resumed / RUN) if resumed else {}
    configured = {} if config is None else read_toml(config)
    for table in (configured, saved):
        if (other := table.pop("task", task)) != task:
            raise InputError(f"the settings are for the task {other}, not {task}")
        files, valid_files = table.pop("files", None), table.pop("valid", None)
        data, valid = files if data is None else data, valid_files if valid is None else valid
    if data is None:
        raise InputError("there is nothing to train on: give the data's files")
    off = {name: value for name, value in _OFF_UNLESS_SAVED.items() if applies(name, get_task(task))}
    before = Settings().updated(off | saved if resumed else {})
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


def _rows_an_update(settings: Settings) -> tuple[int, int | None]:
    """Where batches are sized in tokens: how many of them, and their size."""
    return (settings.batch_size or 1) * (settings.accumulate or 1), settings.batch_tokens


def _head_start(planned: Plan, ranks: Ranks) -> HeadStart | None:
    """Rank 0 prepares the model and cross-validates. A run that resumes finds the same again."""
    model, dataset, settings = planned.model, planned.dataset, planned.settings
    if dataset.objective is None or planned.blueprint.builder or not isinstance(model, SequencePredictor):
        return None
    model.to(settings.device)
    if learns_to_compare(planned.task, settings):
        if ranks.rank == 0:
            learn_to_compare(model, dataset.train.inputs, planned.task.tokenizer, settings)
        if ranks.size > 1:
            model.load_weights(ranks.gathered(model.weights() if ranks.rank == 0 else {})[0])
    fitting = HeadFitting(model, dataset.train, dataset.objective, dataset.hints, settings)
    start = ranks.gathered(fitting.run() if ranks.rank == 0 else None)[0]
    assert start is not None
    model.head.load_weights({"weight": start.weight, "bias": start.bias})
    return start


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


@contextmanager
def _own_folder(
    fit: Fit, describe: Callable[[], None], named: dict[str, Any], resuming: bool
) -> Iterator[None]:
    """Lock the run's folder, and write what a run starts with."""
    folder = fit.folder
    folder.mkdir(parents=True, exist_ok=True)
    with sole_run(folder):
        if not resuming:
            check_vacant_for_run(folder)  # again, since planning takes a while
        had_model = fit.store.path.exists()
        try:
            if not resuming:
                fit.save()  # so that a run which is killed at any later moment can resume
            write_toml(folder / RUN, {**named, **asdict(fit.settings)})
            if not had_model:
                describe()
            yield
        except BaseException:
            if not (had_model or fit.saved_step or fit.state.best_step):  # clear the way for another attempt
                for name in (
                    CONFIG,
                    ADAPTER_CONFIG,
                    TOKENIZER,
                    HISTORY,
                    TIMES,
                    RUN,
                    CHECKPOINT,
                    fit.store.path.name,
                ):
                    remove_shared(folder / name)
            raise
