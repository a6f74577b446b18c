"""A model with its task and its tokenizer."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.files import FORMAT_VERSION, staged_folder, write_whole
from numbaformer.errors import InputError
from numbaformer.models import Model, storage
from numbaformer.pipeline.clients import write_client_files
from numbaformer.pipeline.folders import CONFIG, TOKENIZER, check_vacant
from numbaformer.pipeline.inspection import Inspection, inspect
from numbaformer.pretrained import checkpoint
from numbaformer.search import Generation
from numbaformer.tasks.base import Engine, Prediction, Task, Text
from numbaformer.tasks.embed import Embed
from numbaformer.text.columns import ColumnChoice
from numbaformer.text.data import Data, Reading
from numbaformer.text.lines import FilePath
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.records import WEIGHTS


class Pipeline:
    """`train` and `load` make one. `origin` holds the settings of a checkpoint that the model stems from."""

    def __init__(
        self, task: Task, engine: Engine, model: Model | None = None, origin: dict[str, Any] | None = None
    ) -> None:
        self.task, self.engine, self._model, self._origin = task, engine, model, origin

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer

    @property
    def model(self) -> Model:
        """The native model. A pipeline that runs an export has none."""
        if self._model is None:
            raise InputError("this is an ONNX export, with no native model: use the folder that train wrote")
        return self._model

    def predict(self, texts: Iterable[Text], **options: Any) -> list[Any]:
        """For each text: a translation, label or continuation, the text unmasked, or a list of entities."""
        return [found["prediction"] for found in self.predict_details(texts, **options)]

    def predict_details(self, texts: Iterable[Text], **options: Any) -> list[Prediction]:
        """For each text, its `prediction` and `confidence`, and a classifier's `probabilities`."""
        return self.task.predict(
            self.engine, _checked(texts, 2 in self.task.texts_at_once), **_given(options)
        )

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """A language model's continuation, in pieces as it is written."""
        return self.task.stream(self.engine, _checked([prompt])[0], 1, **_given(options))

    @overload
    def embed(self, texts: Iterable[str], per_token: Literal[False] = False) -> NDArray[np.float32]: ...

    @overload
    def embed(self, texts: Iterable[str], per_token: Literal[True]) -> list[NDArray[np.float32]]: ...

    def embed(self, texts: Iterable[str], per_token: bool = False) -> Any:
        """`[len(texts), width]`, pooled as the model's files say; or `[tokens, width]` for each text."""
        embedder, texts = Embed.of(self.task), _checked(texts)
        found = embedder.vectors(self.engine, texts or [""], per_token)  # which gives even no texts a width
        return (found if per_token else np.stack(found))[: len(texts)]

    def inspect(self, text: Text, target: str | None = None) -> Inspection:
        """The tokens of one text or a pair, and what each layer computes for them.

        A translator follows `target`, or else its own greedy translation.
        """
        if not isinstance(target, str | None):
            raise InputError(f"the target is {target!r:.40}, not a string")
        precision = getattr(self.engine, "precision", "float32")
        return inspect(self.task, self.model, precision, _checked([text], pairs=True)[0], target)

    def evaluate(
        self,
        data: Data,
        *,
        columns: ColumnChoice | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The task's metrics, on data in any form that `train` takes. The options are those of `predict`."""
        return self.task.evaluate(
            self.engine, data, Reading(columns, header, encoding, self.task.composes), **_given(options)
        )

    def save(self, folder: FilePath) -> None:
        """Write a folder that `load` reads. It must not hold a model already."""
        model = self.model
        check_vacant(Path(folder))
        self.describe(folder)
        storage.save_weights(model, Path(folder) / WEIGHTS)

    def to_transformers(self, folder: FilePath) -> None:
        """Write a folder that the transformers library loads. It must be new or empty."""
        model = self.model
        if self._origin is None:
            raise InputError(
                "only a model that started --from a Hugging Face checkpoint has an architecture that "
                "transformers knows; export this one as ONNX"
            )
        with staged_folder(Path(folder)) as staging:
            checkpoint.write(staging, model, self.tokenizer, self._origin)

    def generation(self) -> Generation | None:
        return self.task.generation

    def describe_export(self, folder: Path, engine: Engine) -> None:
        self.describe(folder)
        write_client_files(folder, self.task, self.model, engine, self._origin)

    def describe(self, folder: FilePath) -> None:
        """Write `config.json` and `tokenizer.json`: everything but the weights."""
        description = {
            "format_version": FORMAT_VERSION,
            **self.task.describe(),
            **storage.describe(self.model),
        }
        if self._origin is not None:
            description["origin"] = self._origin
        Path(folder).mkdir(parents=True, exist_ok=True)
        text = json.dumps(description, indent=2, ensure_ascii=False)
        write_whole(Path(folder) / CONFIG, f"{text}\n".encode())
        write_whole(Path(folder) / TOKENIZER, self.tokenizer.to_json().encode())


def _checked(texts: Iterable[Any], pairs: bool = False) -> list[Any]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"give a list of texts, such as [text], not a {type(texts).__name__}")
    texts = list(texts)
    for index, text in enumerate(texts):
        parts = text if pairs and isinstance(text, tuple | list) else [text]
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"texts[{index}] is {text!r:.40}, not a string" + " or a pair of them" * pairs)
    return texts


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
