"""The one loader: any folder, laid over its base model's if it is an adapter, to a `Checkpoint`."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend
from numbaformer.models.sizes import BITS, check_weights
from numbaformer.nn import Config
from numbaformer.pretrained import heads
from numbaformer.pretrained.embedders import Modules
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import Family
from numbaformer.pretrained.folders import Folder, Overlay, readable
from numbaformer.pretrained.generation import GENERATION_KEYS
from numbaformer.pretrained.peft import AdaptedWeights, Adapter, Layout
from numbaformer.pretrained.vocabularies import Vocabulary
from numbaformer.pretrained.weights import TABLE, OurWeights, TheirWeights, Weights
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.records import CHECKPOINT


class Checkpoint(NamedTuple):
    description: dict[str, Any]  # the task, the shape and the origin, as our own config.json has them
    tokenizer: Tokenizer
    weights: Weights
    bits: int  # that a weight takes of the host's memory, once it is loaded
    spare: Callable[[str, tuple[int, ...]], NDArray[Any] | None] | None = None  # reads another head's weight


def read_checkpoint(top: Folder, backend: Backend | None, tuned_for: str | None = None) -> Checkpoint:
    """If it is to be `tuned_for` a task, what only its own task would read cannot stop it."""
    overlay = Overlay.under(top)
    ours = next((folder for folder in overlay.folders if folder.is_ours), None)
    bits = _bits(top, backend)
    return _read_ours(overlay, ours, bits) if ours else _read_theirs(overlay, bits, tuned_for)


def read_shape(description: dict[str, Any]) -> Config:
    try:
        return Config(**description["config"])
    except (KeyError, TypeError) as error:
        raise InputError(f"the model's configuration is incomplete or unknown: {error}") from None


def digest(folder: Path) -> str:
    """Of a folder's weights, by which an adapter knows its base model."""
    check = 0
    for path in sorted(folder.glob("*.safetensors")):
        if path.name != CHECKPOINT:
            with readable(path).open("rb") as file:
                while block := file.read(1 << 20):
                    check = zlib.crc32(block, check)
    return f"{check:08x}"


def _read_ours(overlay: Overlay, folder: Folder, bits: int) -> Checkpoint:
    """Our description says all that there is to know."""
    description, origin = folder.config, folder.config.get("origin")
    layout = Layout(family_of(origin["config.json"]) if origin else None, description.get("task", ""))
    _download(overlay)
    weights = _weights(overlay, _adapters(overlay, layout), layout, read_shape(description))
    return Checkpoint(description, Tokenizer.load(readable(folder.path / "tokenizer.json")), weights, bits)


def _read_theirs(overlay: Overlay, bits: int, tuned_for: str | None) -> Checkpoint:
    """The files of transformers, sentence-transformers and peft are turned into such a description."""
    # First comes all that the settings tell, so that a model which cannot be used costs no download.
    settings = heads.merged_settings(overlay)
    family, modules = family_of(settings), Modules(overlay, tuned_for)
    try:
        task = heads.choose_task(family, modules, overlay)
        config = family.config_for(task)
    except (TypeError, AttributeError) as error:
        raise InputError(f"config.json has a value of the wrong type: {error}") from None
    family.settings.finish(GENERATION_KEYS)
    check_weights(config, config.encoder_layers + config.decoder_layers, bits)
    _download(overlay)
    if task == "embed":
        modules.check_pooling_is_known()

    # The weights have the last word on the size of the head and of the vocabulary, and on what is tied.
    layout, outputs = Layout(family, task), None
    adapters = _adapters(overlay, layout)
    for adapter in adapters:
        outputs = adapter.count_rows("head.weight") or outputs
        config = replace(config, vocab_size=adapter.count_rows(TABLE) or config.vocab_size)
    weights = _weights(overlay, adapters, layout, config)
    if config.tie_embeddings and not weights.are_tied():
        config = replace(config, tie_embeddings=False)
    if not config.tie_embeddings:
        settings |= family.untied()

    try:
        vocabulary = Vocabulary(overlay, family.settings.get("tokenizer_class", None), family.tokenizer_class)
        task, fields = heads.read_task(task, overlay, family, config, vocabulary, modules, outputs)
        ends: Any = fields.get("end_id")
        tokenizer = vocabulary.tokenizer(ends if isinstance(ends, list) else [ends], config.vocab_size)
        if task == "translate":
            fields |= vocabulary.of_a_translator(tokenizer)
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"the tokenizer's settings have a value of the wrong type: {error!r}") from None
    origin: dict[str, Any] = {"config.json": settings, "tokenizer_config.json": vocabulary.settings}
    if modules.is_embedder:
        origin["modules.json"] = modules.listed
    description = {"task": task, "task_config": fields, "config": asdict(config), "origin": origin}
    return Checkpoint(description, tokenizer, weights, bits, _spare(family, weights))


def _download(overlay: Overlay) -> None:
    for folder in overlay.folders:
        folder.download()
    for folder, base in zip(overlay.folders, overlay.folders[1:], strict=False):
        if folder.is_ours and folder.config.get("base_digest") != digest(base.path):
            raise InputError(f"the weights of its base model {base.name} have changed since it was trained")


def _adapters(overlay: Overlay, layout: Layout) -> list[Adapter]:
    """From the lowest up."""
    return [Adapter(each.path, each.adapter, layout) for each in reversed(overlay.folders) if each.adapter]


def _weights(overlay: Overlay, adapters: list[Adapter], layout: Layout, config: Config) -> Weights:
    lowest = overlay.folders[-1]
    weights: Weights
    if lowest.is_export:
        raise InputError("it is an ONNX export, which cannot be trained: use the model that it came from")
    if lowest.is_ours:
        weights = OurWeights(lowest.path, lowest.precision)
    else:
        weights = TheirWeights(lowest.path, family_of(lowest.config), layout.task)
    for adapter in adapters:
        weights = AdaptedWeights(adapter, weights, config)
    return weights


def _spare(family: Family, weights: Weights) -> Callable[[str, tuple[int, ...]], NDArray[Any] | None]:
    def read(ours: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
        """A weight of the backbone that only another head uses, such as BERT's pooler."""
        is_there = ours.rpartition(".")[0] in family.names and weights.has(ours)
        return weights.read(ours, shape) if is_there else None

    return read


def _bits(top: Folder, backend: Backend | None) -> int:
    if top.precision:
        return BITS[top.precision]
    if backend is None:
        return 32
    if backend.device != "cpu":
        return 0 if backend.precision == "bfloat16" else 32  # which goes to the GPU a matrix at a time
    is_narrow = "bfloat16" in (top.config.get("dtype"), top.config.get("torch_dtype")) and not top.adapter
    return min(BITS[backend.precision], 16 if is_narrow else 32)
