"""Whole tasks: train a model from files, load one, and use it on text."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.models import Model, storage
from numbaformer.search import Engine
from numbaformer.tasks import get_task
from numbaformer.tasks.base import Prediction, Task
from numbaformer.text.columns import ColumnChoice
from numbaformer.text.lines import FilePath
from numbaformer.text.pairs import Data, Reading, paths_of
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.display import Display
from numbaformer.training.fit import Fit
from numbaformer.training.profile import Profile
from numbaformer.training.records import CHECKPOINT, HISTORY, WEIGHTS
from numbaformer.training.settings import BUDGETS, Settings, read_toml, write_toml

FORMAT_VERSION = 1
_CONFIG, _TOKENIZER, _RUN = "config.json", "tokenizer.json", "run.toml"
_FREE_ON_RESUME = (*BUDGETS, "patience", "save_every", "device", "precision", "threads", "profile")


class Pipeline:
    """A model with its task and tokenizer. `train` and `load` make one."""

    def __init__(self, task: Task, engine: Engine, model: Model | None = None) -> None:
        self.task, self.engine, self._model = task, engine, model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer

    @property
    def model(self) -> Model:
        """The native model. A pipeline that runs an export has none."""
        if self._model is None:
            raise InputError("this is an ONNX export, with no native model: use the folder that train wrote")
        return self._model

    def predict(self, texts: Iterable[str], **options: Any) -> list[str]:
        """One result for each text. The options are `max_new_tokens` and those of `search.Strategy`."""
        return [prediction.text for prediction in self.predict_with_confidence(texts, **options)]

    def predict_with_confidence(self, texts: Iterable[str], **options: Any) -> list[Prediction]:
        """As `predict`, but each result is a `(text, confidence)`."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"predict takes a list of texts, such as [text], not a {type(texts).__name__}")
        texts = list(texts)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise InputError(f"texts[{index}] is {text!r:.40}, not a string")
        return self.task.predict(self.engine, texts, **_given(options))

    def evaluate(
        self,
        data: Data,
        *,
        columns: ColumnChoice | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The task's metrics, on data in any form that `train` takes. The options are those of `predict`."""
        return self.task.evaluate(self.engine, data, Reading(columns, header, encoding), **_given(options))

    def save(self, folder: FilePath) -> None:
        """Write a folder that `load` reads. It must not hold a model already."""
        model = self.model
        _check_vacant(Path(folder))
        self.describe(folder)
        storage.save_weights(model, Path(folder) / WEIGHTS)

    def describe(self, folder: FilePath) -> None:
        """Write `config.json` and `tokenizer.json`: everything but the weights."""
        task = self.task
        description = {
            "format_version": FORMAT_VERSION,
            "task": task.name,
            "task_config": {f.name: getattr(task, f.name) for f in fields(task) if f.name != "tokenizer"},
            "decoder_start_token_id": self.tokenizer.start_id,
            "eos_token_id": self.tokenizer.end_id,
            **storage.describe(self.model),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / _CONFIG).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        self.tokenizer.save(Path(folder) / _TOKENIZER)


def train(
    task: str,
    data: Data | None = None,
    *,
    out: FilePath,
    valid: Data | None = None,
    config: FilePath | None = None,
    resume: bool = False,
    progress: bool = True,
    **options: Any,
) -> Pipeline:
    """Train a model into the folder `out`, and return the one that did best in validation.

    The options are the fields of `training.settings.Settings`. They override the TOML file `config`,
    which may also name the `files` and `valid`. With `resume`, the run in `out` goes on, if there is one.
    """
    kind, folder = get_task(task), Path(out)
    resuming = resume and _is_resumable(folder)
    if not resuming:
        _check_vacant(folder)
    saved = read_toml(folder / _RUN) if resuming else {}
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
    for name, value in asdict(before).items() if resuming else ():
        if name not in _FREE_ON_RESUME and getattr(settings, name) != value:
            raise InputError(f"the run in {folder} has {name} = {value}, which cannot change when it resumes")
    if settings.profile:
        Profile(settings.device, settings.precision)  # which refuses a device that it cannot time
    _open_device(settings.device, settings.precision, settings.threads)

    plan = kind.plan(data, valid, settings)
    fit = Fit(plan.model, plan.train, plan.valid, plan.settings, folder)
    pipeline = Pipeline(plan.task, plan.task.engine(plan.model, settings.precision), plan.model)
    if not resuming:
        _check_vacant(folder)  # again, since planning takes a while
    folder.mkdir(parents=True, exist_ok=True)
    named = {"task": task, "files": paths_of(data), "valid": None if valid is None else paths_of(valid)}
    write_toml(folder / _RUN, {**named, **asdict(plan.settings)})
    try:
        if not resuming:
            fit.save()  # so that a run which is killed at any later moment can resume
        pipeline.describe(folder)
        with Display(progress) as display:
            for note in plan.notes:
                display.note(note)
            fit.run(display)
    finally:
        if not fit.saved_step and not (folder / WEIGHTS).exists():  # keep the way clear for another attempt
            for name in (_CONFIG, _TOKENIZER, HISTORY, CHECKPOINT):
                (folder / name).unlink(missing_ok=True)
    return pipeline


def load(
    model: FilePath, *, device: str = "cpu", precision: str = "float32", threads: int | None = None
) -> Pipeline:
    """Open a folder that `train` or `save` wrote, or an export, which runs on ONNX Runtime."""
    folder = Path(model)
    description = _read_description(folder)
    kind, tokenizer = get_task(description.get("task")), Tokenizer.load(folder / _TOKENIZER)
    try:
        task = kind(tokenizer, **description["task_config"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / _CONFIG} is incomplete: {error}") from None
    if (folder / WEIGHTS).exists():
        _open_device(device, precision, threads)
        native = storage.build(description)
        storage.load_weights(native, folder / WEIGHTS)
        pipeline = Pipeline(task, task.engine(native.to(device), precision), native)
    elif any(folder.glob("*.onnx")):
        from numbaformer.export.runner import open_engine

        if (device, precision) != ("cpu", "float32"):
            raise InputError(f"an export runs on the cpu in float32, not on {device} in {precision}")
        pipeline = Pipeline(task, open_engine(folder, threads=Settings(threads=threads).threads))
    else:
        raise InputError(f"{folder} has no {WEIGHTS}. Training first writes it after its first validation")
    if tokenizer.vocab_size != pipeline.engine.vocab_size:
        sizes = f"{tokenizer.vocab_size} tokens, but the model {pipeline.engine.vocab_size}"
        raise InputError(f"{folder / _TOKENIZER} has {sizes}: they do not belong together")
    return pipeline


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _open_device(device: str, precision: str, threads: int | None) -> None:
    threads = Settings(threads=threads).threads
    backend = get_backend(device, precision)
    if threads is not None:
        backend.set_threads(threads)


def _check_vacant(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a model needs a folder")
    files = [folder / name for name in (WEIGHTS, CHECKPOINT, _CONFIG, _TOKENIZER)] + list(
        folder.glob("*.onnx")
    )
    if found := [file.name for file in files if file.exists()]:
        advice = ", or --resume its run" if _is_resumable(folder) else ""
        raise InputError(f"{folder} already holds a model ({found[0]}): choose another folder{advice}")


def _is_resumable(folder: Path) -> bool:
    return (folder / _RUN).exists() and (folder / CHECKPOINT).exists()


def _read_description(folder: Path) -> dict[str, Any]:
    path = folder / _CONFIG
    if not path.is_file():
        cause = f"it has no {_CONFIG}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model: {cause}")
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(description, dict) or not {"format_version", "task"} <= description.keys():
        raise InputError(
            f"{folder} was not made by numbaformer's train: its {_CONFIG} names no task and format"
        )
    if description["format_version"] != FORMAT_VERSION:
        versions = f"format {description['format_version']}, and this numbaformer reads {FORMAT_VERSION}"
        raise InputError(f"{folder} is in {versions}")
    return description
