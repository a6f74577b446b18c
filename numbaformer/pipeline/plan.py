"""The fourth stage of training: build the model, with whatever it inherits, and say what will be trained."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.module import UNFILLED
from numbaformer.data.sources import Data
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pipeline.blueprint import Blueprint, Builder
from numbaformer.pipeline.hyperparameters import choose_hyperparameters
from numbaformer.pipeline.inheritance import adopt, family_of_base, has_same_head, is_embedder
from numbaformer.pipeline.job import TrainingRequest, config_from_scratch, make_job
from numbaformer.pipeline.new_tokens import train_grown_tables
from numbaformer.pipeline.tokenising import EncodedData, encode, read
from numbaformer.pretrained.adapters import add_lora
from numbaformer.pretrained.peft import WeightNames
from numbaformer.recipes.base import Setup
from numbaformer.tasks.base import Dataset, Job, LoadedModel, Task
from numbaformer.training.guards import check_memory
from numbaformer.training.settings import Settings


class Plan(NamedTuple):
    """A run that is ready to be fitted."""

    task: Task
    model: Model
    blueprint: Blueprint
    dataset: Dataset
    settings: Settings  # with every choice filled in
    notes: list[str]  # what the user should be told
    setup: Setup


def build(job: Job, encoded: EncodedData, settings: Settings, builder: Builder | None = None) -> Plan:
    task, dataset, base = encoded.task, encoded.dataset, job.base
    notes = list(job.loader.notes)
    if base:
        config = _inherited_config(task, settings, base)
    else:
        config = config_from_scratch(type(task), settings, vocab_size=task.tokenizer.vocab_size, **task.shape)
    frozen = base.model.parameters().values() if base and settings.lora else ()
    check_memory(config, settings, dataset.train, is_narrow=any(each.storage != "float32" for each in frozen))

    blueprint = Blueprint(config, base.origin if base else None, builder)
    is_same_class = base is not None and type(base.model) is task.model_class and not builder
    inherits_all = base and is_same_class and has_same_head(task, base) and not settings.probe
    model = blueprint.build(task, UNFILLED if inherits_all else settings.seed)
    if base:
        known_labels = encoded.setup.known_labels(settings)
        notes.append(adopt(model, task, base, known_labels, dataset.recipe.is_exclusive))
    _freeze(model, settings)
    if base and settings.lora:
        naming = WeightNames(blueprint.family, task.hub_head)
        add_lora(model, naming, settings.lora, settings.seed, settings.freeze or 0)
        train_grown_tables(model, base, task.tokenizer)

    size = sum(parameter.size for parameter in model.parameters().values() if parameter.trainable)
    vocabulary = f"a vocabulary of {config.vocab_size:,} and " if config.vocab_size else ""
    notes += [
        f"An example, as the model sees it: {dataset.example}",
        f"Training {size / 1e6:.1f}M parameters on {dataset.amount}, with {vocabulary}"
        f"{dataset.train.steps_per_epoch(settings):,} steps an epoch.",
    ]
    return Plan(job.resumed or task, model, blueprint, dataset, settings, notes, encoded.setup)


def plan(
    kind: type[Task], data: Data, valid: Data | None, settings: Settings, folder: Path | None = None
) -> Plan:
    """What `train` would fit from scratch, for a benchmark that takes the steps itself."""
    job = make_job(TrainingRequest(kind, data, valid, settings), folder)
    encoded = encode(kind, job, read(kind, job))
    return build(job, encoded, choose_hyperparameters(job, encoded))


def _inherited_config(task: Task, settings: Settings, base: LoadedModel) -> Config:
    config = base.model.config
    if task.tokenizer.vocab_size > config.vocab_size:
        raise InputError(f"the vocabulary of {base.name} lacks a special token that this task needs")
    for name, value in task.shape.items():
        if (own := getattr(config, name)) != value:
            raise InputError(f"{base.name} has {name} = {own}, but the data needs {value}")
    if settings.dropout is not None:
        others = [name for name, rate in vars(config).items() if name.endswith("_dropout") and rate]
        rates: dict[str, Any] = dict.fromkeys(["dropout", *others], settings.dropout)
        config = replace(config, **rates)
    if settings.probe and issubclass(task.model_class, SequencePredictor) and _probes_the_mean(task, base):
        config = replace(config, pooling="mean", pooled_norm=True, pooler=None, head_transform=False)
    return config


def _probes_the_mean(task: Task, base: LoadedModel) -> bool:
    """The mean of the tokens suits a probe best, but transformers cannot compute it for every family.

    Only an embedder of single texts gains enough by the mean to be worth that loss.
    """
    family = family_of_base(base)
    return family is None or family.can_average or (is_embedder(base) and 2 not in task.texts_at_once)


def _freeze(model: Model, settings: Settings) -> None:
    layers = settings.freeze or 0
    depth = max(model.config.encoder_layers, model.config.decoder_layers)
    most = depth - 1 if settings.lora else depth  # the adapters need a layer
    if layers > most:
        raise InputError(f"freeze must be at most the model's {most} layers, not {layers}")

    has_few_rows = settings.from_ and (settings.probes_or_folds or settings.rehearse)
    for name, parameter in model.parameters().items():
        stack, _, block, *_ = *name.split("."), "", ""
        if layers and (stack.endswith("embedding") or (block.isdecimal() and int(block) < layers)):
            parameter.trainable = False
        # Most rows of this table are in no training text, and would fall out of step with those that are.
        if has_few_rows and name == "embedding.table":
            parameter.trainable = False
