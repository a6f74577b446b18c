"""`numbaformer predict`, `evaluate` and `export`: what is done with a trained model."""

import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from numbaformer.cli.options import (
    Beams,
    Columns,
    Device,
    Encoding,
    Header,
    LengthPenalty,
    MaxNewTokens,
    ModelFolder,
    Precision,
    Threads,
    given,
    option,
)
from numbaformer.errors import InputError
from numbaformer.text.columns import Selection, select
from numbaformer.text.lines import decode, read_lines, split_lines, unpack
from numbaformer.text.tables import TABLE_SUFFIXES, Row, read_table, suffix, write_table

log = logging.getLogger(__name__)


def predict(
    model: ModelFolder,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="One text a line. [default: standard input]")
    ] = None,
    beams: Beams = None,
    length_penalty: LengthPenalty = None,
    max_new_tokens: MaxNewTokens = None,
    min_new_tokens: Annotated[int | None, option("N", "The fewest tokens to write.")] = None,
    temperature: Annotated[float | None, option("X", "Sample, if above 0. [default: 0]")] = None,
    top_k: Annotated[int | None, option("N", "Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, option("X", "Sample among the likeliest that make up this share.")] = None,
    seed: Annotated[int | None, option("N", "Fixes the samples. [default: 0]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
    out: Annotated[
        Path | None, option("TABLE", "Write the rows, with predictions, as .csv, .tsv, .jsonl or .xlsx.")
    ] = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    columns: Annotated[str | None, option("A", "FILE is a table, and this is the column to read.")] = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Translate: exactly one line out for each line in."""
    from numbaformer import pipeline

    if out is not None:
        _check_destination(out, as_json)
    options = given(beams=beams, length_penalty=length_penalty, temperature=temperature, seed=seed)
    options |= given(max_new_tokens=max_new_tokens, min_new_tokens=min_new_tokens, top_k=top_k, top_p=top_p)
    pipe = pipeline.load(model, **given(device=device, precision=precision, threads=threads))
    for names, rows, values in _inputs(file, out is not None, columns, header, encoding):
        texts = [text for [text] in values]
        found = pipe.predict_with_confidence(texts, **options)
        if out is not None:
            cells = [[*row.cells, text, round(p, 4)] for row, (text, p) in zip(rows, found, strict=True)]
            write_table(out, [*names, "prediction", "confidence"], cells)
            log.info(f"Wrote {len(cells):,} rows to {out}.")
            return
        for source, (text, confidence) in zip(texts, found, strict=True):
            record = {"input": source, "prediction": text, "confidence": round(confidence, 4)}
            print(_one_line(json.dumps(record, ensure_ascii=False) if as_json else text))
        sys.stdout.flush()


def evaluate(
    model: ModelFolder,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Two line-aligned files, or one table.")
    ],
    beams: Beams = None,
    length_penalty: LengthPenalty = None,
    max_new_tokens: MaxNewTokens = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    columns: Columns = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Score a model against reference translations: BLEU and chrF, from 0 to 100."""
    from numbaformer import pipeline

    pipe = pipeline.load(model, **given(device=device, precision=precision, threads=threads))
    options = given(beams=beams, length_penalty=length_penalty, max_new_tokens=max_new_tokens)
    scores = pipe.evaluate(files, columns=columns, header=header, encoding=encoding, **options)
    if as_json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        print(f"{name:<10} {value:.2f}" if isinstance(value, float) else f"{name:<10} {value}")


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that train wrote.")],
    out: Annotated[Path, option("DIR", "The folder for the graphs. It must not hold a model already.")],
    opset: Annotated[int, typer.Option(metavar="N", help="The ONNX operator set.")] = 18,
) -> None:
    """Write a model as ONNX, and check it in ONNX Runtime."""
    from numbaformer import pipeline
    from numbaformer.export import to_onnx

    to_onnx(pipeline.load(model), out, opset=opset)
    print(f"Exported to {out}. In ONNX Runtime it agrees with the native model.")


def _check_destination(out: Path, as_json: bool) -> None:
    if as_json:
        raise InputError("give --json or --out, not both; --out can name a .jsonl file")
    if suffix(out) not in TABLE_SUFFIXES:
        raise InputError(f"--out must end in .csv, .tsv, .jsonl or .xlsx. For plain lines, use > {out}")
    if out.exists():
        raise InputError(f"{out} exists already: choose another name")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent}")


def _inputs(
    file: Path | None, to_table: bool, columns: str | None, header: bool | None, encoding: str | None
) -> Iterable[Selection]:
    """The texts to translate: all at once, or a line at a time as they are typed."""
    if file is None or str(file) == "-":
        if columns is not None:
            raise InputError("--columns needs a FILE, not standard input")
        if sys.stdin.isatty() and not to_table:
            log.info("Type a sentence and press Enter. Ctrl-C stops.")
            return (_as_rows([line.rstrip("\n")]) for line in sys.stdin)
        lines = split_lines(decode(unpack(sys.stdin.buffer.read(), "the input"), "the input", encoding))
    elif columns is not None or suffix(file) == ".xlsx" or (to_table and suffix(file) in TABLE_SUFFIXES):
        return [select(read_table(file, encoding), 1, columns, header)]
    else:
        if suffix(file) in TABLE_SUFFIXES:
            log.warning(f"Each whole line of {file} is one text. To read it as a table, give --columns.")
        lines = read_lines(file, encoding)
    return [_as_rows(lines[1:] if header else lines)]


def _as_rows(lines: list[str]) -> Selection:
    rows = [Row(number, [line]) for number, line in enumerate(lines, 1)]
    return Selection(["input"], rows, [row.cells for row in rows])


def _one_line(text: str) -> str:
    """Escape, as JSON would, whatever some reader takes for the end of a line."""
    return text.translate({ord(c): json.dumps(c)[1:-1] for c in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"})
