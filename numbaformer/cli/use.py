"""`numbaformer evaluate` and `quantize`."""

import json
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
    read_structure,
    taken,
    with_options,
)
from numbaformer.cli.plot import check_picture, save_picture
from numbaformer.cli.scores import print_both, print_scores, print_side_by_side
from numbaformer.errors import InputError
from numbaformer.inference.label_options import LabelOptions
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.speech_options import SpeechOptions
from numbaformer.inference.structured_options import StructuredOptions

NativeModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder that train wrote, or a Hugging Face model.")
]
NewFolder = Annotated[Path, option("DIR", "The folder to write. It must be new or empty.")]
_SPEECH = declared(SpeechOptions, "language", "prompt", "to_english")


@with_options(
    declared(SamplingParameters, "beams", "length_penalty", "temperature"),
    declared(LabelOptions),
    declared(StructuredOptions),
    _SPEECH,
    RUNNING,
    READING,
)
def evaluate(
    model: ModelFolder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Data in any form that train takes.")],
    against: Annotated[
        list[str] | None,
        option("MODEL", "Score this model too, on the same rows. It may be repeated. [default: none]"),
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    prefix: Prefix = None,
    truncate: Truncate = None,
    label_separator: Annotated[
        str | None, option("TEXT", "What stands between a text's labels. [default: as in training]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    mistakes: Annotated[
        Path | None, option("PNG", "Draw the pictures that it gets most wrong. [default: list them]")
    ] = None,
    **options: Any,
) -> None:
    """Score a model by its task's metrics. All but loss, perplexity and rmse run to 100."""
    if mistakes and against:
        raise InputError("--mistakes draws those of one model, so it cannot go with --against")
    if mistakes:
        check_picture(mistakes, "--mistakes")
    read_structure(options)
    running = taken(options, RUNNING)
    options |= given(max_new_tokens=max_new_tokens, prefix=prefix, truncate=truncate)
    options |= given(label_separator=label_separator)
    if against:
        _compare([model, *against], files, running, options, as_json)
        return
    pipe = open_model(model, running)
    if mistakes and not pipe.task.patching:
        raise InputError("--mistakes draws pictures, which this model does not read")
    scores = pipe.evaluate(files, **options)
    if as_json:
        print(json.dumps(scores, ensure_ascii=False))
    else:
        print_scores(scores)
    if mistakes:
        from numbaformer import plots

        save_picture(plots.mistakes(scores), mistakes)


def _compare(
    names: list[str], files: list[Path], running: dict[str, Any], options: dict[str, Any], as_json: bool
) -> None:
    from numbaformer.pipeline.comparison import compare, in_words

    if len(set(names)) < len(names):
        raise InputError("a model is named twice: --against takes other models")
    pipes = (open_model(name, dict(running)) for name in names)  # one at a time, to save memory
    scores = dict(zip(names, compare(pipes, files, **options), strict=True))
    if as_json:
        print(json.dumps(scores, ensure_ascii=False))
        return
    print_side_by_side(scores)
    for name, own in scores.items():
        if "difference" in own:
            print(f"{name} against {names[0]}: {in_words(own['difference'])}")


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
        print_both(valid[0], before, "in float32", pipe.evaluate(valid), f"in {precision}")
