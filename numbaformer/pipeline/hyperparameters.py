"""The third stage of training: choose a value for every option that the user has left open."""

from typing import Any

from numbaformer.kernels import get_backend
from numbaformer.models.sizes import token_bytes, weight_bytes
from numbaformer.nn import Config
from numbaformer.pipeline.inheritance import family_of_base
from numbaformer.pipeline.tokenising import EncodedData
from numbaformer.recipes.base import Tuning
from numbaformer.tasks.base import Job
from numbaformer.training import hyperparameters
from numbaformer.training.distributed.ranks import join
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings


def choose_hyperparameters(job: Job, encoded: EncodedData) -> Settings:
    """Each step gives defaults for its own options, and sees those of the steps before it."""
    settings = job.settings.with_defaults(**{"vocab_size": encoded.vocab_size, **encoded.task.defaults})
    settings = settings.with_defaults(**encoded.dataset.recipe.options(settings, encoded.setup))
    for step in (_budget, _batches, _optimiser_options):
        settings = settings.with_defaults(**step(settings, job, encoded))
    return settings


def _budget(settings: Settings, job: Job, encoded: EncodedData) -> dict[str, Any]:
    validates = len(encoded.dataset.valid) > 0
    tuning = _tuning(settings, job, encoded)
    if not tuning.epochs or (job.base is None and validates):  # early stopping ends the run
        return {}
    if settings.has_budget or (settings.patience and validates):
        return {"keep_start": False}
    return {"keep_start": tuning.keep_start, "epochs": tuning.epochs}


def _batches(settings: Settings, job: Job, encoded: EncodedData) -> dict[str, Any]:
    task, train = encoded.task, encoded.dataset.train
    if settings.batch_size or settings.batch_tokens:
        return {}
    if job.base is None:
        return {"batch_tokens": hyperparameters.batch_tokens(train, task.preset(settings.preset))}
    if encoded.dataset.has_in_batch_negatives:
        return {"batch_size": hyperparameters.contrasted_rows(train)}

    config = job.base.model.config
    if settings.lora or task.has_long_rows:
        update = hyperparameters.lean_update(settings, train, token_bytes(config), task.answers)
    else:
        update = hyperparameters.tuning_update(train)
    if update.accumulate > 1 and not (settings.accumulate or job.is_own_model):
        update = update.in_fewer_batches(_rows_that_fit(config, settings, train))
    return update._asdict()


def _optimiser_options(settings: Settings, job: Job, encoded: EncodedData) -> dict[str, Any]:
    task, train = encoded.task, encoded.dataset.train
    if job.base is None:
        return hyperparameters.from_scratch(settings, train, task.preset(settings.preset), task.dropout)
    lr = _tuning(settings, job, encoded).lr
    return hyperparameters.fine_tuning(settings, train, job.base.model.config.width, lr, task.answers)


def _tuning(settings: Settings, job: Job, encoded: EncodedData) -> Tuning:
    task, rows, family = encoded.task, len(encoded.dataset.train), family_of_base(job.base)
    epochs = task.tuning_epochs(rows)
    if settings.rehearse or not len(encoded.dataset.valid):  # validation cannot tell when to stop
        epochs = epochs or hyperparameters.tuning_epochs(rows)
    lr = task.tuning_lr * (family.lr_factor if family else 1)
    return encoded.dataset.recipe.tuning(
        Tuning(lr, epochs, keep_start=job.base is not None), settings, encoded.setup
    )


def _rows_that_fit(config: Config, settings: Settings, train: Examples) -> int:
    """In half of what the weights leave of a GPU. Ranks must agree, so they do not ask their own GPUs."""
    if join().size > 1 or not (spare := get_backend(settings.device).spare_memory()):
        return 0
    copies = 2 if settings.lora else 5  # the weights and their 16-bit twins; gradients and two moments
    weights = copies * weight_bytes(config, config.encoder_layers + config.decoder_layers)
    return train.rows_within((spare - weights) // (2 * token_bytes(config)))
