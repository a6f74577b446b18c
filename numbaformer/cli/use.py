"""`numbaformer evaluate`, `quantize` and `export`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from numbaformer.cli.options import (
    READING,
    RUNNING,
    MaxNewTokens,
    ModelFolder,
    Prefix,
    Truncate,
    declared,
    given,
    open_model,
    option,
    taken,
    with_options,
)
from numbaformer.cli.scores import print_scores
from numbaformer.errors import InputError
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.training.settings import Settings, read_toml

NativeModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder that train wrote, or a Hugging Face model.")
]
NewFolder = Annotated[Path, option("DIR", "The folder to write. It must be new or empty.")]


@with_options(declared(SamplingParameters, "beams", "length_penalty"), RUNNING, READING)
def evaluate(
    model: ModelFolder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Data in any form that train takes.")],
    max_new_tokens: MaxNewTokens = None,
    prefix: Prefix = None,
    truncate: Truncate = None,
    label_separator: Annotated[
        str | None, option("TEXT", "What stands between a text's labels. [default: as in training]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Score a model by its task's metrics. All but loss, perplexity and rmse run to 100."""
    pipe = open_model(model, options)
    options |= given(max_new_tokens=max_new_tokens, prefix=prefix, truncate=truncate)
    scores = pipe.evaluate(files, label_separator=label_separator, **options)
    if as_json:
        print(json.dumps(scores, ensure_ascii=False))
    else:
        print_scores(scores)


def quantize(
    model: NativeModel,
    out: NewFolder,
    precision: Annotated[str, typer.Option(metavar="int8|int4", help="The weights' type.")] = "int8",
    valid: Annotated[
        list[Path] | None, option("FILE...", "Score both models on this. [default: none]")
    ] = None,
) -> None:
    """Write a model with small weights, which loads at once and runs on the cpu."""
    from numbaformer import pipeline

    before = pipeline.load(model).evaluate(valid) if valid else {}
    pipe = pipeline.quantize(model, out, precision)
    print(f"Wrote {out}: {sum(file.stat().st_size for file in out.iterdir()) / 1e6:,.1f} MB in {precision}.")
    if valid:
        _compare(valid[0], before, "in float32", pipe.evaluate(valid), f"in {precision}")


@with_options(declared(Settings, "threads"))
def export(
    model: NativeModel,
    out: NewFolder,
    opset: Annotated[
        int, typer.Option(metavar="N", help="The ONNX operator set; 23 has fused operators.")
    ] = 18,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise the weights, and print what that costs.")
    ] = False,
    valid: Annotated[
        list[Path] | None, option("FILE...", "Score both models on this. [default: with --int8, the run's]")
    ] = None,
    kind: Annotated[
        str, typer.Option("--format", metavar="onnx|transformers", help="What to write.")
    ] = "onnx",
    **options: Any,
) -> None:
    """Write a model as ONNX, or for the transformers library.

    An ONNX export is checked in ONNX Runtime.
    """
    from numbaformer import pipeline
    from numbaformer.export import to_onnx

    if kind not in ("onnx", "transformers"):
        raise InputError(f"--format must be onnx or transformers, not {kind!r}")
    if kind == "transformers":
        if int8:
            raise InputError("--int8 is for ONNX, not for --format transformers")
        pipeline.load(model, **options).to_transformers(out)
        print(f"Wrote {out}, which the transformers library loads with from_pretrained.")
        return
    pipe, run = pipeline.load(model, **options), Path(model, "run.toml")
    used = read_toml(run) if run.is_file() and int8 and not valid else {}
    reading, data = taken(used, READING), valid or used.get("valid", [])
    has_data = valid or (data and all(map(os.path.exists, data)))
    before = pipe.evaluate(data, **reading) if has_data else None
    error = to_onnx(pipe, out, opset=opset, int8=int8).error
    if int8:
        print(
            f"Exported to {out}. On random ids, int8 moves the outputs by up to {error:.1%} of the largest."
        )
    else:
        print(f"Exported to {out}. In ONNX Runtime it agrees with the native model.")
    if before is not None:
        after = pipeline.load(out, **options).evaluate(data, **reading)
        _compare(Path(data[0]), before, "natively", after, "exported")
    elif int8:
        print("--valid FILE measures what that costs on your own data.")


def _compare(data: Path, before: dict[str, Any], first: str, after: dict[str, Any], second: str) -> None:
    for name, value in before.items():
        if isinstance(value, float):
            print(f"{name} on {data.name}: {value:.3f} {first}, {after[name]:.3f} {second}")
