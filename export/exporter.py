"""From a model to a folder of checked graphs, or to an error and no folder."""

import inspect
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from numbaformer.core.module import Module
from numbaformer.core.roles import Decodes, Translates
from numbaformer.errors import InputError
from numbaformer.export import tracing, verification
from numbaformer.export.generation import trace_generation
from numbaformer.export.graph import ExportError
from numbaformer.export.quantise import quantise
from numbaformer.export.runner import (
    DECODER,
    ENCODER,
    GENERATE,
    MODEL,
    OnnxEngine,
    open_engine,
    without_warnings,
)
from numbaformer.files import FORMAT_VERSION, staged_folder
from numbaformer.inference.search import Generation
from numbaformer.ops.pool import Pooling

OPSETS = range(18, 24)
_UNFUSED = 22  # the last opset in which attention has a Softmax of its own, which `quantise` widens


@runtime_checkable
class Described(Protocol):
    """A model with its task and its tokenizer, such as a pipeline."""

    @property
    def model(self) -> Any: ...

    def generation(self) -> Generation | None:
        """How it writes text, if it does."""

    def pooling(self) -> Pooling | None:
        """How it makes a sentence embedding, if that is its task."""

    def describe_export(self, folder: Path, engine: OnnxEngine, /) -> None:
        """Write everything but the graphs, which `engine` runs, and check it against them."""


class Export(NamedTuple):
    """What `to_onnx` wrote."""

    folder: Path
    files: list[str]
    error: float  # the graphs' worst difference from the model, as a share of the largest output


def to_onnx(
    source: Module | Described,
    out: str | os.PathLike[str],
    opset: int = 18,
    *,
    int8: bool = False,
    input_width: int | None = None,
    tolerance: float = 1e-3,
) -> Export:
    """Export a pipeline or a module to `out`, which must be new or empty.

    The graphs take any batch size and length. They are run in ONNX Runtime first, and nothing is left
    behind unless they match the model to within `tolerance` of its largest output. A module that is
    called with a tensor, and not with tokens, needs that tensor's `input_width`, unless its config has it.
    With `int8` the checked graphs are then quantised, and the error is theirs.
    """
    described = source if isinstance(source, Described) and not isinstance(source, Module) else None
    model = source if described is None else described.model
    if not isinstance(model, Module):
        raise InputError(
            f"only a native model or its pipeline can be exported, and this {type(source).__name__} has none"
        )
    if not isinstance(opset, int) or opset not in OPSETS:
        raise InputError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}")
    if input_width is None:
        input_width = getattr(getattr(model, "config", None), "input_width", None)
    _check_call(model, input_width)
    folder = Path(out)
    with staged_folder(folder) as staging:
        traced = min(opset, _UNFUSED) if int8 else opset
        pooling = described.pooling() if described else None
        comparisons = [_write_graphs(model, staging, traced, input_width, pooling)]
        if rules := described and described.generation():
            trace_generation(model, staging / GENERATE, traced, rules)
            comparisons.append(partial(verification.compare_generation, model, staging / GENERATE, rules))
        error = max(verification.verify(compare(), tolerance) for compare in comparisons)
        if int8:
            for path in list(staging.glob("*.onnx")):
                quantise(path, opset)
            error = max(verification.verify(compare(), math.inf) for compare in comparisons)
        if described is None:
            _describe(model, staging)
        else:
            with without_warnings():
                described.describe_export(staging, open_engine(staging))
        files = sorted(path.name for path in staging.iterdir())
    return Export(folder, files, error)


def _check_call(model: Module, input_width: int | None) -> None:
    name, translates = type(model).__name__, isinstance(model, Translates)
    if input_width is not None and (not isinstance(input_width, int) or input_width < 1):
        raise InputError(f"input_width must be a whole number of at least 1, not {input_width!r}")
    if input_width is not None and isinstance(model, Decodes):
        raise InputError(f"a {name} takes tokens, so it has no input_width")
    forward: Any = model
    try:
        inspect.signature(forward).bind(*[None] * (2 if translates else 1))
    except TypeError:
        inputs = "a source and a target" if translates else "one input"
        raise ExportError(f"to be exported, a {name} must be callable with {inputs}") from None


def _write_graphs(
    model: Module, folder: Path, opset: int, input_width: int | None, pooling: Pooling | None
) -> Callable[[], Iterator[verification.Comparison]]:
    if isinstance(model, Translates):
        paths = folder / ENCODER, folder / DECODER
        of_both = tracing.trace_translator(model, *paths, opset)
        return partial(verification.compare_translator, model, paths, of_both)
    path = folder / MODEL
    if isinstance(model, Decodes):
        limits = tracing.trace_language_model(model, path, opset)
        return partial(verification.compare_language_model, model, path, limits)
    limits = tracing.trace_module(model, path, opset, input_width, pooling)
    return partial(verification.compare_module, model, path, limits, input_width)


def _describe(model: Module, folder: Path) -> None:
    description: dict[str, Any] = {"format_version": FORMAT_VERSION, "model_class": type(model).__name__}
    config, labels = getattr(model, "config", None), getattr(model, "labels", None)
    if is_dataclass(config) and not isinstance(config, type):
        description["config"] = asdict(config)
    if isinstance(labels, list):
        description["labels"] = labels
    text = json.dumps(description, indent=2, ensure_ascii=False, default=str)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")
