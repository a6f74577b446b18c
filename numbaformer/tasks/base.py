"""What a task provides: its data, its model, its predictions and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Sequences
from numbaformer.core.roles import Decodes, Translates
from numbaformer.data import cache
from numbaformer.data.batching import batch_by_length
from numbaformer.data.inputs import TEXTS
from numbaformer.data.loader import Loader
from numbaformer.data.roles import Schema
from numbaformer.data.sources import Data, Reading, Remembered
from numbaformer.errors import InputError
from numbaformer.inference import search
from numbaformer.models import Model
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.objectives import Objective, Verdict
from numbaformer.training.recipe import ENCODERS, RECURRENT_ENCODERS, Preset
from numbaformer.training.settings import ModelOptions, Settings

Text: TypeAlias = str | tuple[str, str]
Prediction: TypeAlias = dict[str, Any]
"""`prediction`, a `confidence` from 0 to 1, any `notices`, and whatever else the task can say."""

_TOKENS_AT_ONCE = 2048  # for an encoder: enough to fill the kernels, and few enough to stay in the cache
_OF_SOME_TASKS = "balance", "label_separator", "probe", "folds", "prefix"
_OF_LABELS = "exact_labels", "keep_labels", "rehearse"
_OF_MODELS: dict[str, type] = {"sampled_softmax": Decodes, "decoder_layers": Translates}
_FROM_SCRATCH = {each.name for each in fields(ModelOptions)} - {
    "from_",
    "freeze",
    "lora",
    "prefix",
    "max_length",
}
TASKS: dict[str, type["Task"]] = {}


class Engine(search.Engine, Protocol):
    """A model as the tasks use it, run natively or by ONNX Runtime."""

    @property
    def rows_at_once(self) -> int:
        """How many short sequences it should decode together, counting each beam."""

    def batch_scale(self, tokens: int) -> int:
        """How many times larger it should make a batch that has this many tokens on a processor."""

    def for_each_batch(self, work: Callable[[search.Engine, Any], None], batches: Sequence[Any]) -> None:
        """Call `work` with an engine and each batch, in any order, and perhaps on several threads at once."""

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""

    def embeddings(self, sequences: Sequences) -> NDArray[np.float32]:
        """The encoder's row for each token of the whole batch."""


class BaseModel(NamedTuple):
    """The model that `--from` names."""

    name: str
    task: "Task"
    model: Model
    origin: dict[str, Any] | None  # the settings files of the checkpoint that it stems from
    spare: Callable[[str, tuple[int, ...]], NDArray[Any] | None] | None  # reads a weight that the model lacks
    folder: Path = Path()


class Job(NamedTuple):
    """What a run is given."""

    loader: Loader
    settings: Settings
    max_length: int
    base: BaseModel | None
    resumed: Any  # the task of a run that goes on, which keeps its vocabulary, its labels and its rules
    is_own_model: bool = False  # whether the user's code builds it


class Corpus(NamedTuple):
    """What `read` found."""

    parts: Mapping[str, Any]  # the "training" and the "validation" items
    texts: Callable[[], Iterable[str]]  # of the training items, from which a vocabulary is learned
    fields: dict[str, Any]  # of the task, which the data decides
    noun: str  # for a row, in the load report
    label_noun: str = "Labels"


class Dataset(NamedTuple):
    train: Examples
    valid: Examples
    amount: str  # how much data there is, in words
    example: str  # as the model sees it
    selection_metric: Callable[[Engine], Verdict | tuple[str, float]] | None = None  # to keep the best by
    model_fields: Mapping[str, Any] = {}  # which its loss reads, such as class weights
    objective: Objective | None = None  # of a head with one output row for each sequence
    hints: Sequence[Any] = ()  # a sequence for each label, from which a linear probe learns too
    has_in_batch_negatives: bool = False


