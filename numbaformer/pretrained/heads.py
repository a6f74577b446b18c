"""Which task a Hugging Face checkpoint is for, and that task's fields."""

import re
from dataclasses import dataclass, field
from typing import Any

from numbaformer.data.labels import MOST_LABELS
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.embedders import Modules
from numbaformer.pretrained.family import DecoderFamily, Family
from numbaformer.pretrained.folders import ADAPTER_CONFIG, Overlay
from numbaformer.pretrained.generation import read_generation
from numbaformer.pretrained.peft import check_settings
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.pretrained.vocabularies import Vocabulary
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.words import WordRule

MULTI_LABEL = "multi_label_classification"
OF_A_HEAD = re.compile("id2label|label2id|_?num_labels|finetuning_task|problem_type")

_PEFT_TASKS = {
    "CAUSAL_LM": "lm",
    "SEQ_2_SEQ_LM": "translate",
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "tag",
    "FEATURE_EXTRACTION": "embed",
}


@dataclass
class HubFiles:
    """What a checkpoint's settings files say, from which a task makes its fields."""

    overlay: Overlay
    family: Family
    settings: SettingsFile  # `config.json`
    config: Config
    vocabulary: Vocabulary
    modules: Modules  # sentence-transformers'
    _tokenizer: Tokenizer | None = field(default=None, init=False)

    @property
    def max_length(self) -> int:
        """The least of the limits that the model, its tokenizer and its modules set."""
        options, positions = self.vocabulary.options, self.config.max_length
        limit = self.modules.limit or options.get("model_max_length", options.get("max_len", positions))
        return int(min(limit, positions))

    def labels(self, *problem_types: str, fewest: int = 2) -> list[str]:
        """The names of the head's outputs. `problem_types` are allowed beside a single label's."""
        count = min(self.settings.get("num_labels", 2), MOST_LABELS)
        names = self.settings.get("id2label", {str(i): f"LABEL_{i}" for i in range(count)})
        if len(names) < fewest or set(names) != set(map(str, range(len(names)))):
            raise InputError(
                f"id2label = {names!r:.80} is not supported, only two or more labels counted from 0"
            )
        self.settings.require("problem_type", None, "single_label_classification", *problem_types)
        return [str(names[str(i)]) for i in range(len(names))]

    @property
    def has_one_output(self) -> bool:
        names = self.settings.get("id2label", None)
        return bool((self.settings.get("num_labels", 2) if names is None else len(names)) == 1)

    def generation(self, translates: bool = False) -> dict[str, Any]:
        """The fields of a task that writes text."""
        return read_generation(self.overlay, self.settings.values, self.config.vocab_size, translates)

    def tokenizer(self, end_id: Any) -> Tokenizer:
        """It is built once. `end_id` is the token that ends a text, or a list of them, or None."""
        if self._tokenizer is None:
            ends = end_id if isinstance(end_id, list) else [end_id]
            self._tokenizer = self.vocabulary.tokenizer(ends, self.config.vocab_size)
        return self._tokenizer


def merged_settings(overlay: Overlay) -> dict[str, Any]:
    """`config.json`. An adapter's may be whole, or may say only what differs, such as its labels."""
    settings: dict[str, Any] = {}
    for folder in reversed(overlay.folders):
        if "model_type" in folder.config:
            settings = {}
        elif any(map(OF_A_HEAD.fullmatch, folder.config)):
            settings = {name: value for name, value in settings.items() if not OF_A_HEAD.fullmatch(name)}
        settings |= folder.config
    return settings


def choose_task(family: Family, modules: Modules, overlay: Overlay) -> str:
    """sentence-transformers' modules decide, then an adapter's task, and then the checkpoint's class."""
    tasks = family.architectures()
    can_embed = "embed" in family.heads or isinstance(family, DecoderFamily)
    [name, *_] = family.settings.get("architectures", None) or [f"{family.class_name}Model"]
    task = tasks.get(name)
    for folder in reversed(overlay.folders):
        if folder.adapter:
            adapter = check_settings(folder.adapter)
            offered = [k for k, v in _PEFT_TASKS.items() if v in family.heads or (v == "embed" and can_embed)]
            if kind := adapter.get("task_type", None):
                if kind not in offered:
                    raise InputError(
                        f"task_type = {kind!r:.40} is not supported for {family.model_type}, only "
                        f"{' or '.join(offered)} ({ADAPTER_CONFIG})"
                    )
                task = _PEFT_TASKS[kind]
            else:
                name = adapter.within("auto_mapping").get("base_model_class", name)
                task = tasks.get(name)
    if modules.is_embedder:
        if not can_embed:
            raise InputError(f"modules.json describes an embedder, which a {family.model_type} cannot be")
        task = "embed"
    if task is None:
        raise InputError(f"the architecture {name} is not supported, only {', '.join(tasks)}")
    family.settings.require("is_causal", isinstance(family, DecoderFamily) or task == "lm")
    return task


