"""A whole Hugging Face folder to a model with its task, and a model back to such a folder."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.tensor_files import write_tensors
from numbaformer.data.labels import MOST_LABELS
from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pretrained import embedders
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import Family
from numbaformer.pretrained.generation import GENERATION_KEYS, read_generation
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.pretrained.vocabularies import Vocabulary
from numbaformer.pretrained.weights import Tensors, as_checkpoint
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.words import WordRule

_MULTI_LABEL = "multi_label_classification"
_OF_THE_OLD_HEAD = re.compile("id2label|label2id|_?num_labels|torch_dtype|finetuning_task|problem_type")


class Checkpoint(NamedTuple):
    config: Config
    tensors: Tensors
    tokenizer: Tokenizer
    task: str
    task_config: dict[str, Any]
    origin: dict[str, Any]  # the settings files, by name, from which `write` starts


def read_shape(folder: Path) -> tuple[Family, str, Config]:
    """The family, the task and the sizes: all that can be checked before the weights are at hand."""
    family = family_of(read_json(folder / "config.json"))
    settings, stem = family.settings, family.class_name
    tasks = {stem + head.ending: task for task, head in family.heads.items()}
    tasks.setdefault(f"{stem}Model", "translate" if "translate" in family.heads else "lm")
    if "mlm" in family.heads:
        tasks[f"{stem}ForPreTraining"] = "mlm"
    try:
        [name, *_] = settings.get("architectures", None) or [f"{stem}Model"]
        if name not in tasks:
            raise InputError(f"the architecture {name} is not supported, only {', '.join(tasks)}")
        settings.require("is_causal", tasks[name] == "lm")
        task = "embed" if embedders.is_embedder(folder) and "embed" in family.heads else tasks[name]
        if task in ("classify", "tag") and len(_labels(settings, task)) == 1:
            task = "score"
        return family, task, family.read_config()
    except (TypeError, AttributeError) as error:
        raise InputError(f"config.json has a value of the wrong type: {error}") from None


def read(folder: Path) -> Checkpoint:
    family, task, config = read_shape(folder)
    family.settings.finish(GENERATION_KEYS)
    tensors = Tensors(folder, family, task, config)
    if config.tie_embeddings and not tensors.are_tied():
        config = replace(config, tie_embeddings=False)
    try:
        vocabulary = Vocabulary(folder, family.settings.get("tokenizer_class", family.tokenizer_class))
        task_config = _task_config(folder, task, config, family.settings, vocabulary)
        ends: Any = task_config.get("end_id")
        tokenizer = vocabulary.tokenizer(ends if isinstance(ends, list) else [ends], config.vocab_size)
        if task == "translate":
            task_config |= vocabulary.of_a_translator(tokenizer)
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"the tokenizer's settings have a value of the wrong type: {error!r}") from None
    origin: dict[str, Any] = {
        "config.json": read_json(folder / "config.json"),
        "tokenizer_config.json": vocabulary.settings,
    }
    if not config.tie_embeddings:
        origin["config.json"] |= family.untied()
    if embedders.is_embedder(folder):
        origin["modules.json"] = read_json(folder / "modules.json", list)
    return Checkpoint(config, tensors, tokenizer, task, task_config, origin)


def write(folder: Path, task: str, model: Model, settings: dict[str, Any], head: dict[str, Any]) -> None:
    """The weights, and a `config.json` from the `settings` that the model came with and its `head`'s."""
    family = family_of(settings)
    if isinstance(model, SequencePredictor) and model.config.pooled_norm:
        model, changes = family.averaging(model)
        family = family_of(settings := settings | changes)
    config = {
        k: v
        for k, v in settings.items()
        if not (_OF_THE_OLD_HEAD.fullmatch(k) or GENERATION_KEYS.fullmatch(k))
    }
    config |= {"architectures": [family.class_name + family.head(task).ending], "dtype": "float32"}
    write_json(folder / "config.json", config | head)
    write_tensors(folder / "model.safetensors", as_checkpoint(family, task, model), {"format": "pt"})


def head_settings(task: str, labels: list[str], multi_label: bool) -> dict[str, Any]:
    """What `config.json` says of the model's outputs."""
    labels = ["score"] if task == "score" else labels
    found: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {n: i for i, n in enumerate(labels)},
    }
    if task == "score":  # or a CrossEncoder of sentence-transformers would add a sigmoid
        identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
        found |= {"problem_type": "regression", "sentence_transformers": identity}
    elif multi_label:
        found["problem_type"] = _MULTI_LABEL
    return found if labels else {}


def _task_config(
    folder: Path, task: str, config: Config, settings: SettingsFile, vocabulary: Vocabulary
) -> dict[str, Any]:
    if task == "translate":
        limit = min(vocabulary.options.get("model_max_length", config.max_length), config.max_length)
        return {"max_length": int(limit), **read_generation(folder, config.vocab_size, translates=True)}
    if task == "lm":
        chat = {"chat_template": vocabulary.chat_template, "chat_variables": vocabulary.named}
        return {"max_length": config.max_length, **read_generation(folder, config.vocab_size), **chat}
    own = vocabulary.options
    limit = embedders.read_limit(folder) or own.get("model_max_length", own.get("max_len", config.max_length))
    found: dict[str, Any] = {"max_length": int(min(limit, config.max_length))}
    if task in ("classify", "tag"):
        found["labels"] = _labels(settings, task)
    if task == "classify" and settings.get("problem_type", None) == _MULTI_LABEL:
        found["multi_label"] = True
    if task == "tag":
        found["word_rule"] = settings.get("_word_rule", WordRule()._asdict())
    return found | (embedders.read_embedder(folder) if embedders.is_embedder(folder) else {})


def _labels(settings: SettingsFile, task: str) -> list[str]:
    """A scorer has one."""
    count = settings.get("num_labels", 2)
    names = settings.get("id2label", {str(i): f"LABEL_{i}" for i in range(min(count, MOST_LABELS))})
    if len(names) < 1 + (task == "tag") or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"id2label = {names!r:.80} is not supported, only two or more labels counted from 0")
    others = ("regression", _MULTI_LABEL) if len(names) == 1 else (_MULTI_LABEL,) * (task == "classify")
    settings.require("problem_type", None, "single_label_classification", *others)
    return [str(names[str(i)]) for i in range(len(names))]
