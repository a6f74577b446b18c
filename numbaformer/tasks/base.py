"""What a task provides: its data, its model and its predictions, and all that the rest asks of it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from numbaformer.core.layout import Paired, pack
from numbaformer.core.roles import Decodes, Translates
from numbaformer.data import cache
from numbaformer.data.inputs import TEXTS, checked_texts
from numbaformer.data.loader import Loader
from numbaformer.data.packed import Packed
from numbaformer.data.patches import Patching
from numbaformer.data.roles import Schema
from numbaformer.data.sources import Data, Reading, Remembered
from numbaformer.errors import InputError
from numbaformer.inference import search
from numbaformer.inference.passes import Forward
from numbaformer.inference.scope import Scope
from numbaformer.inference.truncation import with_special_tokens
from numbaformer.losses import LossFunction
from numbaformer.models import Model
from numbaformer.ops.pool import Pooling
from numbaformer.pretrained.family import UNKNOWN_HEAD, HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.loader import UnusedWeights
from numbaformer.pretrained.writer import HubSettings, label_settings
from numbaformer.recipes.base import Recipe
from numbaformer.recipes.imitation import Imitation
from numbaformer.tasks.views import Pass
from numbaformer.tasks.views import View as View
from numbaformer.text.pieces import shown
from numbaformer.text.places import Placed, places_of
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import composed
from numbaformer.training.examples import Examples
from numbaformer.training.hyperparameters import ENCODERS, RECURRENT_ENCODERS, Preset
from numbaformer.training.settings import ModelOptions, Settings
from numbaformer.training.validation import ValidationResult

Text: TypeAlias = str | tuple[str, str]
Prediction: TypeAlias = dict[str, Any]
"""`prediction`, a `confidence` from 0 to 1, any `notices`, and whatever else the task can say."""

_OF_SOME_TASKS = (
    "balance",
    "labels",
    "label_separator",
    "probe",
    "folds",
    "prefix",
    "augment",
    "language",
    "window_seconds",
)
_OF_LABELS = "exact_labels", "keep_labels", "rehearse"
_OF_MODELS: dict[str, type] = {"sampled_softmax": Decodes, "decoder_layers": Translates}
_WITH_A_BASE = {"from_", "freeze", "lora", "prefix", "max_length", "language", "window_seconds"}
_FROM_SCRATCH = {each.name for each in fields(ModelOptions)} - _WITH_A_BASE
NO_EXAMPLES = Examples([], [], np.zeros(0, np.int64), np.zeros(0, np.int64))
TASKS: dict[str, type["Task"]] = {}


class Engine(search.Engine, Forward, Protocol):
    """A model as the tasks use it, run natively or by ONNX Runtime."""

    @property
    def rows_at_once(self) -> int:
        """How many short sequences it should decode together, counting each beam."""

    def for_each_batch(self, work: Callable[[search.Engine, Any], None], batches: Sequence[Any]) -> None:
        """Call `work` with an engine and each batch, in any order, and perhaps on several threads at once."""


class LoadedModel(NamedTuple):
    """A native model with its task, such as the one that `--from` names."""

    name: str
    task: "Task"
    model: Model
    origin: dict[str, Any] | None  # the settings files of the checkpoint that it stems from
    read_unused: UnusedWeights | None
    folder: Path = Path()


class Job(NamedTuple):
    """What a run is given."""

    loader: Loader
    settings: Settings
    max_length: int
    base: LoadedModel | None
    resumed: Any  # the task of a run that goes on, which keeps its vocabulary, its labels and its rules
    is_own_model: bool = False  # whether the user's code builds it

    @property
    def earlier(self) -> Any:
        """The task that this run takes after: its own as it began, or else its base model's, or None."""
        return self.resumed or (self.base and self.base.task)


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
    # By which the best model is kept. Without one, that is the validation loss.
    selection_metric: Callable[[Engine], ValidationResult | tuple[str, float]] | None = None
    loss: LossFunction | None = None  # in place of the model's own
    recipe: Recipe = Recipe()  # the stage before the first step
    has_in_batch_negatives: bool = False


