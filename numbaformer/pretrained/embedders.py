"""sentence-transformers' files: how a folder turns its token embeddings into a sentence embedding."""

import re
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.pretrained.settings import SettingsFile

_POOLINGS = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_OVERRIDES = (
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
)
_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_IRRELEVANT = re.compile("__version__|unpad_inputs|backend")


def is_embedder(folder: Path) -> bool:
    """A cross-encoder has `modules.json` too, but no pooling."""
    return "Pooling" in _modules(folder)


def read_limit(folder: Path) -> Any:
    return _transformer(folder).get("max_seq_length", None)


def read_embedder(folder: Path) -> dict[str, Any]:
    """The task's fields, but for its limit."""
    modules, own = _modules(folder), _transformer(folder)
    whole = SettingsFile(
        read_json(folder / "config_sentence_transformers.json"), "config_sentence_transformers.json"
    )
    whole.require("model_type", "SentenceTransformer")
    listed = SettingsFile({"modules": list(modules)}, "modules.json")
    listed.require("modules", ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    own.require("transformer_task", "feature-extraction")
    own.require("module_output_name", "token_embeddings")
    own.require("modality_config", _TEXT)
    for name in (*_OVERRIDES, "processing_kwargs"):
        own.require(name, {})
    for name in ("tokenizer_name_or_path", "query_length", "document_length", "query_expansion"):
        own.require(name, None)
    if "Normalize" in modules:
        normalize = SettingsFile(read_json(modules["Normalize"] / "config.json"), "the Normalize module")
        for name in ("module_input_name", "module_output_name"):
            normalize.require(name, "sentence_embedding")
    features = whole.get("truncate_dim", None)
    if features is not None and not (isinstance(features, int) and features > 0):
        raise InputError(f"truncate_dim must be a whole number of at least 1, not {features!r:.40}")
    found = {
        "pooling": _pooling(modules["Pooling"]),
        "normalise": "Normalize" in modules,
        "features": features,
    }
    found |= _prompts(whole, modules["Pooling"])
    found["similarity"] = whole.require(
        "similarity_fn_name", "cosine", "dot", "dot_product", "euclidean", "manhattan"
    )
    found["lower_case"] = bool(own.get("do_lower_case", False))
    own.get("max_seq_length", None)
    for options in (own, whole):
        options.report_unread(_IRRELEVANT)
    return found


def write_embedder(folder: Path, width: int, task: dict[str, Any]) -> None:
    """In the older layout, which every version of sentence-transformers reads."""
    names = ["Transformer", "Pooling", *["Normalize"] * task["normalise"]]
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    flags = {flag: _POOLINGS[mode] == task["pooling"] for mode, flag in _FLAGS.items()}
    (folder / "1_Pooling").mkdir()
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **flags})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": task["max_length"]})
    whole = {"model_type": "SentenceTransformer", "similarity_fn_name": task["similarity"]}
    whole |= {"prompts": task["prompts"], "default_prompt_name": task["default_prompt"]}
    whole |= {"truncate_dim": task["features"]} if task["features"] else {}
    write_json(folder / "config_sentence_transformers.json", whole)


def _prompts(whole: SettingsFile, pooling: Path) -> dict[str, Any]:
    prompts = whole.get("prompts", {})
    if not isinstance(prompts, dict) or not all(isinstance(each, str | None) for each in prompts.values()):
        raise InputError(f"prompts must give a text for each name, not {prompts!r:.80} ({whole.file})")
    if any(prompts.values()):
        SettingsFile(read_json(pooling / "config.json"), pooling.name).require("include_prompt", True)
    return {
        "prompts": {name: text or "" for name, text in prompts.items()},
        "default_prompt": whole.require("default_prompt_name", None, *prompts),
    }


def _modules(folder: Path) -> dict[str, Path]:
    """Each module's folder, by its class."""
    listed = read_json(folder / "modules.json", list)
    if not all(isinstance(module, dict) for module in listed):
        raise InputError("modules.json must be a list of objects")
    return {str(m.get("type")).rpartition(".")[2]: folder / Path(str(m.get("path", ""))).name for m in listed}


def _transformer(folder: Path) -> SettingsFile:
    files = [folder / f"sentence_{family}_config.json" for family in _FAMILIES]
    file = next(filter(Path.exists, files), files[0])
    return SettingsFile(read_json(file), file.name)


def _pooling(folder: Path) -> str:
    if not (file := folder / "config.json").exists():
        raise InputError(f"modules.json names {folder.name}, but there is no {folder.name}/{file.name}")
    values, names = read_json(file), {flag: mode for mode, flag in _FLAGS.items()}
    flagged = [
        names.get(name, name) for name, on in values.items() if name.startswith("pooling_mode_") and on
    ]
    modes = values.get("pooling_mode") or flagged or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else modes
    return _POOLINGS[
        SettingsFile({"pooling_mode": mode}, f"{folder.name}/{file.name}").require("pooling_mode", *_POOLINGS)
    ]