def read_task(
    task: str,
    overlay: Overlay,
    family: Family,
    config: Config,
    vocabulary: Vocabulary,
    modules: Modules,
    outputs: int | None,
) -> tuple[str, dict[str, Any]]:
    """The task's name and fields. `outputs` counts the rows of a head that an adapter brings."""
    settings, options = _for_outputs(family.settings, outputs), vocabulary.options
    if task == "lm":
        chat = {"chat_template": vocabulary.chat_template, "chat_variables": vocabulary.named}
        generation = read_generation(overlay, settings.values, config.vocab_size)
        return task, {"max_length": config.max_length, **generation, **chat}

    limit = modules.limit or options.get("model_max_length", options.get("max_len", config.max_length))
    fields: dict[str, Any] = {"max_length": int(min(limit, config.max_length))}
    if task == "translate":
        generation = read_generation(overlay, settings.values, config.vocab_size, translates=True)
        return task, fields | _translator(settings, generation)
    if task == "mlm":
        return task, fields
    if task == "tag":
        word_rule = settings.get("_word_rule", WordRule.usual()._asdict())
        return task, fields | {"labels": _labels(settings, task), "word_rule": word_rule}

    fields["truncation_side"] = vocabulary.truncation_side
    if task == "embed":
        usual = {"pooling": "last"} if isinstance(family, DecoderFamily) else {}
        return task, fields | (modules.embedder() or usual)
    labels, activation = (
        _labels(settings, task),
        modules.activation(settings, "Identity", "Sigmoid", "Softmax"),
    )
    fields |= modules.prompts()
    if len(labels) == 1:
        if activation is None and modules.is_cross_encoder:
            activation = "Sigmoid"
        SettingsFile({"activation_fn": activation}).require("activation_fn", "Identity", "Sigmoid")
        fields["activation"] = "sigmoid" if activation == "Sigmoid" else None
        return "score", fields | {"offset": settings.get("_score_offset", 0.0)}
    SettingsFile({"activation_fn": activation}).require("activation_fn", "Identity", "Sigmoid", "Softmax")
    if activation == "Sigmoid" or settings.get("problem_type", None) == MULTI_LABEL:
        fields["multi_label"] = True
    return task, fields | {"labels": labels}


def _translator(settings: SettingsFile, fields: dict[str, Any]) -> dict[str, Any]:
    """With what one of ours learned from its data, which `--format transformers` keeps."""
    prefix = settings.get("prefix", "")
    if prefix.strip():  # BART's summarisers have a space there, which transformers does not add
        fields["prefix"] = prefix
    learned = settings.within("_translation")
    if learned.get("length_ratio", None):
        fields["length_ratio"] = learned.whole("length_ratio", 2, 1, 1 << 20)
        fields["sentence_language"] = learned.get("sentence_language", None)
        fields["search"].pop("max_new_tokens", None)
    return fields


def _for_outputs(settings: SettingsFile, outputs: int | None) -> SettingsFile:
    """What does not fit an adapter's head was said of its base model's."""
    if not outputs or outputs == len(settings.get("id2label", ())):
        return settings
    if settings.get("id2label", None):
        stale = "id2label", "problem_type", "sentence_transformers", "sbert_ce_default_activation_function"
        settings = settings.updated(dict.fromkeys(stale))
    return settings.updated({"num_labels": outputs})


def _labels(settings: SettingsFile, task: str) -> list[str]:
    """A scorer has one."""
    count = min(settings.get("num_labels", 2), MOST_LABELS)
    names = settings.get("id2label", {str(i): f"LABEL_{i}" for i in range(count)})
    if len(names) < 1 + (task == "tag") or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"id2label = {names!r:.80} is not supported, only two or more labels counted from 0")
    others = ("regression", MULTI_LABEL) if len(names) == 1 else (MULTI_LABEL,) * (task == "classify")
    settings.require("problem_type", None, "single_label_classification", *others)
    return [str(names[str(i)]) for i in range(len(names))]
