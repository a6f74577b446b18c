"""What a pre-trained family's file provides: its layers, its sizes, and the names of its weights."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer.core.module import Source
from numbaformer.core.tensor_files import Pending
from numbaformer.errors import InputError
from numbaformer.models import Backbone
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config, Layer
from numbaformer.pretrained.folders import Overlay
from numbaformer.pretrained.settings import SettingsFile

# On the left is our name for a parameter or its layer, with `{}` for a block's number. Several names on the
# right are matrices that we keep as one, stacked in that order.
Names = Mapping[str, str | tuple[str, ...]]

FAMILIES: dict[str, type["Family"]] = {}


class Head(NamedTuple):
    ending: str  # of the name of transformers' class
    names: Names


class HubHead(NamedTuple):
    """What a task's head is called in the files of transformers and peft."""

    key: str  # in the families' `heads`
    peft_task: str | None = None
    usual: Head | None = None  # for a family of encoders whose `heads` lack the key


BARE = Head("Model", {})  # a backbone with no head
UNKNOWN_HEAD = HubHead("")  # one that only we can read, whose weights keep our names


class Family(Backbone):
    """Defining a subclass registers it, under its `model_type`. A user's own takes the place of ours."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]  # how the names of transformers' classes begin
    tokenizer_class: ClassVar[str]  # unless the checkpoint names another
    prefix: ClassVar[str]  # of the backbone's weights, in a model that has a head
    names: ClassVar[Names]
    heads: ClassVar[Mapping[str, Head]]  # by the key of a task's `HubHead`
    transposed = False  # whether the blocks' matrices are stored `[in, out]`
    first_position = 0  # the row of the position table that a first token takes
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # other names under which a file may hold a tensor
    optional: ClassVar[tuple[str, ...]] = ()  # biases of the logits, which are 0 unless a file has them
    can_average = False  # whether `averaging` gives a model that transformers can run in any precision
    lr_factor = 1.0  # on the usual learning rate of fine-tuning

    def __init_subclass__(cls) -> None:
        if "model_type" not in vars(cls):
            return
        is_ours = cls.__module__.startswith("numbaformer.")
        if not is_ours or cls.model_type not in FAMILIES:
            FAMILIES[cls.model_type] = cls

    def __init__(self, settings: SettingsFile) -> None:
        self.settings = settings

    def overrides(self, overlay: Overlay) -> dict[str, Any]:
        """What the checkpoint's other settings files change of its `config.json`."""
        return {}

    def read_config(self) -> Config:
        """The sizes. It refuses any setting that the layers would not obey."""
        raise NotImplementedError

    def config_for(self, hub: HubHead) -> Config:
        return self.read_config()

    def architectures(self) -> dict[str, str]:
        """The key of the head that each of transformers' classes loads with."""
        keys = {self.class_name + head.ending: key for key, head in self.heads.items()}
        return {self.class_name + BARE.ending: next(iter(self.heads)), **keys}

    def offers(self, hub: HubHead) -> bool:
        """Whether transformers has a class of this family with that head."""
        is_encoder = BARE in self.heads.values()
        return hub.key in self.heads or (is_encoder and hub.usual is not None)

    def head(self, hub: HubHead) -> Head:
        """A head that only we know stands on the family's plainest model."""
        if hub == UNKNOWN_HEAD:
            return next(iter(self.heads.values()))
        if self.offers(hub) and (head := self.heads.get(hub.key, hub.usual)):
            return head
        raise InputError(
            f"a {self.model_type} model has no head for {hub.key} that transformers or peft would read: "
            "train it without --lora, and export it as ONNX"
        )

    def adapt(self, tensors: dict[str, Source]) -> dict[str, Source]:
        """From a file's tensors, without the `prefix`, to those that `names` and `heads` speak of."""
        return tensors

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        """The way back, to what transformers loads."""
        return tensors

    def our_layout(self, ours: str, values: NDArray[Any]) -> NDArray[Any]:
        """A checkpoint's tensor, as our parameter of this name holds it."""
        if ours.endswith("embedding.positions"):
            return values[self.first_position :]
        return values.T if self.transposed and ".blocks." in ours else values

    def their_layout(self, ours: str, tensor: Pending) -> Pending:
        """The way back, with zeros for the positions that no token takes."""
        if ours.endswith("embedding.positions"):
            (rows, width), unused = tensor.shape, self.first_position
            return Pending((unused + rows, width), lambda: np.pad(tensor.read(), ((unused, 0), (0, 0))))
        if self.transposed and ".blocks." in ours:
            return Pending(tensor.shape[::-1], lambda: tensor.read().T)
        return tensor

    def untied(self) -> dict[str, Any]:
        """What `config.json` must say once the output matrix has been found to differ from the table."""
        return {"tie_word_embeddings": False}

    def averaging(self, model: SequencePredictor) -> tuple[SequencePredictor, dict[str, Any]]:
        """For a model that pools by the mean: one of this family with its logits, and changed settings."""
        raise InputError(
            f"transformers' {self.class_name} classifier cannot pool by the mean, as this model does. "
            "Export it as ONNX, or train it with --no-probe"
        )

    def their_names(self, hub: HubHead, ours: str) -> tuple[bool, list[str]]:
        """Whether a parameter belongs to the backbone, and what the checkpoint calls its parts."""
        numbers, pattern = re.findall(r"\d+", ours), re.sub(r"\d+", "{}", ours)
        layer, _, last = pattern.rpartition(".")
        table: Mapping[str, Any] = {**self.names, **self.head(hub).names}
        key, ending = (pattern, "") if pattern in table else (layer, f".{last}")
        if key not in table and hub == UNKNOWN_HEAD:
            return False, [ours]
        parts = [table[key]] if isinstance(table[key], str) else table[key]
        return key in self.names, [part.format(*numbers) + ending for part in parts]


class DecoderFamily(Family):
    """A language model's layers, which serve an embedder as its encoder: the last token has seen them all."""

    def encoder(self, config: Config, rng: Generator) -> Layer:
        return self.decoder(replace(config, decoder_layers=config.encoder_layers), rng, cross=False)

    def config_for(self, hub: HubHead) -> Config:
        config = self.read_config()
        if hub.key in self.heads:
            return config
        return replace(config, encoder_layers=config.decoder_layers, decoder_layers=0, pooling="last")

    def offers(self, hub: HubHead) -> bool:
        return hub.usual == BARE or super().offers(hub)

    def their_names(self, hub: HubHead, ours: str) -> tuple[bool, list[str]]:
        return super().their_names(hub, re.sub(r"^encoder\.", "decoder.", ours))