@dataclass(frozen=True)
class Task(ABC):
    """Besides the tokenizer, a task's fields are saved in `config.json`. The defaults suit an encoder's."""

    name: ClassVar[str]
    model_class: ClassVar[type[Model]]
    needs: ClassVar[str] = "an encoder, such as BERT"  # as a base model
    template: ClassVar[str] = "encoder"  # of the special tokens that a learned vocabulary puts round a text
    presets: ClassVar[Mapping[str, Preset]] = ENCODERS | RECURRENT_ENCODERS
    config: ClassVar[Mapping[str, Any]] = {"decoder_layers": 0, "segments": 2}  # whatever the preset
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the recipe's options
    tuning_lr: ClassVar[float] = 1e-4  # for a base model of width 384
    dropout: ClassVar[float] = 0.1  # for a short run from scratch
    needs_base: ClassVar[bool] = False
    has_long_rows: ClassVar[bool] = False  # whether a batch must be cut up by its tokens to save memory
    answers: ClassVar[bool] = False  # whether it learns to write one text in answer to another
    own_options: ClassVar[Sequence[str]] = ()  # the settings that only some tasks have

    tokenizer: Tokenizer
    max_length: int
    columns: Remembered | None = field(default=None, kw_only=True)  # of the table that it learned from

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @classmethod
    def preset(cls, name: str | None) -> Preset:
        if (name := name or "tiny") not in cls.presets:
            raise InputError(f"preset must be one of {', '.join(cls.presets)}, not {name!r}")
        return cls.presets[name]

    @classmethod
    def tuning_epochs(cls, rows: int) -> int | None:
        """The budget of fine-tuning, if it has one by default. Otherwise it stops early."""
        return None

    @classmethod
    def build(cls, tokenizer: Tokenizer, **fields: Any) -> Self:
        """The task with these fields, which may choose a variant of it."""
        return cls(tokenizer, **fields)

    @classmethod
    def takes(cls, option: str) -> bool:
        """Whether an option of training means anything to this task."""
        if option in _OF_LABELS:
            return "labels" in {each.name for each in fields(cls)}
        if option in _OF_MODELS:
            return issubclass(cls.model_class, _OF_MODELS[option])
        if option in _FROM_SCRATCH:
            return not cls.needs_base
        return option not in _OF_SOME_TASKS or option in cls.own_options

    @classmethod
    @abstractmethod
    def read(cls, job: Job) -> Corpus:
        """From files to items of text."""

    @classmethod
    @abstractmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        """Write the items' ids. Returns the task, with the fields that the data has decided."""

    @abstractmethod
    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        """From what `tokenise` wrote, perhaps in an earlier process."""

    @abstractmethod
    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """One prediction for each text, in order. `lines` are their numbers, for messages and samples."""

    @abstractmethod
    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The metrics, by name."""

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """`predict`, for a caller that needs only each `prediction` and `confidence`."""
        return self.predict(engine, texts, lines, **options)

    def stream(self, engine: Engine, text: str, line: int, **options: Any) -> Iterator[str]:
        """The prediction for the text on this line, in pieces as it is written."""
        raise InputError(f"only a language model streams, and this model's task is {self.name}")

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        """For each document in order, how well it answers the query."""
        raise InputError(f"an embedder or a reranker ranks documents, and this model's task is {self.name}")

    @property
    def label_names(self) -> list[str]:
        """Of the model's outputs, if they are not tokens."""
        return list(getattr(self, "labels", []))

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        """How many texts one prediction may be made from."""
        return (1,)

    @property
    def inputs(self) -> Schema:
        """The columns of a table that a prediction is made from."""
        return TEXTS[self.texts_at_once]

    def typed(self, result: Prediction) -> Prediction:
        """The result as a caller in Python gets it."""
        return result

    @property
    def generation(self) -> search.Generation | None:
        """How it writes text, if it does."""
        return None

    def own_ids(self, text: str) -> list[int]:
        """The ids that the model reads for a text, without the special tokens round them."""
        return self.tokenizer.encode(text, special_tokens=False)

    def describe(self) -> dict[str, Any]:
        """The task's entries of `config.json`."""
        names = [each.name for each in fields(self) if each.name != "tokenizer"]
        return {"task": self.name, "task_config": {name: getattr(self, name) for name in names}}

    def check_options(self, options: Mapping[str, Any], *known: str) -> None:
        for name in sorted(options.keys() - set(known)):
            offered = f"; there are {', '.join(known)}" if known else ""
            raise InputError(f"there is no option {name!r} for the task {self.name}{offered}")


def encoder_batches(engine: Engine, sequences: Sequence[Any]) -> Iterator[tuple[list[int], list[Any]]]:
    return in_batches(sequences, _TOKENS_AT_ONCE * engine.batch_scale(_TOKENS_AT_ONCE))


def in_batches(sequences: Sequence[Any], tokens: int) -> Iterator[tuple[list[int], list[Any]]]:
    """Sequences of like lengths, with their indices."""
    for batch in batch_by_length([len(ids) for ids in sequences], tokens=tokens):
        yield batch.tolist(), [sequences[i] for i in batch]


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(1, keepdims=True)
    if np.isnan(shifted).any():
        raise InputError("the model's scores are not numbers: its weights are damaged or have diverged")
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return np.asarray(shifted)