class Encoded(NamedTuple):
    """One example as the model reads it."""

    inputs: Any  # ids among their special tokens, or `[length, features]` floats
    offsets: list[tuple[int, int]] | None = None  # each id's characters in its own text, or (0, 0) for none
    second: int | None = None  # where the ids of a pair's second text start

    def placed(self, first: int = 0, second: int = 1) -> Placed:
        """`first` and `second` are the numbers of its texts."""
        offsets = self.offsets or [(0, 0)] * len(self.inputs)
        cut = len(offsets) if self.second is None else self.second
        return Placed(self.inputs, places_of(offsets[:cut], first) + places_of(offsets[cut:], second))


class Program(NamedTuple):
    """A task's part of the program in an export's README. `pipeline/export_files.py` has what comes before.

    That defines `config`, `encode(text)`, `run(ids)` and `run_ids(ids, types)`; with no text, `run(rows)`.
    """

    predict: str  # the source of `predict(text)` and of its helpers
    imports: Sequence[str] = ()
    output: str = "logits"  # of the graph
    closes_text: bool = True  # whether `run` adds the special tokens that follow a text
    tokenizers: str = "tokenizers"  # as pip is asked for it
    packages: Sequence[str] = ()  # others that pip must install
    libraries: Sequence[str] = ()  # the lines that import them
    # With rows of its own for the README's table of files, it gets only `folder` and `config`, and opens
    # the graphs itself.
    files: str = ""
    example: str = ""  # the README's argument of `predict`, if that is not the task's `sample`
    # It is given the names that the program defines, in place of a comparison with `client_answer`.
    check: Callable[[dict[str, Any]], None] | None = None


class WebTask(NamedTuple):
    """What runs a task in a browser."""

    script: str  # in `web/runtime/tasks/`, without its extension
    settings: Mapping[str, Any]  # which become the fields of that script's object, in camel case
    libraries: Sequence[str] = ()  # the npm packages that it needs, beside those of every task
    tokenizer: Tokenizer | None = None  # if it is not the task's own


