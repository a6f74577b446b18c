"""A model back to the weights and the `config.json` that transformers loads."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.tensor_files import write_tensors
from numbaformer.errors import InputError
from numbaformer.files import write_json
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import UNKNOWN_HEAD, HubHead
from numbaformer.pretrained.generation import GENERATION_KEYS
from numbaformer.pretrained.heads import OF_A_HEAD
from numbaformer.pretrained.weights import as_checkpoint

log = logging.getLogger(__name__)

_STALE = "torch_dtype", "sentence_transformers", "sbert_ce_default_activation_function", "_score_offset"
_AVERAGING = (
    "This classifier reads the mean of its tokens, and transformers' reads only the first token. So it is "
    "written with {added} to compute that mean. Its logits are the same{precision}, but it is for inference "
    "only. For a model that transformers can train further, train with --no-probe."
)


class HubSettings(NamedTuple):
    """A task's entries in the files that other programs read."""

    config: Mapping[str, Any] = {}  # of `config.json`, such as the labels
    tokenizer: Mapping[str, Any] = {}  # of `tokenizer_config.json`
    generation: Mapping[str, Any] | None = None  # all of `generation_config.json`
    # The rest is only for transformers, which keeps the keys that start with _, so that we read them back.
    learned: Mapping[str, Any] = {}  # more of `config.json`: what the training data decided
    notes: Sequence[str] = ()  # what its user must do that transformers does not


def label_settings(labels: Sequence[str]) -> dict[str, Any]:
    """What `config.json` says of the model's outputs."""
    if not labels:
        return {}
    return {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}


def write_checkpoint(
    folder: Path, head: HubHead, model: Model, settings: dict[str, Any], own: HubSettings
) -> None:
    """`config.json` is made of the `settings` that the model came with, and its task's `own`."""
    if head == UNKNOWN_HEAD:
        raise InputError("this model's task names no head that transformers knows: export it as ONNX")
    family = family_of(settings := settings | dict(own.config))
    architecture = family.class_name + family.head(head).ending
    if isinstance(model, SequencePredictor) and model.config.pooled_norm:
        depth = model.config.encoder_layers
        model, changes = family.averaging(model)
        added = "one more block" if model.config.encoder_layers > depth else "a head that is fixed"
        precision = "" if family.can_average else " in float32, though not in float16"
        _tell(folder, _AVERAGING.format(added=added, precision=precision))
        family = family_of(settings := settings | changes)
    for note in own.notes:
        _tell(folder, note)
    config = {key: value for key, value in still_true(settings).items() if not GENERATION_KEYS.fullmatch(key)}
    config |= {"architectures": [architecture], "dtype": "float32"}
    if model.config.vocab_size:
        config["vocab_size"] = model.config.vocab_size  # which may have grown
    if "decoder_vocab_size" in config:
        config["decoder_vocab_size"] = model.config.vocab_size
    write_json(folder / "config.json", {**config, **own.config, **own.learned})
    write_tensors(folder / "model.safetensors", as_checkpoint(family, head, model), {"format": "pt"})


def still_true(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `config.json`, without what may no longer hold for a model that stems from it."""
    return {key: value for key, value in settings.items() if not (OF_A_HEAD.fullmatch(key) or key in _STALE)}


def _tell(folder: Path, note: str) -> None:
    """Both whoever writes the folder, and whoever is handed it."""
    log.warning(note)
    with (folder / "README.md").open("a", encoding="utf-8") as readme:
        readme.write(f"{note}\n\n")
