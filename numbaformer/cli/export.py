"""`numbaformer export`."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from numbaformer.cli.options import READING, declared, given, option, taken, with_options
from numbaformer.cli.scores import print_both
from numbaformer.cli.use import NativeModel, NewFolder
from numbaformer.errors import InputError
from numbaformer.training.settings import Settings, read_toml

_LOCAL_HOST = "python -m http.server --bind 127.0.0.1 --directory"
_LARGE_DOWNLOAD = 50e6  # bytes


def _onnx(pipe: Any, out: Path, **options: Any) -> None:
    from numbaformer.export import to_onnx

    to_onnx(pipe, out, **options)
    if precision := next((name for name in ("int8", "int4") if name in options), None):
        print(f"Exported to {out}: {_megabytes(out)} MB in {precision}.")
    else:
        print(f"Exported to {out}. In ONNX Runtime it agrees with the native model.")


def _transformers(pipe: Any, out: Path) -> None:
    pipe.to_transformers(out)
    print(f"Wrote {out}, which the transformers library loads with from_pretrained.")


def _gguf(pipe: Any, out: Path, int8: bool = False) -> None:
    file = pipe.to_gguf(out, int8=int8)
    print(f"Wrote {file}: {_megabytes(out)} MB. In {out}, run it with either of these:")
    for line in (out / "README.md").read_text("utf-8").splitlines()[-3:-1]:
        print(f"  {line}")


def _web(pipe: Any, out: Path, **options: Any) -> None:
    pipe.to_web(out, **options)
    print(f"Wrote {out}, of which a visitor downloads {_megabytes(out)} MB. Any file host can serve it.")
    print(f"To try it, run this and open http://localhost:8000:\n  {_LOCAL_HOST} {shlex.quote(str(out))}")
    if not options.keys() & {"int8", "int4"} and _size(out) > _LARGE_DOWNLOAD:
        print("With --int8 the weights are up to four times smaller, and the results change a little.")


class Format(NamedTuple):
    write: Callable[..., None]
    options: tuple[str, ...] = ()


FORMATS = {
    "onnx": Format(_onnx, ("opset", "int8", "int4", "beams", "valid")),
    "transformers": Format(_transformers),
    "gguf": Format(_gguf, ("int8",)),
    "web": Format(_web, ("int8", "int4", "beams", "name", "runtime")),
}


@with_options(declared(Settings, "threads"))
def export(
    model: NativeModel,
    out: NewFolder,
    kind: Annotated[str, typer.Option("--format", metavar="|".join(FORMATS), help="What to write.")] = "onnx",
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the weights to 8 bits.")] = False,
    int4: Annotated[bool, typer.Option("--int4", help="Quantise them to 4 bits.")] = False,
    beams: Annotated[
        int | None, option("N", "The width of the export's beam search. [default: a checkpoint's, or 1]")
    ] = None,
    opset: Annotated[
        int | None, option("N", "The ONNX operator set; 23 has fused operators. [default: 18; quantised, 21]")
    ] = None,
    valid: Annotated[
        list[Path] | None, option("FILE...", "Score both models on this. [default: if quantised, the run's]")
    ] = None,
    name: Annotated[
        str | None, option("TEXT", "The title of a web page. [default: the model's name]")
    ] = None,
    runtime: Annotated[
        Path | None, option("FOLDER", "Take a web page's JavaScript libraries from here. [default: from npm]")
    ] = None,
    **options: Any,
) -> None:
    """Write a model as ONNX, for transformers, as GGUF for llama.cpp and Ollama, or as a web page.

    An ONNX export is checked in ONNX Runtime.
    """
    from numbaformer import pipeline

    if kind not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {kind!r}")
    write, known = FORMATS[kind]
    own = given(opset=opset, int8=int8 or None, int4=int4 or None, beams=beams, valid=valid or None)
    own |= given(name=name, runtime=runtime)
    if unknown := sorted(own.keys() - set(known)):
        raise InputError(f"--{unknown[0]} is not for --format {kind}")
    own.pop("valid", None)
    if "name" in known:
        own.setdefault("name", Path(model).resolve().name)

    pipe, run = pipeline.load(model, **options), Path(model, "run.toml")
    is_scored = (int8 or int4) and "valid" in known
    used = read_toml(run) if run.is_file() and is_scored and not valid else {}
    reading, data = taken(used, READING) | given(beams=beams), valid or used.get("valid", [])
    has_data = valid or (data and all(map(os.path.exists, data)))
    before = pipe.evaluate(data, **reading) if has_data else None
    write(pipe, out, **own)
    if before is not None:
        after = pipeline.load(out, **options).evaluate(data, **reading)
        print_both(Path(data[0]), before, "natively", after, "exported")
    elif is_scored:
        print("--valid FILE measures what that costs on your own data.")


def _megabytes(folder: Path) -> str:
    return f"{_size(folder) / 1e6:,.1f}"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
