"""sentence-transformers' files: the modules that make an embedder or a cross-encoder of a checkpoint."""

import re
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.folders import Overlay, readable
from numbaformer.pretrained.settings import SettingsFile

EMBEDS = "FEATURE_EXTRACTION"  # peft's name for an embedder's task

_WHOLE = "config_sentence_transformers.json"
_POOLINGS = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_OVERRIDES = (
    "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs processing_kwargs"
)
_HARMLESS_OVERRIDES = {"dtype", "torch_dtype", "attn_implementation", "padding_side", "trust_remote_code"}
_IRRELEVANT = re.compile("__version__|unpad_inputs|backend|keep_in_fp32_modules")
_ACTIVATIONS = {None: "torch.nn.modules.linear.Identity", "sigmoid": "torch.nn.modules.activation.Sigmoid"}


class Modules:
    """What `modules.json` lists. A folder without that file has none."""

    def __init__(self, overlay: Overlay, tuned_for: HubHead | None) -> None:
        overlay = _without_replaced_pooling(overlay)
        self._overlay, self._folder = overlay, overlay.holding("modules.json")
        self.listed = read_json(overlay / "modules.json", list)
        if not all(isinstance(module, dict) for module in self.listed):
            raise InputError("modules.json must be a list of objects")
        self._names = [str(module.get("type")).rpartition(".")[2] for module in self.listed]
        whole = readable(overlay.holding(_WHOLE, "modules.json") / _WHOLE)
        self._whole = SettingsFile(read_json(whole) if self.listed else {}, _WHOLE)
        files = [self._folder / f"sentence_{family}_config.json" for family in _FAMILIES]
        file = next(filter(Path.exists, files), files[0])
        self._own = SettingsFile(read_json(readable(file)), file.name)

        self.is_cross_encoder = self._whole.get("model_type", None) == "CrossEncoder"
        self.is_embedder = "Pooling" in self._names and not self.is_cross_encoder
        self.embedder: dict[str, Any] = {}  # the task's fields, but for its limit
        try:
            self._read()
        except InputError:
            # Another task takes only the encoder, whatever is made of its output here.
            own_tasks = (EMBEDS, "SEQ_CLS") if self.is_cross_encoder else (EMBEDS,)
            if tuned_for is None or tuned_for.peft_task in own_tasks:
                raise

    @property
    def limit(self) -> Any:
        return self._own.get("max_seq_length", None)

    def prompts(self) -> dict[str, Any]:
        prompts = self._whole.get("prompts", {})
        if not isinstance(prompts, dict) or not all(isinstance(p, str | None) for p in prompts.values()):
            raise InputError(f"prompts must give a text for each name, not {prompts!r:.80} ({_WHOLE})")
        return {
            "prompts": {name: text or "" for name, text in prompts.items()},
            "default_prompt": self._whole.require("default_prompt_name", None, *prompts),
        }

    def activation(self, config: SettingsFile, *supported: str) -> str | None:
        """The name of the class that a cross-encoder applies to its logits. Its place has moved twice."""
        path = (
            self._whole.get("activation_fn", None)
            or config.within("sentence_transformers").get("activation_fn", None)
            or config.get("sbert_ce_default_activation_function", None)
        )
        if path is None:
            return None
        name = str(path).rpartition(".")[2] if str(path).startswith("torch.") else str(path)
        return str(SettingsFile({"activation_fn": name}).require("activation_fn", *supported))

    def check_pooling_is_known(self) -> None:
        top = self._overlay.folders[0]
        if top.snapshot and top.snapshot.may_lack("modules.json"):
            raise InputError(
                f"the cache holds only a part of {top.name}. It lacks modules.json, which says how the model "
                "pools its vectors: load it once with a network"
            )

    def _read(self) -> None:
        if not self.listed:
            return
        names = SettingsFile({"modules": self._names}, "modules.json")
        if self.is_cross_encoder:
            names.require("modules", ["Transformer"])
            self._check_transformer("sequence-classification", "logits", "scores")
            self._own.require("do_lower_case", False)
            return
        self._whole.require("model_type", "SentenceTransformer", "CrossEncoder")
        names.require("modules", ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        self._check_transformer("feature-extraction", "last_hidden_state", "token_embeddings")
        self.embedder = self._read_embedder()
        self._own.ignore("max_seq_length")
        for settings in (self._own, self._whole):
            settings.report_unread(_IRRELEVANT)

    def _check_transformer(self, task: str, output: str, output_name: str) -> None:
        own = self._own
        own.require("transformer_task", task)
        own.require("module_output_name", output_name)
        own.require("modality_config", {"text": {"method": "forward", "method_output_name": output}})
        for name in _OVERRIDES.split():
            if own.within(name).values.keys() - _HARMLESS_OVERRIDES:
                own.require(name, {})
        for name in ("tokenizer_name_or_path", "query_length", "document_length", "query_expansion"):
            own.require(name, None)

    def _read_embedder(self) -> dict[str, Any]:
        if "Normalize" in self._names:
            normalize = SettingsFile(read_json(self._file_of("Normalize")), "the Normalize module")
            for name in ("module_input_name", "module_output_name"):
                normalize.require(name, "sentence_embedding")
        features = self._whole.get("truncate_dim", None)
        if features is not None and not (isinstance(features, int) and features > 0):
            raise InputError(f"truncate_dim must be a whole number of at least 1, not {features!r:.40}")
        similarities = "cosine", "dot", "dot_product", "euclidean", "manhattan"
        return {
            **_pooling(self._file_of("Pooling")),
            **self.prompts(),
            "normalise": "Normalize" in self._names,
            "features": features,
            "similarity": self._whole.require("similarity_fn_name", *similarities),
            "lower_case": bool(self._own.get("do_lower_case", False)),
        }

    def _file_of(self, name: str) -> Path:
        module = self.listed[self._names.index(name)]
        return readable(self._folder / Path(str(module.get("path", ""))).name / "config.json")


def _without_replaced_pooling(overlay: Overlay) -> Overlay:
    """An adapter that puts a head on an embedder has no use for that embedder's modules."""
    if read_json(overlay / _WHOLE).get("model_type") == "CrossEncoder":
        return overlay
    for depth, folder in enumerate(overlay.folders, 1):
        if folder.adapter and folder.adapter.get("task_type") not in (None, EMBEDS, "CAUSAL_LM"):
            return Overlay(overlay.folders[:depth])
    return overlay


def _pooling(file: Path) -> dict[str, Any]:
    place = f"{file.parent.name}/{file.name}"
    if not file.exists():
        raise InputError(f"modules.json names {file.parent.name}, but there is no {place}")
    values, names = read_json(file), {flag: mode for mode, flag in _FLAGS.items()}
    flagged = [
        names.get(name, name) for name, on in values.items() if name.startswith("pooling_mode_") and on
    ]
    modes = values.get("pooling_mode") or flagged or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else modes
    settings = SettingsFile(values | {"pooling_mode": mode}, place)
    return {
        "pooling": _POOLINGS[settings.require("pooling_mode", *_POOLINGS)],
        "include_prompt": settings.require("include_prompt", True, False),
    }


def activation_settings(activation: str | None) -> dict[str, Any]:
    """For `config.json`. With none at all, a CrossEncoder would add a sigmoid."""
    return {"sentence_transformers": {"activation_fn": _ACTIVATIONS[activation]}}


def write_embedder(folder: Path, width: int, task: dict[str, Any]) -> None:
    """In the older layout, which every version of sentence-transformers reads."""
    modules = ["Transformer", "Pooling", "Normalize"] if task["normalise"] else ["Transformer", "Pooling"]
    _write_modules(folder, modules)
    pooling = {flag: _POOLINGS[mode] == task["pooling"] for mode, flag in _FLAGS.items()}
    pooling |= {"word_embedding_dimension": width, "include_prompt": task["include_prompt"]}
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling" / "config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": task["max_length"]})
    whole = {"model_type": "SentenceTransformer", "similarity_fn_name": task["similarity"]}
    whole |= {"prompts": task["prompts"], "default_prompt_name": task["default_prompt"]}
    whole |= {"truncate_dim": task["features"]} if task["features"] else {}
    write_json(folder / _WHOLE, whole)


def write_cross_encoder(folder: Path, task: dict[str, Any]) -> None:
    """Only its prompts need these files."""
    _write_modules(folder, ["Transformer"])
    own = {"transformer_task": "sequence-classification", "max_seq_length": task["max_length"]}
    write_json(folder / "sentence_bert_config.json", own)
    prompts = {"prompts": task["prompts"], "default_prompt_name": task["default_prompt"]}
    write_json(folder / _WHOLE, {"model_type": "CrossEncoder", **prompts})


def _write_modules(folder: Path, names: list[str]) -> None:
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    write_json(folder / "modules.json", modules)