@dataclass(frozen=True)
class Task(ABC):
    """Besides the tokenizer, a task's fields are saved in `config.json`. The defaults suit an encoder's."""

    name: ClassVar[str]
    model_class: ClassVar[type[Model]]
    needs: ClassVar[str] = "an encoder, such as BERT"  # as a base model
    template: ClassVar[str] = "encoder"  # of the special tokens that a learned vocabulary puts round a text
    presets: ClassVar[Mapping[str, Preset]] = ENCODERS | RECURRENT_ENCODERS
    config: ClassVar[Mapping[str, Any]] = {"decoder_layers": 0, "segments": 2}  # whatever the preset
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the hyperparameters
    tuning_lr: ClassVar[float] = 1e-4  # for a base model of width 384
    dropout: ClassVar[float] = 0.1  # for a short run from scratch
    needs_base: ClassVar[bool] = False
    has_long_rows: ClassVar[bool] = False  # whether a batch must be cut up by its tokens to save memory
    answers: ClassVar[bool] = False  # whether it learns to write one text in answer to another
    own_options: ClassVar[Sequence[str]] = ()  # the settings that only some tasks have
    has_in_batch_negatives: ClassVar[bool] = False  # whether the size of a batch can change its loss
    takes_documents: ClassVar[bool] = False  # whether `predict` has the option `document`, for Markdown
    reads_text: ClassVar[bool] = True  # otherwise its tokenizer is a `NoTokenizer`
    hub_head: ClassVar[HubHead] = UNKNOWN_HEAD
    sample_options: ClassVar[Mapping[str, Any]] = {}  # which `predict` needs for what `sample` gives
    out_columns: ClassVar[Sequence[str]] = "prediction", "confidence"  # which `predict --out` adds to a table

    tokenizer: Tokenizer
    max_length: int
    columns: Remembered | None = field(default=None, kw_only=True)  # of the table that it learned from

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @classmethod
    def variants(cls) -> list[type[Self]]:
        """The subclasses that do the same job, under the same name, on inputs that are not text."""
        unnamed = [each for each in cls.__subclasses__() if "name" not in vars(each)]
        return [each for each in unnamed if cls.reads_text and not each.reads_text]

    @classmethod
    def variant_with(cls, stored: Collection[str]) -> type[Self]:
        """The variant whose own fields are among the `stored` names, or else this class."""
        usual = {each.name for each in fields(cls)}
        for variant in cls.variants():
            if any(each.name in stored and each.name not in usual for each in fields(variant)):
                return variant
        return cls

    # Training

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

    @property
    def shape(self) -> Mapping[str, Any]:
        """The fields of the model's `Config` that the data decides, such as `input_width`."""
        return {}

    def imitation(self) -> Imitation | None:
        """What a student copies from this task's model, if `distil` can make one."""
        return None

    def for_student(self, tokenizer: Tokenizer, kept: Sequence[int]) -> Self:
        """The task of a student, whose token `i` is this one's `kept[i]`."""
        return replace(self, tokenizer=tokenizer)

    # Inputs

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        """How many texts one prediction may be made from."""
        return (1,)

    @property
    def inputs(self) -> Schema:
        """The columns of a table that a prediction is made from."""
        return TEXTS[self.texts_at_once]

    @property
    def patching(self) -> Patching | None:
        """How its rows are cut from a picture, if they are."""
        return None

    @property
    def prefixes(self) -> list[str]:
        """What it may put before a text by itself."""
        return [""]

    def checked(self, examples: Any) -> list[Any]:
        """What `predict` takes, from a caller's examples, a request's JSON, or a file's lines or cells."""
        return checked_texts(examples, self.texts_at_once, self.inputs, self.columns)

    def encode(self, example: Any) -> Encoded:
        """One checked example, whole, however long it is."""
        return self.encode_texts([example] if isinstance(example, str) else example)

    def encode_texts(self, texts: Sequence[str], prefix: str = "") -> Encoded:
        """One text or a pair, without the white space round each. A `prefix` goes before the first."""
        parts, offsets = [], []
        for text in texts:
            [(ids, spans)] = self.tokenizer.encode_with_offsets([prefix + text.strip()])
            lead = len(text) - len(text.lstrip())
            shift = lead - len(prefix)
            for start, end in spans:
                offsets.append((max(lead, start + shift), end + shift) if end > len(prefix) else (0, 0))
            parts.append(ids)
            prefix = ""
        return self.among_special_tokens(parts, offsets)

    def among_special_tokens(self, parts: list[list[int]], offsets: list[tuple[int, int]]) -> Encoded:
        """From each text's ids, and the offsets of them all."""
        owners = with_special_tokens(self, [[-1 - number] * len(ids) for number, ids in enumerate(parts)])
        spans = iter(offsets)
        offsets = [next(spans) if owner < 0 else (0, 0) for owner in owners]
        return Encoded(with_special_tokens(self, parts), offsets, owners.index(-2) if -2 in owners else None)

    def shown(self, inputs: Any) -> str:
        """An example as the model sees it, for a run's report."""
        return shown(self.tokenizer, inputs)

    def target_ids(self, engine: Engine, source: list[int], target: str | None) -> list[int]:
        """What a decoder reads and writes beside the `source`, for `inspect`."""
        if target is not None:
            raise InputError(f"only a translator takes a target, and this model's task is {self.name}")
        return []

    def sample(self, text: str) -> Any:
        """An example made of this text, which warms a server up and checks an export; or None."""
        if not self.reads_text:
            return None
        return (text, "Why do we work?") if self.texts_at_once == (2,) else text

    # Predictions

    @abstractmethod
    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """One prediction for each example, in order. `lines` are their numbers, for messages and samples."""

    @abstractmethod
    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The metrics, by name."""

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """`predict`, for a caller that needs only each `prediction` and `confidence`."""
        return self.predict(engine, texts, lines, **options)

    def predict_as_json(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """What the server's `/predict` gives."""
        return self.predict(engine, texts, lines, **options)

    def stream(self, engine: Engine, text: str, line: int, **options: Any) -> Iterator[str]:
        """The prediction for the text on this line, in pieces as it is written."""
        raise InputError(f"only a language model streams, and this model's task is {self.name}")

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        """For each document in order, how well it answers the query."""
        raise InputError(f"an embedder or a reranker ranks documents, and this model's task is {self.name}")

    def relevance(self, score: float) -> float:
        """One of `rank`'s scores on a scale from 0 to 1, in the same order. By default it is a logit."""
        return (1 + math.tanh(score / 2)) / 2

    @property
    def label_names(self) -> list[str]:
        """Of the model's outputs, if they are not tokens."""
        return list(getattr(self, "labels", []))

    def typed(self, result: Prediction) -> Prediction:
        """The result as a caller in Python gets it."""
        return result

    @property
    def generation(self) -> search.Generation | None:
        """How it writes text, if it does."""
        return None

    def with_beams(self, beams: int) -> Self:
        """The task with beam search of this width as its default."""
        raise InputError(f"beams are for a model that writes text, and this model's task is {self.name}")

    @property
    def pooler(self) -> Pooling | None:
        """How it makes one vector of a text, if that is what its model is for."""
        return None

    @property
    def known_scope(self) -> Scope | None:
        """Where its training data lies, if it can say how like that a text is."""
        return None

    def check_options(self, options: Mapping[str, Any], *known: str) -> None:
        if unknown := options.keys() - set(known):
            offered = f"; there are {', '.join(known)}" if known else ""
            raise InputError(f"there is no option {min(unknown)!r} for the task {self.name}{offered}")

    # The page

    @property
    def view(self) -> View:
        return View()

    def passes(self, engine: Engine, texts: Sequence[str], answer: str | None) -> list[Pass]:
        """Those that make the prediction for one text or a pair, on which the page draws attention."""
        has_tab = "\t" in texts[0] and self.texts_at_once == (1, 2)  # which would make a lone text a pair
        source = self.encode(tuple(texts) if len(texts) == 2 or has_tab else texts[0]).placed()
        target = self.target_ids(engine, source.ids, answer)
        return [Pass(source, Placed(target, [None] * len(target)))]

    def ranking_passes(self, query: str, documents: Sequence[str]) -> list[Pass]:
        """Those that `rank` makes. The query is text 0, and the documents follow it."""
        raise InputError(f"an embedder or a reranker ranks documents, and this model's task is {self.name}")

    # Files: ours, the Hub's and an export's

    def describe(self) -> dict[str, Any]:
        """The task's entries of `config.json`."""
        names = [each.name for each in fields(self) if each.name != "tokenizer"]
        return {"task": self.name, "task_config": {name: getattr(self, name) for name in names}}

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any] | None:
        """Its fields, for a checkpoint with its `hub_head`. None leaves that to another task with it."""
        return {"max_length": files.max_length}

    def hub_settings(self) -> HubSettings:
        return HubSettings(label_settings(self.label_names))

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        """Change a folder that has been written for transformers, if it needs more."""
        return

    def add_client_files(self, folder: Path) -> None:
        """Write what else an export's program needs."""
        return

    def client_program(self) -> Program | None:
        """For an export's README, if it is to have one."""
        return None

    def client_answer(self, engine: Engine, example: Any) -> Any:
        """What that program's `predict` must give."""
        example = composed(example) if isinstance(example, str) else example
        return self.predict(engine, self.checked([example]), [1])[0]["prediction"]

    def web_task(self) -> WebTask | None:
        """For `export --format web`, if a browser can run it."""
        return None

    def own_ids(self, text: str) -> list[int]:
        """The ids that the model reads for a text, without special tokens, as that program must too."""
        return self.tokenizer.encode(text, special_tokens=False)

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        """What an export's `samples.json` says of a text, beside its ids."""
        return {"argmax": engine.logits([ids]).argmax(1).tolist()}


def quoted(text: str) -> str:
    """As a literal in a `Program`."""
    return json.dumps(text, ensure_ascii=False)


def write_inputs(writer: cache.Writer, name: str, sequences: Sequence[list[int]], vocab_size: int) -> None:
    """An encoder's ids, with the place where each pair's second text starts."""
    writer.append_sequences(name, *pack(sequences), vocab_size)
    writer.append(f"{name} seconds", np.array([getattr(ids, "second", 0) for ids in sequences], np.int32))


def stored_inputs(arrays: cache.Arrays, name: str) -> Packed:
    inputs, seconds = cache.sequences(arrays, name), arrays[f"{name} seconds"]
    if not seconds.any():
        return inputs
    return Packed(inputs.ids, inputs.ends, lambda i, ids: Paired(ids.tolist(), int(seconds[i])))
