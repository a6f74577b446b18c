"""`numbaformer predict` and `embed`: one line out for each line in."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import typer

from numbaformer.cli.options import (
    Beams,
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
from numbaformer.text.lines import open_file
from numbaformer.text.stream import stream_lines
from numbaformer.text.tables import TABLE_SUFFIXES, Row, read_table, suffix, write_table

log = logging.getLogger(__name__)

InputFile = Annotated[
    Path | None, typer.Argument(metavar="FILE", help="One text a line. [default: standard input]")
]
InputColumns = Annotated[
    str | None, option("A[,B]", "FILE is a table; read this column, or this pair. [default: lines]")
]


def predict(
    model: ModelFolder,
    file: InputFile = None,
    beams: Beams = None,
    length_penalty: LengthPenalty = None,
    max_new_tokens: MaxNewTokens = None,
    min_new_tokens: Annotated[int | None, option("N", "The fewest tokens to write. [default: 0]")] = None,
    temperature: Annotated[float | None, option("X", "Sample, if above 0. [default: 0]")] = None,
    top_k: Annotated[int | None, option("N", "Sample among the N likeliest tokens. [default: all]")] = None,
    top_p: Annotated[
        float | None, option("X", "Sample among the likeliest that make up this share. [default: 1]")
    ] = None,
    seed: Annotated[int | None, option("N", "Fixes the samples. [default: 0]")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each line in the model's chat template.")] = False,
    stream: Annotated[bool, typer.Option("--stream", help="Print a continuation as it is written.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
    out: Annotated[
        Path | None,
        option("TABLE", "Write the rows, with predictions, as .csv, .tsv, .jsonl or .xlsx. [default: print]"),
    ] = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    columns: InputColumns = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Translate, classify, tag, continue or fill in: exactly one line out for each line in."""
    from numbaformer import pipeline

    if out is not None:
        _check_destination(out, TABLE_SUFFIXES, "--json" if as_json else None)
    if stream and (as_json or out):
        raise InputError("--stream prints plain text, so it goes with neither --json nor --out")
    options = given(
        beams=beams, length_penalty=length_penalty, temperature=temperature, seed=seed, chat=chat or None
    )
    options |= given(max_new_tokens=max_new_tokens, min_new_tokens=min_new_tokens, top_k=top_k, top_p=top_p)
    pipe = pipeline.load(model, **given(device=device, precision=precision, threads=threads))
    for names, rows, values in _inputs(
        file, out is not None, pipe.task.texts_at_once, columns, header, encoding
    ):
        texts: list[Any] = [cells[0] if len(cells) == 1 else tuple(cells) for cells in values]
        if stream:
            for line, text in enumerate(texts, rows[0].number):
                for piece in pipe.task.stream(pipe.engine, text, line, **options):
                    print(piece if sys.stdout.isatty() else _one_line(piece), end="", flush=True)
                print(flush=True)
            continue
        found = [
            _rounded(each)
            for each in pipe.task.predict(pipe.engine, texts, rows[0].number if rows else 1, **options)
        ]
        if out is not None:
            cells = [
                [*row.cells, _text(each["prediction"]), each["confidence"]]
                for row, each in zip(rows, found, strict=True)
            ]
            write_table(out, _distinct([*names, "prediction", "confidence"]), cells)
            log.info(f"Wrote {len(cells):,} rows to {out}.")
            return
        for source, each in zip(texts, found, strict=True):
            print(_one_line(_text({"input": source, **each} if as_json else each["prediction"])))
        sys.stdout.flush()


def embed(
    model: ModelFolder,
    file: InputFile = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Give a vector for each token.")] = False,
    out: Annotated[
        Path | None, option("NPY", "Write one NumPy array, with a row for each text. [default: print]")
    ] = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    columns: InputColumns = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Print an encoder's vector for each line, as a JSON array."""
    import numpy as np

    from numbaformer import pipeline
    from numbaformer.tasks.embed import Embed

    if out is not None:
        _check_destination(out, (".npy",), "--per-token" if per_token else None)
    pipe = pipeline.load(model, **given(device=device, precision=precision, threads=threads))
    for selection in _inputs(file, out is not None, (1,), columns, header, encoding):
        texts = [text for [text] in selection.values]
        if out is not None:
            with out.open("xb") as destination:
                np.save(destination, pipe.embed(texts))
            log.info(f"Wrote {len(texts):,} vectors to {out}.")
            return
        for vectors in Embed.of(pipe.task).vectors(pipe.engine, texts, per_token, selection.rows[0].number):
            print(json.dumps(vectors.astype(float).round(7).tolist()), flush=True)


def _check_destination(out: Path, suffixes: Sequence[str], rival: str | None) -> None:
    if rival:
        raise InputError(f"give {rival} or --out, not both")
    if suffix(out) not in suffixes:
        raise InputError(f"--out must end in {' or '.join(suffixes[:4])}. For plain lines, use > {out}")
    if out.exists():
        raise InputError(f"{out} exists already: choose another name")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent}")


def _inputs(
    file: Path | None,
    to_table: bool,
    counts: Sequence[int],
    columns: str | None,
    header: bool | None,
    encoding: str | None,
) -> Iterable[Selection]:
    """Lines come a block at a time, or as they are typed. A table comes whole, `counts` texts to a row."""
    source: Any
    if file is None or str(file) == "-":
        if columns is not None:
            raise InputError("--columns needs a FILE, not standard input")
        if sys.stdin.isatty():
            log.info("Type a text and press Enter. Ctrl-C stops.")
        source, name = nullcontext(sys.stdin.buffer), "the input"
    elif columns is not None or suffix(file) == ".xlsx" or (to_table and suffix(file) in TABLE_SUFFIXES):
        asked = 0 if columns is None else columns.count(",") + 1
        yield select(read_table(file, encoding), asked if asked in counts else counts[0], columns, header)
        return
    else:
        if suffix(file) in TABLE_SUFFIXES:
            log.warning(f"Each whole line of {file} is one text. To read it as a table, give --columns.")
        source, name = open_file(file), str(file)
    with source as opened:
        blocks, done = stream_lines(opened, name, encoding), 0
        for lines in [list(chain.from_iterable(blocks))] if to_table else blocks:
            rows = [
                Row(number, [line]) for number, line in enumerate(lines, done + 1) if number > bool(header)
            ]
            done += len(lines)
            if rows or to_table:
                yield Selection(["input"], rows, [row.cells for row in rows])


def _distinct(names: Sequence[str]) -> list[str]:
    """A name that is taken gets a number, so that no column hides another."""
    found: list[str] = []
    for name in names:
        candidates = chain([name], (f"{name} {number}" for number in count(2)))
        found.append(name and next(each for each in candidates if each not in found))
    return found


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_rounded(part) for part in value]
    return round(value, 6) if isinstance(value, float) else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _one_line(text: str) -> str:
    """Escape, as JSON would, whatever some reader takes for the end of a line."""
    return text.translate({ord(c): json.dumps(c)[1:-1] for c in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"})
