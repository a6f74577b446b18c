"""A model with its task and its tokenizer."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.tensor_files import save_weights
from numbaformer.data.inputs import checked_texts, stored_vectors
from numbaformer.data.label_names import read_label_names
from numbaformer.data.patches import Patching
from numbaformer.data.sources import ColumnChoice, Data, Reading
from numbaformer.errors import InputError
from numbaformer.files import FORMAT_VERSION, FilePath, staged_folder, write_json
from numbaformer.inference.conversation import PrefixCachingEngine
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.json_schema import JsonSchema
from numbaformer.inference.scope import Scope
from numbaformer.inference.search import Generation
from numbaformer.kernels.announcing import uninterrupted
from numbaformer.models import Model
from numbaformer.notices import warn_of
from numbaformer.ops.pool import Pooling
from numbaformer.pipeline.blueprint import Blueprint
from numbaformer.pipeline.export_files import calibration_ids, write_client_files, write_transformers_files
from numbaformer.pipeline.folders import CONFIG, TOKENIZER, check_vacant
from numbaformer.pipeline.gguf_files import write_gguf_files
from numbaformer.pipeline.inspection import Inspection, inspect
from numbaformer.pipeline.web_files import write_web_files
from numbaformer.tasks import Embedder, asked_for, embedder_of
from numbaformer.tasks.base import Engine, Prediction, Task, Text
from numbaformer.tasks.common.tool_use import reply_with_tools
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.chat import Message, checked_messages
from numbaformer.text.replies import whole_message
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.paired import BY_ROW
from numbaformer.training.records import WEIGHTS

log = logging.getLogger(__name__)


class Pipeline:
    """`train` and `load` make one."""

    def __init__(
        self, task: Task, engine: Engine, model: Model | None = None, blueprint: Blueprint | None = None
    ) -> None:
        self.task, self.engine, self._model, self._given = task, engine, model, blueprint

    def __repr__(self) -> str:
        facts = [f"task={self.task.name!r}"]
        if self._model is None:
            facts.append("ONNX export")
        else:
            weights = sum(parameter.size for parameter in self._model.parameters().values())
            facts.append(f"{type(self._model).__name__} of {weights:,} weights")
        if labels := self.task.label_names:
            facts.append(f"labels={labels}" if len(labels) <= 10 else f"{len(labels):,} labels")
        return f"Pipeline({', '.join(facts)})"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer

    @property
    def model(self) -> Model:
        """The native model. A pipeline that runs an export has none."""
        if self._model is None:
            raise InputError("this is an ONNX export, with no native model: use the folder that train wrote")
        return self._model

    @property
    def _blueprint(self) -> Blueprint:
        return self._given or Blueprint(self.model.config)

    @cached_property
    def embedder(self) -> Embedder:
        return embedder_of(self.task)

    def predict(
        self,
        texts: Iterable[Text],
        *,
        schema: JsonSchema | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        **options: Any,
    ) -> list[Any]:
        """For each text: a translation, label, number or continuation, or a list of labels or of entities.

        What a model writes can be held to a JSON `schema`, to a `regex`, or to one of some `choices`.
        """
        options |= {"schema": schema, "regex": regex, "choices": choices}
        task = self.task_for(options)
        texts = task.checked(texts)
        found = task.predict_briefly(self.engine, texts, _lines(texts), **_given(options))
        return _predictions(list(map(task.typed, found)))

    def predict_details(self, texts: Iterable[Text], **options: Any) -> list[Prediction]:
        """For each text, its `prediction` and `confidence`, and a classifier's `probabilities`."""
        task = self.task_for(options)
        texts = task.checked(texts)
        return list(map(task.typed, task.predict(self.engine, texts, _lines(texts), **_given(options))))

    def task_for(self, options: dict[str, Any]) -> Task:
        """The task that these options of prediction ask for. Those that chose it are taken out of them."""
        return asked_for(self.task, options, read_label_names)

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """A language model's continuation, in pieces as it is written."""
        return uninterrupted(self.task.stream(self.engine, checked_texts([prompt])[0], 1, **_given(options)))

    @overload
    def chat(self, messages: Sequence[Any], *, tools: Sequence[Any], **options: Any) -> Any: ...

    @overload
    def chat(
        self,
        messages: Sequence[Any],
        *,
        stream: Literal[False] = False,
        schema: JsonSchema | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        **options: Any,
    ) -> str: ...

    @overload
    def chat(
        self,
        messages: Sequence[Any],
        *,
        stream: Literal[True],
        schema: JsonSchema | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        **options: Any,
    ) -> Iterator[str]: ...

    def chat(self, messages: Sequence[Any], *, stream: bool = False, **options: Any) -> Any:
        """The answer to a list of messages, whole or in pieces. The next call reuses its KV cache.

        With `tools` it is the assistant's message, or its deltas, in the shapes of OpenAI's API.
        """
        task = self.check_can_chat()
        checked: Any = checked_messages(messages)
        options = {**_given(options), "chat": True}

        def pieces() -> Iterator[Any]:
            with self._caching_engine() as engine:
                if "tools" in options:
                    yield from reply_with_tools(task, engine, checked, options)
                else:
                    yield from task.stream(engine, checked, 1, **options)

        if stream:
            return uninterrupted(pieces())
        if "tools" in options:
            return whole_message(pieces())
        with self._caching_engine() as engine:
            return _predictions(task.predict(engine, [checked], [1], **options))[0]

    def check_can_chat(self) -> ContinuingTask:
        if not isinstance(self.task, ContinuingTask) or not self.task.chat_template:
            raise InputError("this is no chat model, since it has no chat template: train chat makes one")
        return self.task

    def within_context(
        self, messages: Sequence[Message], template_variables: dict[str, Any] | None = None
    ) -> list[Message]:
        """The conversation without its oldest turns, if they would leave too little room for an answer."""
        task, kept = self.check_can_chat(), list(messages)
        first = int(kept[0]["role"] == "system")
        while (
            len(kept) > first + 2
            and len(task.chat_layout.prompt(kept, template_variables)) > task.max_length * 3 // 4
        ):
            del kept[first : first + 2]
        if len(kept) < len(messages):
            log.warning(f"Forgot the oldest turns, to stay within the model's {task.max_length:,} tokens.")
        return kept

    @contextmanager
    def _caching_engine(self) -> Iterator[Engine]:
        """A second thread, or a second stream, gets an engine of its own."""
        engine = vars(self).pop("_idle", None)
        if engine is None and isinstance(self.engine, NativeEngine):
            engine = PrefixCachingEngine(self.engine.model, self.engine.precision)
        try:
            yield engine or self.engine
        finally:
            vars(self)["_idle"] = engine

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_idle"}

    @overload
    def embed(
        self, texts: Iterable[str], per_token: Literal[False] = False, **options: str | None
    ) -> NDArray[np.float32]: ...

    @overload
    def embed(
        self, texts: Iterable[str], per_token: Literal[True], **options: str | None
    ) -> list[NDArray[np.float32]]: ...

    def embed(self, texts: Iterable[str], per_token: bool = False, **options: str | None) -> Any:
        """`[len(texts), width]`, pooled as the model's files say; or `[tokens, width]` for each text.

        `prompt` names one of the checkpoint's prompts to put before each text, and `prefix` is any text.
        """
        self.embedder.check_options(options, "prompt", "prefix")
        texts, prefix = self.embedder.checked(texts), self.embedder.prefix(**options)
        filled = texts or [self.embedder.sample("")]  # which gives even no texts a width
        found = _predictions(self.embedder.details(self.engine, filled, _lines(filled), per_token, prefix))
        return (found if per_token else np.stack(found))[: len(texts)]

    def passages(
        self, text: str, max_tokens: int | None = None, prefix: str | None = None
    ) -> list[tuple[int, int]]:
        """The start and the end of each passage of a long text. The model can read any of them whole.

        They are cut at paragraphs, or else at sentences. They leave room for a `prefix`, or the model's own.
        """
        _check_count("max_tokens", max_tokens)
        if not self.task.reads_text:
            raise InputError("passages are for a model that reads text")
        prefixes = self.task.prefixes if prefix is None else [self.embedder.prefix(prefix=prefix)]
        return self.embedder.passages(checked_texts([text])[0], prefixes, max_tokens)

    def rank(
        self, query: str, documents: Iterable[Any], top_k: int | None = None, **options: Any
    ) -> list[tuple[int, float]]:
        """Each document's index and score, the best first, from an embedder or a reranker.

        An embedder also takes the documents' stored embeddings, in place of their texts.
        """
        _check_count("top_k", top_k)
        [query] = checked_texts([query])
        if (vectors := stored_vectors(documents)) is None:
            texts = checked_texts(documents)
            found = self.task.rank(self.engine, query, texts or [""], **_given(options))
            scores = np.array(_predictions(found[: len(texts)]))
        elif isinstance(self.task, Embedder):
            scores = self.task.rank_stored(self.engine, query, vectors, **_given(options))
        else:
            raise InputError(
                f"only an embedder ranks stored embeddings, and this model's task is {self.task.name}"
            )
        return [(int(i), float(scores[i])) for i in np.argsort(-scores, kind="stable")[:top_k]]

    def inspect(self, text: Text, target: str | None = None) -> Inspection:
        """The tokens of one text or a pair, and what each layer computes for them.

        A translator follows `target`, or else its own greedy translation.
        """
        if not isinstance(target, str | None):
            raise InputError(f"the target is {target!r:.40}, not a string")
        precision = getattr(self.engine, "precision", "float32")
        return inspect(self.task, self.model, precision, text, target)

    def evaluate(
        self,
        data: Data,
        *,
        columns: ColumnChoice | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The task's metrics, on data in any form that `train` takes. The options are those of `predict`."""
        reading = {"columns": columns, "header": header, "encoding": encoding, "delimiter": delimiter}
        scores = self.scores_by_row(data, **reading, **options)
        scores.pop(BY_ROW, None)
        return scores

    def scores_by_row(self, data: Data, **options: Any) -> dict[str, Any]:
        """`evaluate`, with what `compare` needs to know of each row."""
        choices = {name: options.pop(name, None) for name in ("columns", "header", "encoding", "delimiter")}
        reading = Reading(**choices, remembered=self.task.columns)
        options = _given(options)
        return self.task_for(options).evaluate(self.engine, data, reading, **options)

    def save(self, folder: FilePath) -> None:
        """Write a folder that `load` reads. It must not hold a model already."""
        model = self.model
        check_vacant(Path(folder))
        self._blueprint.check_builds(self.task, model)
        try:
            self.describe(folder)
            save_weights(model, Path(folder) / WEIGHTS)
        except InputError:  # such as a full disk: half a model would block the next attempt
            for name in (CONFIG, TOKENIZER):
                Path(folder, name).unlink(missing_ok=True)
            raise

    def to_transformers(self, folder: FilePath) -> None:
        """Write a folder that the transformers library loads. It must be new or empty."""
        model, origin = self.model, self._blueprint.origin
        if origin is None:
            raise InputError(
                "only a model that started --from a Hugging Face checkpoint has an architecture that "
                "transformers knows; export this one as ONNX"
            )
        Blueprint(model.config, origin).check_builds(self.task, model)
        with staged_folder(Path(folder)) as staging:
            write_transformers_files(staging, self.task, model, origin)

    def to_gguf(self, folder: FilePath, int8: bool = False) -> Path:
        """Write a folder for llama.cpp and Ollama, which must be new or empty. Returns its GGUF file."""
        return write_gguf_files(Path(folder), self.task, self.model, self._blueprint, int8)

    def to_web(
        self,
        folder: FilePath,
        *,
        int8: bool = False,
        int4: bool = False,
        beams: int | None = None,
        name: str | None = None,
        runtime: FilePath | None = None,
    ) -> None:
        """Write a static site that runs the model in a browser. The folder must be new or empty.

        `name` is the page's title. `runtime` is a folder with the JavaScript libraries, in place of npm.
        """
        pipe = self if beams is None else self.with_beams(beams)
        write_web_files(Path(folder), pipe.task, pipe, int8, int4, name, runtime)

    def with_beams(self, beams: int) -> "Pipeline":
        return Pipeline(self.task.with_beams(beams), self.engine, self._model, self._given)

    def generation(self) -> Generation | None:
        return self.task.generation

    def pooling(self) -> Pooling | None:
        return self.task.pooler

    def patching(self) -> Patching | None:
        return self.task.patching

    def scope(self) -> Scope | None:
        return self.task.known_scope

    def float32_engine(self) -> NativeEngine:
        return NativeEngine(self.model)

    def calibration_ids(self) -> list[list[int]]:
        return calibration_ids(self.task)

    def describe_export(self, folder: Path, engine: Engine) -> Callable[[], None]:
        self.describe(folder)
        return write_client_files(folder, self.task, self.model, engine, self._blueprint.origin)

    def describe(self, folder: FilePath, **more: Any) -> None:
        """Write `config.json` and `tokenizer.json`: everything but the weights."""
        model = self._blueprint.describe(self.task, self.model)
        description = {"format_version": FORMAT_VERSION, **self.task.describe(), **model, **more}
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(Path(folder) / TOKENIZER)
        write_json(Path(folder) / CONFIG, description)


def _predictions(results: list[Prediction]) -> list[Any]:
    """Their notices become warnings."""
    warn_of(results, _lines(results))
    return [each["prediction"] for each in results]


def _check_count(name: str, count: object) -> None:
    if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")


def _lines(texts: list[Any]) -> range:
    return range(1, len(texts) + 1)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
