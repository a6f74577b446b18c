"""All that comes before the first step, as a line of stages: read, tokenise, choose the recipe, build."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.module import UNFILLED
from numbaformer.core.roles import Decodes, Encodes, Translates
from numbaformer.data.loader import Loader
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.models.sizes import token_bytes, weight_bytes
from numbaformer.nn import Config
from numbaformer.pipeline.blueprint import Blueprint, Builder
from numbaformer.pipeline.inheritance import adopt, count_known_labels, has_same_head, settle_rehearsal
from numbaformer.pipeline.loading import stored_task
from numbaformer.pipeline.new_tokens import train_grown_tables
from numbaformer.pipeline.tokenising import tokenised
from numbaformer.pretrained.adapters import Layout, add_lora
from numbaformer.pretrained.family import Family
from numbaformer.pretrained.folders import description_file
from numbaformer.tasks.base import BaseModel, Dataset, Job, Task
from numbaformer.training import recipe
from numbaformer.training.distributed.ranks import join
from numbaformer.training.examples import Examples
from numbaformer.training.guards import check_memory
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

# A task that does not take one of these refuses it.
_TASK_OPTIONS = "balance", "label_separator", "probe", "folds", "prefix", "keep_labels", "rehearse"
_FOLDS = 5
_FEW_PAIRS, _EPOCHS_AFTER_COMPARING = 700, 3
_SHAPE = "width", "heads", "ffn_width", "norm", "activation", "positions", "rms_norm", "max_length"


class Plan(NamedTuple):
    task: Task
    model: Model
    blueprint: Blueprint
    dataset: Dataset
    settings: Settings  # with every choice filled in
    notes: list[str]  # what the user should be told
    known_labels: int  # the first so many have the base model's rows of the head


def learns_to_compare(task: Task, settings: Settings) -> bool:
    """As an encoder must, before a probe can find anything in its features of a pair."""
    return bool(settings.probe) and 2 in task.texts_at_once


def plan(
    kind: type[Task],
    data: Data,
    valid: Data | None,
    settings: Settings,
    folder: Path | None = None,
    base: BaseModel | None = None,
    builder: Builder | None = None,
    resuming: bool = False,
) -> Plan:
    job = _job(kind, data, valid, settings, folder, base)._replace(is_own_model=builder is not None)
    if resuming and folder and description_file(folder).exists():
        job = job._replace(resumed=stored_task(folder))

    if settings.lora and builder:
        raise InputError("lora is for numbaformer's own models: wrap your layers in nn.LoRA yourself")
    task, arrays, vocab_size = tokenised(kind, job)
    for warning in job.loader.warnings:
        log.warning(warning)
    dataset = task.dataset(job, arrays)

    family = Blueprint(base.model.config, base.origin).family if base else None
    if dataset.train.shared and not _can_share_prefix(kind, job, family):
        dataset = dataset._replace(train=replace(dataset.train, shared=0))
    settings, train = job.settings.with_defaults(vocab_size=vocab_size, **kind.defaults), dataset.train
    settings = settle_rehearsal(task, dataset, job._replace(settings=settings))
    known = count_known_labels(task, base, settings)
    settings = _schedule(task, dataset, job._replace(settings=settings), known)
    if base:
        lr = task.tuning_lr * (family.lr_factor if family else 1)
        lr /= 2 if settings.probe and len(train) < recipe.FEW_ROWS else 1
        if (settings.lora or kind.has_long_rows) and not dataset.has_in_batch_negatives:
            settings = recipe.in_small_batches(settings, train, token_bytes(base.model.config), kind.answers)
        settings = recipe.fine_tuning(
            settings, train, base.model.config.width, lr, dataset.has_in_batch_negatives, kind.answers
        )
        is_chosen = job.settings.batch_size or job.settings.batch_tokens or job.settings.accumulate
        if (settings.accumulate or 1) > 1 and not (is_chosen or builder):
            settings = recipe.in_fewer_batches(settings, _rows_that_fit(base.model.config, settings, train))
    else:
        settings = recipe.from_scratch(settings, train, kind.preset(settings.preset), kind.dropout)

    config = _config(kind, settings, task.tokenizer.vocab_size, base)
    if settings.probe and base and _averages(task, base, family):  # an embedder makes the mean useful
        config = replace(config, pooling="mean", pooled_norm=True, pooler=None, head_transform=False)
    frozen = base.model.parameters().values() if base and settings.lora else ()
    check_memory(config, settings, train, any(each.storage != "float32" for each in frozen))
    blueprint = Blueprint(config, base.origin if base else None, builder)
    is_same = base and not builder and type(base.model) is kind.model_class and has_same_head(task, base)
    model = blueprint.build(task, UNFILLED if is_same and not settings.probe else settings.seed)
    vars(model).update(dataset.model_fields)
    notes = [*job.loader.notes, *([adopt(model, task, base, known)] if base else [])]
    _freeze(model, settings)
    if settings.lora and base:
        add_lora(model, Layout(family, task.name), settings.lora, settings.seed, settings.freeze or 0)
        train_grown_tables(model, base, task.tokenizer)

    size = sum(parameter.size for parameter in model.parameters().values() if parameter.trainable)
    notes += [
        f"An example, as the model sees it: {dataset.example}",
        f"Training {size / 1e6:.1f}M parameters on {dataset.amount}, with a vocabulary of "
        f"{config.vocab_size:,} and {train.steps_per_epoch(settings):,} steps an epoch.",
    ]
    return Plan(job.resumed or task, model, blueprint, dataset, settings, notes, known)


def _rows_that_fit(config: Config, settings: Settings, train: Examples) -> int:
    """In half of what the weights leave of a GPU. Ranks must agree, so they do not ask their own GPUs."""
    if join().size > 1 or not (spare := get_backend(settings.device).spare_memory()):
        return 0
    copies = 2 if settings.lora else 5  # the weights and their 16-bit twins; gradients and two moments
    weights = copies * weight_bytes(config, config.encoder_layers + config.decoder_layers)
    return train.rows_within((spare - weights) // (2 * token_bytes(config)))


def _job(
    kind: type[Task],
    data: Data,
    valid: Data | None,
    settings: Settings,
    folder: Path | None,
    base: BaseModel | None,
) -> Job:
    """Whatever is wrong with the options fails here, before the slow work."""
    preset = kind.preset(settings.preset)
    for name in _TASK_OPTIONS:
        if getattr(settings, name) and not kind.takes(name):
            raise InputError(f"{name} does not apply to {kind.name}")
    if (settings.folds or 0) > 1 and valid is not None:
        raise InputError("give only one of folds and validation data")
    if settings.sampled_softmax and not issubclass(kind.model_class, Decodes):
        raise InputError(f"sampled_softmax is for translate and lm, and does not apply to {kind.name}")
    if settings.decoder_layers and not issubclass(kind.model_class, Translates):
        raise InputError(f"decoder_layers is for translate; give {kind.name} its depth as layers")
    if base:
        max_length = _check_base(kind, settings, base)
    elif kind.needs_base:
        raise InputError(f"{kind.name} tunes {kind.needs}, so it needs --from")
    elif settings.freeze or settings.probe or settings.lora:
        raise InputError(
            "freeze, probe and lora keep a trained model's layers as they are, so each needs --from"
        )
    else:
        shape = {name: getattr(preset, name) for name in (*_SHAPE, "layers")}
        shape["decoder_layers"] = None if settings.layers else preset.decoder_layers
        settings = settings.with_defaults(preset="tiny", tokenizer="bpe", **shape)
        max_length = _config(kind, settings, 1, None).max_length
    reading = Reading(settings.columns, settings.header, settings.encoding, settings.delimiter)
    loader = Loader(data, valid, reading, settings.seed, folder)
    loader.holds_out = not settings.rehearse
    return Job(loader, settings, max_length, base, None)


def _schedule(task: Task, dataset: Dataset, job: Job, known_labels: int) -> Settings:
    """Whether to probe, how to validate, and how long to fine-tune."""
    settings, base = job.settings, job.base
    if dataset.objective and settings.rehearse:
        settings = settings.with_defaults(probe=False, folds=1)
    elif dataset.objective and not job.is_own_model:
        is_new = base is not None and not (has_same_head(task, base) or known_labels)
        is_new = is_new and not settings.lora  # as peft has it
        probes = is_new and (2 not in task.texts_at_once or _can_learn_to_compare(dataset, job))
        settings = settings.with_defaults(probe=probes, folds=1 if len(dataset.valid) else _FOLDS)
    elif settings.probe or (settings.folds or 0) > 1:
        raise InputError("probe and folds are for numbaformer's own heads, not for a model= of yours")
    elif dataset.objective:
        settings = settings.with_defaults(probe=False, folds=1)
    epochs = task.tuning_epochs(len(dataset.train))
    if settings.rehearse or not len(dataset.valid):  # validation cannot tell when to stop
        epochs = epochs or recipe.tuning_epochs(len(dataset.train))
    if (base or not len(dataset.valid)) and epochs:
        is_free = not settings.has_budget and not (settings.patience and len(dataset.valid))
        is_trained = bool(base) and bool(settings.probe or settings.rehearse or not dataset.objective)
        if learns_to_compare(task, settings):  # a short tuning always gains on a probe of pairs
            is_trained, epochs = False, min(epochs, _EPOCHS_AFTER_COMPARING)
        settings = settings.with_defaults(
            keep_start=is_free and is_trained, epochs=epochs if is_free else None
        )
    return settings


def _can_learn_to_compare(dataset: Dataset, job: Job) -> bool:
    """On many rows, their own labels teach it sooner."""
    is_hurried = job.settings.steps or job.settings.minutes
    return _is_embedder(job.base) and len(dataset.train) < _FEW_PAIRS and not is_hurried


def _can_share_prefix(kind: type[Task], job: Job, family: Family | None) -> bool:
    """Only if its tokens mix in self-attention alone, which a user's own layers do not promise."""
    config = _config(kind, job.settings, 1, job.base)
    is_own = job.is_own_model or (family and not type(family).__module__.startswith("numbaformer."))
    has_dropout = any(rate for name, rate in vars(config).items() if name.endswith("dropout"))
    return not (is_own or has_dropout or config.recurrence)


