"""A whole Hugging Face folder to a model with its task, and a model back to such a folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors.numpy import save_file

from numbaformer.errors import InputError
from numbaformer.models import Classifier, Encoder, LanguageModel, MaskedLanguageModel, Model, Tagger
from numbaformer.nn import Config
from numbaformer.pretrained.architecture import Architecture, Options, get_architecture
from numbaformer.pretrained.files import read_json
from numbaformer.pretrained.vocabularies import read_tokenizer
from numbaformer.pretrained.weights import Tensors, as_checkpoint
from numbaformer.text.tokenizer import Tokenizer

_TASKS = {
    Encoder: "embed",
    MaskedLanguageModel: "mlm",
    Classifier: "classify",
    Tagger: "tag",
    LanguageModel: "lm",
}
_POOLINGS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first", "lasttoken": "last"}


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
        embeds = (folder / "modules.json").exists() and Encoder in architecture.heads
        return architecture, Encoder if embeds else kinds[name], architecture.config(options), options
    except (TypeError, AttributeError) as error:
        raise InputError(f"config.json has a value of the wrong type: {error}") from None


def read(folder: Path) -> Checkpoint:
    architecture, kind, config, options = read_shape(folder)
    options.finish()
    tensors, settings = Tensors(folder, architecture), _tokenizer_settings(folder)
    tokenizer = read_tokenizer(folder, settings, issubclass(kind, Encoder))
    task_config: dict[str, Any] = {"max_length": config.max_length}
    if kind in (Classifier, Tagger):
        task_config["labels"] = _labels(options)
    elif kind is LanguageModel:
        end = options.get("eos_token_id", None)
        task_config |= {"end_id": end[0] if isinstance(end, list) else end}
        task_config |= {"chat_template": settings.get("chat_template")}
    elif kind is Encoder:
        task_config |= _sentence_settings(folder, config.max_length)
    build: Any = kind
    model: Model = build(config, *([task_config["labels"]] if "labels" in task_config else []))
    tensors.fill(model)
    spare = {}
    if "pooler" in architecture.body and kind is not Classifier and tensors.has(kind, "pooler.weight"):
        shapes = {"pooler.weight": (config.width, config.width), "pooler.bias": (config.width,)}
        spare = {name: tensors.read(kind, config, name, shape) for name, shape in shapes.items()}
    origin = {"config.json": read_json(folder / "config.json"), "tokenizer_config.json": settings}
    return Checkpoint(model, tokenizer, _TASKS[kind], task_config, origin, spare)


def write(folder: Path, model: Model, tokenizer: Tokenizer, origin: dict[str, Any]) -> None:
    """Fill an empty folder with what transformers loads."""
    stale = (
        "id2label",
        "label2id",
        "num_labels",
        "_num_labels",
        "torch_dtype",
        "finetuning_task",
        "problem_type",
    )
    config = {name: value for name, value in origin["config.json"].items() if name not in stale}
    architecture = get_architecture(config["model_type"])
    config |= {
        "architectures": [architecture.class_name + architecture.heads[type(model)][0]],
        "dtype": "float32",
    }
    if isinstance(model, Classifier | Tagger):
        config["id2label"] = dict(enumerate(model.labels))
        config["label2id"] = {label: index for index, label in enumerate(model.labels)}
    for name, values in {**origin, "config.json": config}.items():
        (folder / name).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    tokenizer.save(folder / "tokenizer.json")
    save_file(
        as_checkpoint(architecture, model, model.weights()), folder / "model.safetensors", {"format": "pt"}
    )


def _labels(options: Options) -> list[str]:
    options.require("problem_type", None, "single_label_classification")
    names = options.get("id2label", {str(i): f"LABEL_{i}" for i in range(options.get("num_labels", 2))})
    if len(names) < 2 or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"id2label = {names!r:.80} is not supported, only two or more labels counted from 0")
    return [str(names[str(i)]) for i in range(len(names))]


def _tokenizer_settings(folder: Path) -> dict[str, Any]:
    special = read_json(folder / "special_tokens_map.json")
    settings = {
        name: token["content"] if isinstance(token, dict) else token for name, token in special.items()
    }
    settings |= read_json(folder / "tokenizer_config.json")
    if (template := folder / "chat_template.jinja").exists():
        settings["chat_template"] = template.read_text("utf-8")
    return {name: value for name, value in settings.items() if name != "auto_map"}


def _sentence_settings(folder: Path, limit: int) -> dict[str, Any]:
    """How a sentence-transformers folder turns the tokens' vectors into one."""
    own = read_json(folder / "sentence_bert_config.json")
    found = {"max_length": min(limit, own.get("max_seq_length") or limit)}
    found["lower_case"] = own.get("do_lower_case", False)
    Options(read_json(folder / "config_sentence_transformers.json")).require("default_prompt_name", None)
    for module in read_json(folder / "modules.json", list):
        kind = Options({"module": module.get("type", "").rpartition(".")[2]})
        if kind.require("module", "Transformer", "Pooling", "Normalize") == "Pooling":
            pooling = read_json(folder / Path(module.get("path", "")).name / "config.json")
            modes = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True]
            mode = pooling.get("pooling_mode") or "+".join(each for each in modes if each != "include_prompt")
            found["pooling"] = _POOLINGS[Options({"pooling_mode": mode}).require("pooling_mode", *_POOLINGS)]
        found["normalise"] = kind.get("module", "") == "Normalize"
    return found
