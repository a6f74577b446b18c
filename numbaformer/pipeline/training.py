"""From files and options to a trained model in a folder."""

from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from numbaformer.core.run import trainable_precision
from numbaformer.data.sources import Data, paths_of, with_texts_as_a_column
from numbaformer.errors import InputError
from numbaformer.files import FilePath
from numbaformer.kernels import training_projections
from numbaformer.kernels.protocol import Backend
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.fitting import Place, fit
from numbaformer.pipeline.folders import RunFolder
from numbaformer.pipeline.hyperparameters import choose_hyperparameters
from numbaformer.pipeline.job import TrainingRequest, make_job
from numbaformer.pipeline.loading import BaseRecord, load_base_model, open_device, read_blueprint
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.plan import build
from numbaformer.pipeline.precision import choose_precision, opening_precision
from numbaformer.pipeline.signatures import TrainArguments, takes
from numbaformer.pipeline.tokenising import encode, read
from numbaformer.pipeline.upgrade import stored_settings
from numbaformer.pretrained.folders import description_file
from numbaformer.tasks import get_task
from numbaformer.tasks.base import Job, Task
from numbaformer.tasks.common.variants import variant_for_run
from numbaformer.training.display import Display
from numbaformer.training.distributed.ranks import Ranks, join
from numbaformer.training.profile import Profile
from numbaformer.training.records import Callback, check_callback
from numbaformer.training.settings import (
    AUTO,
    DataOptions,
    RuntimeOptions,
    Settings,
    TrainingPrecision,
    read_toml,
)

# If the data's options change anything, the ids' digest shows it.
_FREE_ON_RESUME = {each.name for each in fields(DataOptions) + fields(RuntimeOptions)}


@takes(TrainArguments)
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
    callback: Callback | None = None,
    **options: Any,
) -> Pipeline:
    """Train a model into the folder `out`, and return the one that did best in validation.

    The options are the fields of `training.settings.Settings`. They override the TOML file `config`,
    which may also name the `files` and `valid`. With `resume`, the run in `out` goes on, if there is one.
    With `overwrite`, it is replaced. `model` is a function from the chosen `Config` to a model of your own.
    `callback` is called with each line of the history, as a dictionary, once that line is written.
    Under `mpiexec`, every rank makes the same call, and they train one model together.
    """
    check_callback(callback)
    ranks = join()
    with ExitStack() as held:  # the folder's lock, and what undoes a start that fails
        with ranks.together(), ranks.first_rank_first():  # which fills the caches that the others read
            kind = get_task(task)
            folder = RunFolder(Path(out), held, writes=ranks.rank == 0)
            folder.open(resume, overwrite)
            request = _merge_options(kind, data, valid, options, config, folder)._replace(builder=model)
            kind, job, place = _open(request, folder, ranks, progress)

            items = read(kind, job)
            encoded = encode(kind, job, items)
            settings = choose_hyperparameters(job, encoded)
            plan = choose_precision(build(job, encoded, settings, model))
            del job, items  # which hold the base model and the texts
        return fit(plan, place, callback)


def _merge_options(
    kind: type[Task],
    data: Data | None,
    valid: Data | None,
    options: dict[str, Any],
    config: FilePath | None,
    folder: RunFolder,
) -> TrainingRequest:
    """The options override the TOML file, which overrides the settings of a run that resumes."""
    saved = stored_settings(folder.path, kind) if folder.resumes else {}
    configured = {} if config is None else read_toml(config)
    for table in (configured, saved):
        if (other := table.pop("task", kind.name)) != kind.name:
            raise InputError(f"the settings are for the task {other}, not {kind.name}")
        files, valid_files = table.pop("files", None), table.pop("valid", None)
        data = files if data is None else data
        valid = valid_files if valid is None else valid
    if data is None:
        raise InputError("there is nothing to train on: give the data's files")
    before = Settings().updated(saved)
    settings = before.updated(configured).updated(options)
    if folder.resumes:
        _check_unchanged(kind, before, settings, folder.path)
        asked = options.get("precision") or configured.get("precision")
        if asked in (None, AUTO):
            settings = replace(settings, precision=_resumed_precision(before, settings.device))
    return TrainingRequest(kind, with_texts_as_a_column(data) if settings.labels else data, valid, settings)


def _resumed_precision(before: Settings, device: str) -> TrainingPrecision:
    """A run goes on as it began, unless it moves to a device that may not have its precision."""
    return before.precision if device == before.device or before.precision == "float32" else AUTO


def _open(
    request: TrainingRequest, folder: RunFolder, ranks: Ranks, progress: bool
) -> tuple[type[Task], Job, Place]:
    """Open the device and the base model, and take the folder. They settle the task's variant."""
    kind, data, valid, settings, builder = request
    folder.check_is_not_read(settings.from_)
    files, valid_files = paths_of(data), None if valid is None else paths_of(valid)
    if ranks.size > 1:
        _refuse_pipes([*(files or ()), *(valid_files or ())])
    backend = open_training_device(settings, ranks)
    if folder.resumes:
        _check_builder(folder.path, builder)

    base = record = None
    if settings.from_:
        packer = backend if settings.lora else None  # a frozen matrix is needed only packed
        base, _ = load_base_model(settings.from_, builder, packer, tuned_for=kind.name)
        record = BaseRecord.of(base) if settings.lora else None
    folder.lock()  # no sooner, since a new folder could hide a model of the same name on the Hub

    source = {"task": kind.name, "files": files, "valid": valid_files}
    display = Display(progress and ranks.rank == 0)
    kind = variant_for_run(kind, data, settings, base)
    job = make_job(request._replace(kind=kind), folder.path, base, folder.resumes)
    return kind, job, Place(folder, ranks, backend, display, source, record)


def _check_unchanged(kind: type[Task], before: Settings, settings: Settings, resumed: Path) -> None:
    """An update may be cut into other batches, unless a batch's rows are each other's negatives."""
    free = _FREE_ON_RESUME
    if not kind.has_in_batch_negatives and _rows_an_update(settings) == _rows_an_update(before):
        free = free | {"batch_size", "accumulate"}
    for name, value in asdict(before).items():
        if name not in free and getattr(settings, name) != value:
            raise InputError(
                f"the run in {resumed} has {name.rstrip('_')} = {value}, which cannot change when it resumes"
            )


def _check_builder(resumed: Path, builder: Builder | None) -> None:
    if description_file(resumed).exists() and read_blueprint(resumed, builder).builder is not builder:
        raise InputError(f"the run in {resumed} was started with no model=, so it cannot resume with one")


def _rows_an_update(settings: Settings) -> tuple[int, int | None]:
    """Where batches are sized in tokens: how many of them, and their size."""
    return (settings.batch_size or 1) * (settings.accumulate or 1), settings.batch_tokens


def _refuse_pipes(paths: list[str]) -> None:
    for path in map(Path, paths):
        if path.is_fifo() or path.is_char_device() or path.is_socket():
            raise InputError(f"{path} can be read only once, but every rank needs it: save it as a file")


def open_training_device(settings: Settings, ranks: Ranks) -> Backend:
    precision = trainable_precision(opening_precision(settings))
    if settings.profile:
        Profile(settings.device, precision)  # which refuses a device that it cannot time
    if settings.device == "cuda":
        from numbaformer.kernels.cuda import choose_gpu

        choose_gpu(ranks.host_rank)
    threads = settings.threads or ranks.threads()
    open_device(settings.device, precision, threads)
    return training_projections(settings.device, precision).backend