def _is_embedder(base: BaseModel | None) -> bool:
    return base is not None and "modules.json" in (base.origin or {})


def _averages(task: Task, base: BaseModel, family: Family | None) -> bool:
    """Where transformers could not read the result, only an embedder of single texts gains enough by it."""
    return family is None or family.can_average or (_is_embedder(base) and 2 not in task.texts_at_once)


def _check_base(kind: type[Task], settings: Settings, base: BaseModel) -> int:
    """Returns the most tokens that the run reads at once."""
    own, limit = type(base.model), base.model.config.max_length
    if any(issubclass(own, role) != issubclass(kind.model_class, role) for role in (Encodes, Decodes)):
        raise InputError(f"{base.name} is a {own.__name__}, but {kind.name} needs {kind.needs}")
    for name in ("preset", "layers", "decoder_layers", "tokenizer", "vocab_size", *_SHAPE[:-1]):
        if getattr(settings, name) is not None:
            raise InputError(f"{name} cannot be set with --from: {base.name} has its own")
    if (max_length := settings.max_length or limit) > limit:
        raise InputError(f"{base.name} reads at most {limit} tokens, not a max_length of {max_length}")
    return max_length


def _config(kind: type[Task], settings: Settings, vocab_size: int, base: BaseModel | None) -> Config:
    if base is None:
        shape: dict[str, Any] = {name: getattr(settings, name) for name in _SHAPE}
        shape |= {
            "encoder_layers": settings.layers,
            "decoder_layers": settings.decoder_layers or settings.layers,
        }
        shape |= {**kind.preset(settings.preset).config, **kind.config}
        return Config(vocab_size=vocab_size, dropout=settings.dropout or 0.0, **shape)
    config = base.model.config
    if vocab_size > config.vocab_size:
        raise InputError(f"the vocabulary of {base.name} lacks a special token that this task needs")
    names = ["dropout", *(name for name, rate in vars(config).items() if name.endswith("_dropout") and rate)]
    rates: dict[str, Any] = {} if settings.dropout is None else dict.fromkeys(names, settings.dropout)
    return replace(config, **rates)


def _freeze(model: Model, settings: Settings) -> None:
    layers = settings.freeze or 0
    if layers > (
        depth := max(model.config.encoder_layers, model.config.decoder_layers) - bool(settings.lora)
    ):
        raise InputError(f"freeze must be at most the model's {depth} layers, not {layers}")
    has_few_rows = settings.probe or settings.rehearse or (settings.from_ and (settings.folds or 0) > 1)
    for name, parameter in model.parameters().items():
        stack, _, block, *_ = *name.split("."), "", ""
        if layers and (stack.endswith("embedding") or (block.isdecimal() and int(block) < layers)):
            parameter.trainable = False
        # Most rows of this table are in no training text, and would fall out of step with those that are.
        if has_few_rows and name == "embedding.table":
            parameter.trainable = False
