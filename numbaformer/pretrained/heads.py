"""Which head a Hugging Face checkpoint has, and what its settings tell the task of that head."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numbaformer.data.labels import MOST_LABELS
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.embedders import EMBEDS, Modules
from numbaformer.pretrained.family import BARE, DecoderFamily, Family, HubHead
from numbaformer.pretrained.folders import ADAPTER_CONFIG, Overlay
from numbaformer.pretrained.generation import read_generation
from numbaformer.pretrained.peft import check_settings
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.pretrained.vocabularies import Vocabulary
from numbaformer.text.tokenizer import Tokenizer

MULTI_LABEL = "multi_label_classification"
OF_A_HEAD = re.compile("id2label|label2id|_?num_labels|finetuning_task|problem_type")


@dataclass
class HubFiles:
    """What a checkpoint's settings files say, from which a task makes its fields."""

    overlay: Overlay
    family: Family
    settings: SettingsFile  # `config.json`
    config: Config
    modules: Modules  # sentence-transformers'
    _tokenizer: Tokenizer | None = field(default=None, init=False)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Only a task that reads text asks for it."""
        named_class = self.family.settings.get("tokenizer_class", None)
        return Vocabulary(self.overlay, named_class, self.family.tokenizer_class)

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
        labels: dict[str, None] = {}
        for i in range(len(names)):
            name = str(names[str(i)])
            labels[f"{name} ({i})" if name in labels else name] = None  # ImageNet has two kinds of crane
        return list(labels)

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


def choose_head(family: Family, heads: Sequence[HubHead], modules: Modules, overlay: Overlay) -> HubHead:
    """sentence-transformers' modules decide, then an adapter's task, and then the checkpoint's class."""
    offered = {head.key: head for head in reversed(heads) if family.offers(head)}  # the first with each key
    by_class = {name: offered[key] for name, key in family.architectures().items() if key in offered}
    for each in offered.values():
        by_class.setdefault(family.class_name + family.head(each).ending, each)
    by_peft_task = {each.peft_task: each for each in offered.values() if each.peft_task}

    [name, *_] = family.settings.get("architectures", None) or [family.class_name + BARE.ending]
    head = by_class.get(name)
    for folder in reversed(overlay.folders):
        if not folder.adapter:
            continue
        adapter = check_settings(folder.adapter)
        if not (kind := adapter.get("task_type", None)):
            name = adapter.within("auto_mapping").get("base_model_class", name)
            head = by_class.get(name)
        elif isinstance(kind, str) and kind in by_peft_task:
            head = by_peft_task[kind]
        else:
            raise InputError(
                f"task_type = {kind!r:.40} is not supported for {family.model_type}, only "
                f"{' or '.join(sorted(by_peft_task))} ({ADAPTER_CONFIG})"
            )
    if modules.is_embedder:
        if EMBEDS not in by_peft_task:
            raise InputError(f"modules.json describes an embedder, which a {family.model_type} cannot be")
        head = by_peft_task[EMBEDS]
    if head is None:
        raise InputError(f"the architecture {name} is not supported, only {', '.join(by_class)}")
    family.settings.require("is_causal", isinstance(family, DecoderFamily) or head.peft_task == "CAUSAL_LM")
    return head


def for_outputs(settings: SettingsFile, outputs: int | None) -> SettingsFile:
    """What does not fit an adapter's head was said of its base model's."""
    if not outputs or outputs == len(settings.get("id2label", ())):
        return settings
    if settings.get("id2label", None):
        stale = "id2label", "problem_type", "sentence_transformers", "sbert_ce_default_activation_function"
        settings = settings.updated(dict.fromkeys(stale))
    return settings.updated({"num_labels": outputs})
