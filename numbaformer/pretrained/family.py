"""What a pre-trained family's file provides: its layers, its sizes, and the names of its weights."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from numbaformer.errors import InputError
from numbaformer.models import Backbone
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pretrained.settings import SettingsFile

# On the left is our name for a parameter or its layer, with `{}` for a block's number. Several names on the
# right are matrices that we keep as one, stacked in that order.
Names = Mapping[str, str | tuple[str, ...]]

FAMILIES: dict[str, type["Family"]] = {}


class Head(NamedTuple):
    ending: str  # of the name of transformers' class
    names: Names


class Family(Backbone):
    """Defining a subclass registers it, under its `model_type`."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]  # how the names of transformers' classes begin
    tokenizer_class: ClassVar[str]  # unless the checkpoint names another
    prefix: ClassVar[str]  # of the backbone's weights, in a model that has a head
    names: ClassVar[Names]
    heads: ClassVar[Mapping[str, Head]]  # by task
    transposed = False  # whether the blocks' matrices are stored `[in, out]`
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # other names under which a file may hold a tensor
    can_average = False  # whether it has `averaging`
    lr_factor = 1.0  # on the usual learning rate of fine-tuning
    first_position = 0  # the row of the position table that a first token takes

    def __init_subclass__(cls) -> None:
        if "model_type" in vars(cls):
            FAMILIES[cls.model_type] = cls

    def __init__(self, settings: SettingsFile) -> None:
        self.settings = settings

    def read_config(self) -> Config:
        """The sizes. It refuses any setting that the layers would not obey."""
        raise NotImplementedError

    def head(self, task: str) -> Head:
        """A scorer's is a classifier's with one output, and a chat model's a language model's."""
        return self.heads[{"score": "classify", "chat": "lm"}.get(task, task)]

    def untied(self) -> dict[str, Any]:
        """What `config.json` must say once the output matrix has been found to differ from the table."""
        return {"tie_word_embeddings": False}

    def averaging(self, model: SequencePredictor) -> tuple[SequencePredictor, dict[str, Any]]:
        """For a model that pools by the mean: one of this family with its logits, and changed settings."""
        raise InputError(
            f"transformers' {self.class_name} classifier cannot pool by the mean, as this model does. "
            "Export it as ONNX, or train it with --no-probe"
        )

    def their_names(self, task: str, ours: str) -> tuple[bool, list[str]]:
        """Whether a parameter belongs to the backbone, and what the checkpoint calls its parts."""
        numbers, pattern = re.findall(r"\d+", ours), re.sub(r"\d+", "{}", ours)
        layer, _, last = pattern.rpartition(".")
        table: Mapping[str, Any] = {**self.names, **self.head(task).names}
        key, ending = (pattern, "") if pattern in table else (layer, f".{last}")
        parts = [table[key]] if isinstance(table[key], str) else table[key]
        return key in self.names, [part.format(*numbers) + ending for part in parts]
