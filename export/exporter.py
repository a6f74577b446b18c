"""From a model to a folder of checked graphs, or to an error and no folder."""

import inspect
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from numbaformer.core.module import Module
from numbaformer.core.roles import Decodes, Translates
from numbaformer.data.patches import Patching
from numbaformer.errors import InputError
from numbaformer.export import pictures, tracing, verification
from numbaformer.export.calibration import calibrate
from numbaformer.export.generation import trace_generation
from numbaformer.export.graph import ExportError
from numbaformer.export.quantise import BLOCKED_OPSET, QuantisedWeights
from numbaformer.export.runner import DECODER, ENCODER, GENERATE, MODEL, OnnxEngine, Session, open_engine
from numbaformer.export.storage import save_graphs
from numbaformer.export.tracing import Source, Writer
from numbaformer.export.weights import Weights
from numbaformer.files import FORMAT_VERSION, staged_folder
from numbaformer.inference.protocol import Engine
from numbaformer.inference.scope import Scope
from numbaformer.inference.search import Generation
from numbaformer.ops.pool import Pooling

OPSETS = range(18, 24)
TOLERANCE = 1e-3

Comparisons = Callable[[], Iterator[verification.Comparison]]


@runtime_checkable
class Described(Protocol):
    """A model with its task and its tokenizer, such as a pipeline."""

    @property
    def model(self) -> Any: ...

    def with_beams(self, beams: int) -> "Described":
        """The same, with beam search of this width as its default."""

    def generation(self) -> Generation | None:
        """How it writes text, if it does."""

    def float32_engine(self) -> Engine:
        """Runs the model natively."""

    def pooling(self) -> Pooling | None:
        """How it makes a sentence embedding, if that is its task."""

    def patching(self) -> Patching | None:
        """How its rows are cut from a picture, if they are."""

    def scope(self) -> Scope | None:
        """Where a classifier's training data lies, if it knows."""

    def calibration_ids(self) -> Sequence[Sequence[int]]:
        """Those of some varied texts, if it reads text."""

    def describe_export(self, folder: Path, engine: OnnxEngine, /) -> Callable[[], None]:
        """Write everything but the graphs, which `engine` runs. Returns a check that needs no engine."""


class Export(NamedTuple):
    """What `to_onnx` wrote."""

    folder: Path
    files: list[str]
    error: float  # the graphs' worst difference from the model, as a share of the largest output


def to_onnx(
    source: Module | Described,
    out: str | os.PathLike[str],
    opset: int | None = None,
    *,
    int8: bool = False,
    int4: bool = False,
    beams: int | None = None,
    input_width: int | None = None,
    tolerance: float = TOLERANCE,
) -> Export:
    """Export a pipeline or a module to `out`, which must be new or empty.

    The graphs take any batch size and length. They are run in ONNX Runtime first, and nothing is left
    behind unless they match the model to within `tolerance` of its largest output. A module that is
    called with a tensor, and not with tokens, needs that tensor's `input_width`, unless its config has it.
    With `int8` or `int4` the checked graphs are then written again, quantised, and the error is theirs.
    `generate.onnx` searches with as many `beams` as `predict` does, unless they are given.
    """
    described = source if isinstance(source, Described) and not isinstance(source, Module) else None
    model = source if described is None else described.model
    if not isinstance(model, Module):
        raise InputError(
            f"only a native model or its pipeline can be exported, and this {type(source).__name__} has none"
        )
    bits = 8 if int8 else 4 if int4 else None
    opset = checked_opset(opset, int8, int4)
    if input_width is None:
        input_width = getattr(getattr(model, "config", None), "input_width", None)
    check_call(model, input_width)
    if beams is not None:
        if described is None:
            raise InputError("beams need a pipeline: a bare model does not say how a text starts and ends")
        described = described.with_beams(beams)
    writer = None
    if described and (rules := described.generation()):
        writer = Writer(rules, described.float32_engine())

    folder, parameters = Path(out), model.parameters()
    with staged_folder(folder) as staging:
        write = partial(_write_graphs, staging, input_width, described, writer)
        comparisons = write(Source(model, opset, Weights(parameters)))
        error = max(verification.verify(compare(), tolerance) for compare in comparisons)
        if bits is not None:
            plans = calibrate(model, bits, described.calibration_ids() if described else [], writer)
            comparisons = write(Source(model, opset, QuantisedWeights(parameters, bits, plans)))
            error = max(verification.verify_quantised(compare()) for compare in comparisons)
        if described is None:
            _describe(model, staging)
        else:
            check = described.describe_export(staging, open_engine(staging, is_brief=bits is None))
            check()
        files = sorted(path.name for path in staging.iterdir())
    return Export(folder, files, error)


