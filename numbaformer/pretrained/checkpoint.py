"""A whole Hugging Face folder to a model with its task, and a model back to such a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors.numpy import save_file

from numbaformer.data.labels import MOST_LABELS
from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.models import Classifier, Encoder, LanguageModel, MaskedLanguageModel, Model, Tagger
from numbaformer.nn import Config
from numbaformer.pretrained import embedders
from numbaformer.pretrained.family import Architecture, Options, get_architecture
from numbaformer.pretrained.generation import GENERATION_KEYS, read_generation
from numbaformer.pretrained.vocabularies import Vocabulary
from numbaformer.pretrained.weights import Tensors, as_checkpoint
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.words import WordRule

_TASKS = {
    Encoder: "embed",
    MaskedLanguageModel: "mlm",
    Classifier: "classify",
    Tagger: "tag",
    LanguageModel: "lm",
}


class Checkpoint(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    task: str
    task_config: dict[str, Any]
    origin: dict[str, Any]  # the settings files, by name, from which `write` starts
    spare: dict[str, NDArray[Any]]  # weights that the model lacks, and a classifier made from it can use


def read_shape(folder: Path) -> tuple[Architecture, type[Model], Config, Options]:
    """All that can be checked before the weights are at hand."""
    options = Options(read_json(folder / "config.json"))
    architecture = get_architecture(options.get("model_type", None))
    kinds = {architecture.class_name + ending: kind for kind, (ending, _) in architecture.heads.items()}
    kinds.setdefault(f"{architecture.class_name}Model", LanguageModel)
    if MaskedLanguageModel in architecture.heads:
        kinds[f"{architecture.class_name}ForPreTraining"] = MaskedLanguageModel
    try:
        [name, *_] = options.get("architectures", None) or [f"{architecture.class_name}Model"]
        if name not in kinds:
            raise InputError(f"the architecture {name} is not supported, only {', '.join(kinds)}")
        embeds = embedders.is_embedder(folder) and Encoder in architecture.heads
        options.require("is_causal", kinds[name] is LanguageModel)
        kind = Encoder if embeds else kinds[name]
        if kind in (Classifier, Tagger):
            _labels(options)
        return architecture, kind, architecture.config(options), options
    except (TypeError, AttributeError) as error:
        raise InputError(f"config.json has a value of the wrong type: {error}") from None


def read(folder: Path) -> Checkpoint:
    architecture, kind, config, options = read_shape(folder)
    options.finish(GENERATION_KEYS)
    tensors = Tensors(folder, architecture)
    tensors.check_size(config)
    if config.tie_embeddings and not tensors.are_tied(kind, config):
        config = replace(config, tie_embeddings=False)
    try:
        vocabulary = Vocabulary(folder, options.get("tokenizer_class", architecture.tokenizer_class))
        task_config = _task_config(folder, kind, config, options, vocabulary)
        ends: Any = task_config.get("end_id")
        tokenizer = vocabulary.tokenizer(ends if isinstance(ends, list) else [ends])
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"the tokenizer's settings have a value of the wrong type: {error!r}") from None
    build: Any = kind
    model: Model = build(config, *([task_config["labels"]] if "labels" in task_config else []))
    tensors.fill(model)
    spare = {}
    if "pooler" in architecture.body and kind is not Classifier and tensors.has(kind, "pooler.weight"):
        shapes = {"pooler.weight": (config.width, config.width), "pooler.bias": (config.width,)}
        spare = {name: tensors.read(kind, config, name, shape) for name, shape in shapes.items()}
    origin = {"config.json": read_json(folder / "config.json"), "tokenizer_config.json": vocabulary.settings}
    if not config.tie_embeddings:
        origin["config.json"]["tie_word_embeddings"] = False
    return Checkpoint(model, tokenizer, _TASKS[kind], task_config, origin, spare)


def write(folder: Path, model: Model, origin: dict[str, Any]) -> None:
    """The model's `config.json` and weights, as transformers loads them."""
    stale = (
        "id2label",
        "label2id",
        "num_labels",
        "_num_labels",
        "torch_dtype",
        "finetuning_task",
        "problem_type",
    )
    config = {
        name: value
        for name, value in origin["config.json"].items()
        if name not in stale and not GENERATION_KEYS.fullmatch(name)
    }
    architecture = get_architecture(config["model_type"])
    config |= {
        "architectures": [architecture.class_name + architecture.heads[type(model)][0]],
        "dtype": "float32",
    }
    if isinstance(model, Classifier | Tagger):
        config["id2label"] = dict(enumerate(model.labels))
        config["label2id"] = {label: index for index, label in enumerate(model.labels)}
    write_json(folder / "config.json", config)
    save_file(
        as_checkpoint(architecture, model, model.weights()), folder / "model.safetensors", {"format": "pt"}
    )


def _task_config(
    folder: Path, kind: type[Model], config: Config, options: Options, vocabulary: Vocabulary
) -> dict[str, Any]:
    if kind is LanguageModel:
        chat = {"chat_template": vocabulary.chat_template, "chat_variables": vocabulary.named}
        return {"max_length": config.max_length, **read_generation(folder), **chat}
    own = vocabulary.options
    limit = embedders.read_limit(folder) or own.get("model_max_length", own.get("max_len", config.max_length))
    found: dict[str, Any] = {"max_length": int(min(limit, config.max_length))}
    if kind in (Classifier, Tagger):
        found["labels"] = _labels(options)
    if kind is Tagger:
        found["word_rule"] = options.get("_word_rule", WordRule()._asdict())
    return found | (embedders.read_embedder(folder) if embedders.is_embedder(folder) else {})


def _labels(options: Options) -> list[str]:
    count = options.get("num_labels", 2)
    names = options.get("id2label", {str(i): f"LABEL_{i}" for i in range(min(count, MOST_LABELS))})
    if len(names) == 1 or options.get("problem_type", None) == "regression":
        raise InputError(
            "its head gives a number and no label (see id2label and problem_type), as a reranker's does. "
            "That is the task score, which numbaformer does not have yet"
        )
    options.require("problem_type", None, "single_label_classification")
    if len(names) < 2 or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"id2label = {names!r:.80} is not supported, only two or more labels counted from 0")
    return [str(names[str(i)]) for i in range(len(names))]
