"""The one loader: any folder, laid over its base model's if it is an adapter, to a `Checkpoint`."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend
from numbaformer.models.sizes import BITS, check_weights
from numbaformer.nn import Config
from numbaformer.pretrained import heads
from numbaformer.pretrained.embedders import Modules
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import Family, HubHead
from numbaformer.pretrained.folders import Folder, Overlay, readable
from numbaformer.pretrained.generation import GENERATION_KEYS
from numbaformer.pretrained.peft import AdaptedWeights, Adapter, WeightNames
from numbaformer.pretrained.weights import TABLE, OurWeights, TheirWeights, Weights
from numbaformer.text.absent import NoTokenizer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.records import CHECKPOINT

UnusedWeights = Callable[[str, tuple[int, ...]], NDArray[Any] | None]
"""From a name and a shape to a weight that the checkpoint has and its own head does not use, or None."""


class Checkpoint(NamedTuple):
    description: dict[str, Any]  # the task, the shape and the origin, as our own config.json has them
    tokenizer: Tokenizer
    weights: Weights
    bits: int  # that a weight takes of the host's memory, once it is loaded
    read_unused: UnusedWeights | None = None


class Loadable(Protocol):
    """The class of a task."""

    @property
    def name(self) -> str: ...

    @property
    def hub_head(self) -> HubHead: ...

    @property
    def reads_text(self) -> bool: ...

    def from_hub(self, files: heads.HubFiles) -> dict[str, Any] | None: ...

    def variants(self) -> Sequence[Any]: ...

    def variant_with(self, stored: Collection[str]) -> Any: ...


Task = TypeVar("Task", bound=Loadable)


def read_checkpoint(
    top: Folder, tasks: Sequence[Loadable], backend: Backend | None, tuned_for: HubHead | None = None
) -> Checkpoint:
    """As the first of the `tasks` that takes it.

    If it is to be `tuned_for` another head, what only its own would read cannot stop it.
    """
    overlay = Overlay.under(top)
    ours = next((folder for folder in overlay.folders if folder.is_ours), None)
    bits = _bits(top, backend)
    return _read_ours(overlay, ours, tasks, bits) if ours else _read_theirs(overlay, tasks, bits, tuned_for)


def stored_tokenizer(folder: Path, task: Loadable) -> Tokenizer:
    """That of one of our folders."""
    return Tokenizer.load(readable(folder / "tokenizer.json")) if task.reads_text else NoTokenizer()


def find_task(tasks: Sequence[Task], name: object) -> Task:
    for task in tasks:
        if task.name == name:
            return task
    names = ", ".join(sorted(task.name for task in tasks))
    raise InputError(f"there is no task {name!r}; the tasks are: {names}")


def task_of(tasks: Sequence[Task], description: Mapping[str, Any]) -> Task:
    """The one that a description names, in the variant that its fields belong to."""
    stored = description.get("task_config")
    task: Task = find_task(tasks, description.get("task")).variant_with(
        stored if isinstance(stored, dict) else ()
    )
    return task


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


def _read_ours(overlay: Overlay, folder: Folder, tasks: Sequence[Loadable], bits: int) -> Checkpoint:
    """Our description says all that there is to know."""
    description, origin = folder.config, folder.config.get("origin")
    task = task_of(tasks, description)
    naming = WeightNames(family_of(origin["config.json"]) if origin else None, task.hub_head)
    _download(overlay)
    weights = _weights(overlay, _adapters(overlay, naming), naming, read_shape(description))
    return Checkpoint(description, stored_tokenizer(folder.path, task), weights, bits)


def _read_theirs(
    overlay: Overlay, tasks: Sequence[Loadable], bits: int, tuned_for: HubHead | None
) -> Checkpoint:
    """The files of transformers, sentence-transformers and peft are turned into such a description."""
    # First comes all that the settings tell, so that a model which cannot be used costs no download.
    settings = _as_used(heads.merged_settings(overlay), overlay)
    tasks = [*tasks, *(variant for task in tasks for variant in task.variants())]
    family, modules = family_of(settings), Modules(overlay, tuned_for)
    try:
        head = heads.choose_head(family, [task.hub_head for task in tasks], modules, overlay)
        config = family.config_for(head)
    except (TypeError, AttributeError) as error:
        raise InputError(f"config.json has a value of the wrong type: {error}") from None
    family.settings.finish(GENERATION_KEYS)
    check_weights(config, config.encoder_layers + config.decoder_layers, bits)
    _download(overlay)

    # The weights have the last word on the size of the head and of the vocabulary, and on what is tied.
    naming, outputs = WeightNames(family, head), None
    adapters = _adapters(overlay, naming)
    for adapter in adapters:
        outputs = adapter.count_rows("head.weight") or outputs
        config = replace(config, vocab_size=adapter.count_rows(TABLE) or config.vocab_size)
    weights = _weights(overlay, adapters, naming, config)
    if config.tie_embeddings and not weights.are_tied():
        config = replace(config, tie_embeddings=False)
    if not config.tie_embeddings:
        settings |= family.untied()

    try:
        own_settings = heads.for_outputs(family.settings, outputs)
        files = heads.HubFiles(overlay, family, own_settings, config, modules)
        task, fields = _choose_task([each for each in tasks if each.hub_head.key == head.key], files)
        tokenizer = files.tokenizer(fields.get("end_id")) if task.reads_text else NoTokenizer()
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"the tokenizer's settings have a value of the wrong type: {error!r}") from None
    origin: dict[str, Any] = {"config.json": settings}
    if task.reads_text:
        origin["tokenizer_config.json"] = files.vocabulary.settings
    if modules.is_embedder:
        origin["modules.json"] = modules.listed
    description = {"task": task.name, "task_config": fields, "config": asdict(config), "origin": origin}
    return Checkpoint(description, tokenizer, weights, bits, _unused_weights(family, weights))


def _as_used(settings: dict[str, Any], overlay: Overlay) -> dict[str, Any]:
    """A `config.json`, with what the checkpoint's other files change of it."""
    return settings | family_of(settings).overrides(overlay)


def _choose_task(tasks: Sequence[Loadable], files: heads.HubFiles) -> tuple[Loadable, dict[str, Any]]:
    """One of those that share the checkpoint's head, and its fields."""
    for task in tasks:
        if (fields := task.from_hub(files)) is not None:
            return task, fields
    raise InputError("no task takes its head")


def _download(overlay: Overlay) -> None:
    for folder in overlay.folders:
        folder.download()
    for folder, base in zip(overlay.folders, overlay.folders[1:], strict=False):
        if folder.is_ours and folder.config.get("base_digest") != digest(base.path):
            raise InputError(f"the weights of its base model {base.name} have changed since it was trained")


def _adapters(overlay: Overlay, naming: WeightNames) -> list[Adapter]:
    """From the lowest up."""
    return [Adapter(each.path, each.adapter, naming) for each in reversed(overlay.folders) if each.adapter]


def _weights(overlay: Overlay, adapters: list[Adapter], naming: WeightNames, config: Config) -> Weights:
    lowest = overlay.folders[-1]
    weights: Weights
    if lowest.is_export:
        raise InputError("it is an ONNX export, which cannot be trained: use the model that it came from")
    if lowest.is_ours:
        weights = OurWeights(lowest.path, lowest.precision)
    else:
        weights = TheirWeights(lowest.path, family_of(_as_used(lowest.config, overlay)), naming.head)
    for adapter in adapters:
        weights = AdaptedWeights(adapter, weights, config)
    return weights


def _unused_weights(family: Family, weights: Weights) -> UnusedWeights:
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