def checked_opset(opset: object, int8: bool, int4: bool) -> int:
    if int8 and int4:
        raise InputError("choose int8 or int4, not both")
    if opset is None:
        return BLOCKED_OPSET if int8 or int4 else OPSETS[0]
    if not isinstance(opset, int) or opset not in OPSETS:
        raise InputError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}")
    if int4 and opset < BLOCKED_OPSET:
        raise InputError(f"int4 needs opset {BLOCKED_OPSET} or later, not {opset}")
    return opset


def check_call(model: Module, input_width: int | None) -> None:
    name, translates = type(model).__name__, isinstance(model, Translates)
    if input_width is not None and (not isinstance(input_width, int) or input_width < 1):
        raise InputError(f"input_width must be a whole number of at least 1, not {input_width!r}")
    reads_rows = translates and getattr(getattr(model, "config", None), "input_width", None)
    if input_width is not None and isinstance(model, Decodes) and not reads_rows:
        raise InputError(f"a {name} takes tokens, so it has no input_width")
    forward: Any = model
    try:
        inspect.signature(forward).bind(*[None] * (2 if translates else 1))
    except TypeError:
        inputs = "a source and a target" if translates else "one input"
        raise ExportError(f"to be exported, a {name} must be callable with {inputs}") from None


def _write_graphs(
    folder: Path, input_width: int | None, described: Described | None, writer: Writer | None, source: Source
) -> list[Comparisons]:
    """Returns the ways to compare them with the model."""
    model, graphs = source.model, {}
    comparisons: list[Comparisons] = []
    pooling, patching = (described.pooling(), described.patching()) if described else (None, None)

    def opened(name: str) -> Session:
        return verification.open_graph(folder / name, is_brief=type(source.weights) is Weights)

    if isinstance(model, Translates):
        encoder, decoder = tracing.trace_translator(source, input_width)
        graphs, both = {ENCODER: encoder.graph, DECODER: decoder.graph}, (encoder.limits, decoder.limits)
        comparisons.append(
            lambda: verification.compare_translator(model, (opened(ENCODER), opened(DECODER)), both)
        )
    elif isinstance(model, Decodes):
        graphs[MODEL], limits = tracing.trace_language_model(source)
        comparisons.append(lambda: verification.compare_language_model(model, opened(MODEL), limits))
    elif patching is not None:
        graphs[MODEL] = pictures.trace(source, patching, pooling).graph
        comparisons.append(lambda: pictures.compare(model, opened(MODEL), patching))
    else:
        if described and (scope := described.scope()):
            graphs[MODEL], limits = tracing.trace_with_scope(source, scope)
        else:
            graphs[MODEL], limits = tracing.trace_module(source, input_width, pooling)
        comparisons.append(lambda: verification.compare_module(model, opened(MODEL), limits, input_width))
    if writer is not None:
        graphs[GENERATE] = trace_generation(source, writer.rules)
        comparisons.append(lambda: verification.compare_generation(model, opened(GENERATE), writer))
    save_graphs(folder, graphs)
    return comparisons


def _describe(model: Module, folder: Path) -> None:
    description: dict[str, Any] = {"format_version": FORMAT_VERSION, "model_class": type(model).__name__}
    config, labels = getattr(model, "config", None), getattr(model, "labels", None)
    if is_dataclass(config) and not isinstance(config, type):
        description["config"] = asdict(config)
    if isinstance(labels, list):
        description["labels"] = labels
    text = json.dumps(description, indent=2, ensure_ascii=False, default=str)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")
