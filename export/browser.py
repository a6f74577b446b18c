"""The graphs of a web export. The page's scripts pool and search, so these hold only the model's passes."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from numbaformer.core.module import Module, Parameter
from numbaformer.core.roles import Decodes, Translates, is_decoder_only
from numbaformer.errors import InputError
from numbaformer.export import tracing, verification
from numbaformer.export.browser_weights import BrowserWeights, stays_quantised
from numbaformer.export.calibration import Plan, calibrate
from numbaformer.export.exporter import TOLERANCE, Described, check_call, checked_opset
from numbaformer.export.runner import Session
from numbaformer.export.storage import save_graphs
from numbaformer.export.tracing import Source, Writer
from numbaformer.export.weights import Weights

# Of weights, once they are loaded. WebAssembly has 4 GB, and the runtime needs a second copy as it starts.
MOST_BYTES = 1_500_000_000


def check_fits_browser(model: Module, int8: bool, int4: bool) -> None:
    """Before any work, and so by the best that quantising could do."""
    checked_opset(None, int8, int4)
    check_call(model, None)
    count = _count(model)
    if (size := count if int8 else 4 * count) > MOST_BYTES:
        raise _too_large(size, suggests_int8=count <= MOST_BYTES)


def write_browser_graphs(described: Described, folder: Path, int8: bool, int4: bool) -> dict[str, Path]:
    """Returns each graph by its role, checked as `to_onnx` checks its own. The weights lie beside them."""
    model, opset = described.model, checked_opset(None, int8, int4)
    parameters = model.parameters()
    paths, compare = _write(folder, described, Source(model, opset, Weights(parameters)))
    verification.verify(compare(), TOLERANCE)
    if int8 or int4:
        bits, rules = 8 if int8 else 4, described.generation()
        writer = Writer(rules, described.float32_engine()) if rules else None
        plans = calibrate(model, bits, described.calibration_ids(), writer, not _is_widened(model))
        if (size := _loaded_bytes(model, plans)) > MOST_BYTES:
            raise _too_large(size, suggests_int8=False)
        paths, compare = _write(
            folder, described, Source(model, opset, BrowserWeights(parameters, bits, plans))
        )
        verification.verify_quantised(compare())
    return paths


def _write(
    folder: Path, described: Described, source: Source
) -> tuple[dict[str, Path], Callable[[], Iterator[verification.Comparison]]]:
    model = source.model
    if isinstance(model, Translates):
        traced = dict(zip(("encoder", "decoder"), tracing.trace_translator(source, None), strict=True))
    elif isinstance(model, Decodes):
        traced = {"model": tracing.trace_next_token(source)}
    elif scope := described.scope():
        traced = {"model": tracing.trace_with_scope(source, scope)}
    else:
        traced = {"model": tracing.trace_module(source, None, None)}
    paths = {role: folder / f"{role}.onnx" for role in traced}
    save_graphs(folder, {paths[role].name: each.graph for role, each in traced.items()}, may_inline=False)

    def opened(role: str) -> Session:
        return verification.open_graph(paths[role], is_brief=type(source.weights) is Weights)

    def compare() -> Iterator[verification.Comparison]:
        if isinstance(model, Translates):
            limits = traced["encoder"].limits, traced["decoder"].limits
            return verification.compare_translator(model, (opened("encoder"), opened("decoder")), limits)
        if isinstance(model, Decodes):
            return verification.compare_next_token(model, opened("model"), traced["model"].limits)
        return verification.compare_module(model, opened("model"), traced["model"].limits, None)

    return paths, compare


def _count(model: Module) -> int:
    return sum(parameter.size for parameter in model.parameters().values())


def _is_widened(model: Module) -> bool:
    """On one token at a time, float32 is faster than int8 and closer, if the browser has room for it."""
    return is_decoder_only(model) and 4 * _count(model) <= MOST_BYTES


def _loaded_bytes(model: Module, plans: Mapping[Parameter, Plan]) -> int:
    """A table that is only looked up stays quantised too."""
    widened = [matrix for matrix, plan in plans.items() if not stays_quantised(plan)]
    return _count(model) + 3 * sum(each.size for each in widened)


def _too_large(size: int, suggests_int8: bool) -> InputError:
    advice = "Try --int8" if suggests_int8 else "Choose a smaller one, or serve it"
    return InputError(
        f"this model is too large for a browser: its weights would take {size / 1e6:,.0f} MB of memory "
        f"there, and the limit is {MOST_BYTES / 1e6:,.0f} MB. {advice}"
    )
