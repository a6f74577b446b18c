"""`numbaformer predict` and `embed`: one line out for each line in."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numbaformer.cli.options import (
    RUNNING,
    MaxNewTokens,
    ModelFolder,
    Prefix,
    TemplateVariables,
    Truncate,
    declared,
    given,
    open_model,
    option,
    parse_variables,
    read_structure,
    switch,
    taken,
    with_options,
)
from numbaformer.cli.task_options import TASK_OPTIONS
from numbaformer.errors import InputError
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.notices import warn_of
from numbaformer.training.settings import Settings

if TYPE_CHECKING:
    from numbaformer.data.sources import Reading
    from numbaformer.data.table import Row
    from numbaformer.pipeline import Pipeline
    from numbaformer.tasks.base import Engine, Prediction, Task
    from numbaformer.tasks.common.files import EmbedsFiles, FileTask

log = logging.getLogger(__name__)

_ESCAPES = {ord(c): json.dumps(c)[1:-1] for c in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}
_TYPED_TABLES = ".jsonl", ".json", ".parquet"  # whose cells can hold a vector
_MARKDOWN = ".md", ".markdown"
_NUMBERS_AT_ONCE = 1 << 20  # of --json, which has a probability for every label

InputFiles = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE",
        help="One text a line, or a table. For pictures or sound: files, folders, or a table of their paths. "
        "[default: standard input]",
    ),
]
InputColumns = Annotated[
    str | None, option("A[,B]", "FILE is a table; read this column, or this pair. [default: detected]")
]
_READING = declared(Settings, "header", "encoding", "delimiter")


@with_options(declared(SamplingParameters), TASK_OPTIONS, RUNNING, _READING)
def predict(
    model: ModelFolder,
    files: InputFiles = None,
    max_new_tokens: MaxNewTokens = None,
    chat: Annotated[
        bool | None, switch("--chat/--no-chat", "Put each line in the model's chat template. [default: off]")
    ] = None,
    split: Annotated[
        bool | None,
        switch(
            "--split/--no-split", "Translate a line's sentences one by one. [default: as the model learned]"
        ),
    ] = None,
    document: Annotated[
        bool | None,
        switch(
            "--document/--no-document",
            "Translate FILE as a whole, and keep its paragraphs, lists and code. [default: for Markdown]",
        ),
    ] = None,
    truncate: Truncate = None,
    template_variables: TemplateVariables = None,
    prefix: Prefix = None,
    stop: Annotated[
        list[str] | None,
        option(
            "TEXT", r"End a continuation before this; \n is a line break. Repeat it for more. [default: none]"
        ),
    ] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print a continuation as it is written.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
    out: Annotated[
        Path | None,
        option(
            "TABLE",
            "Write the rows, with predictions, as .csv, .tsv, .xlsx, .jsonl, .json or .parquet; or a file of "
            "the task's own, such as .srt. [default: print]",
        ),
    ] = None,
    columns: InputColumns = None,
    **options: Any,
) -> None:
    """Translate, classify, score, tag, continue or fill in: exactly one line out for each line in."""
    from numbaformer.data import writers
    from numbaformer.data.inputs import read_inputs
    from numbaformer.data.sources import Reading
    from numbaformer.kernels.announcing import uninterrupted
    from numbaformer.tasks.common.files import FileTask

    if out is not None:
        _check_destination(out, "--json" if as_json else None)
    if stream and (as_json or out):
        raise InputError("--stream prints plain text, so it goes with neither --json nor --out")
    variables = parse_variables(template_variables)
    read_structure(options)
    pipe = open_model(model, options)
    task, engine = pipe.task_for(options), pipe.engine
    reading = Reading(columns, **taken(options, _READING), remembered=task.columns)
    options = given(max_new_tokens=max_new_tokens, chat=chat, split=split, prefix=prefix, **options)
    options |= given(truncate=truncate, template_variables=variables)
    if stop:
        options["stop"] = [text.replace(r"\n", "\n") for text in stop]
    is_markdown = any(file.suffix.lower() in _MARKDOWN for file in files or ())
    is_plain_output = not (as_json or stream or columns or (out and out.suffix.lower() in writers.SUFFIXES))
    if document or (document is None and is_markdown and is_plain_output and task.takes_documents):
        from numbaformer.cli.documents import predict_document

        if not is_plain_output:
            raise InputError(
                "--document writes a document, so it takes no --json, --stream, --columns or table"
            )
        predict_document(pipe, _only(files), reading, out, options)
        return
    if isinstance(task, FileTask):
        if stream:
            raise InputError(f"only a language model streams, and this model's task is {task.name}")
        _predict_files(task, engine, files or [], reading, out, as_json, options)
        return
    if out is not None:
        _check_suffix(out, writers.SUFFIXES)
    file = _only(files)
    for names, rows, cells in read_inputs(file, task.inputs, reading, whole=out is not None):
        lines = [row.number for row in rows]
        texts = task.checked(cells)
        if out is None:
            _name_files(file, rows)
        if stream:
            for line, text in zip(lines, texts, strict=True):
                for piece in uninterrupted(task.stream(engine, text, line, **options)):
                    print(piece if sys.stdout.isatty() else _one_line(piece), end="", flush=True)
                print(flush=True)
        elif as_json:
            at_once = max(1, _NUMBERS_AT_ONCE // max(1, len(task.label_names)))
            for first in range(0, len(texts), at_once):
                part = slice(first, first + at_once)
                found = task.predict(engine, texts[part], lines[part], **options)
                warn_of(found, lines[part])
                for text, each in zip(cells[part], found, strict=True):
                    print(_one_line(_text({"input": text, **_rounded(each)})))
        else:
            found = _rounded(task.predict_briefly(engine, texts, lines, **options))
            warn_of(found, lines)
            if out is None:
                print("".join(f"{_one_line(_text(each['prediction']))}\n" for each in found), end="")
            else:
                _write_table(out, names, rows, task, found)
        sys.stdout.flush()


def _predict_files(
    task: "FileTask",
    engine: "Engine",
    files: Sequence[Path],
    reading: "Reading",
    out: Path | None,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    """One result for each picture or recording, printed as soon as it is known."""
    from numbaformer.data import writers
    from numbaformer.data.media import read_files
    from numbaformer.files import write_whole

    own_format = None if out is None else task.out_formats.get(out.suffix.lower())
    if out is not None and own_format is None:
        _check_suffix(out, writers.SUFFIXES, *task.out_formats)
    names, rows, paths = read_files(files, task.media, reading)
    if out is not None and own_format and own_format.holds_one and len(paths) != 1:
        raise InputError(f"{out} has room for one {task.media.noun}, not {len(paths):,}: write a .csv table")

    lines = [row.number for row in rows]
    briefly = not (as_json or own_format)
    found = _past_failures(task.predict_files(engine, paths, lines, briefly, **options), paths, lines)
    if out is None:
        is_listed = any(path.is_dir() for path in files) and not as_json
        for line, each in zip(lines, found, strict=True):
            if is_listed:
                log.info(f"Row {line} is {_one_line(each['input'])}")
            print(_one_line(_text(each if as_json else each["prediction"])), flush=True)
    elif own_format:
        write_whole(out, own_format.render(list(found)).encode(errors="backslashreplace"))
        log.info(f"Wrote {out}.")
    else:
        briefs = [{name: each.get(name) for name in task.out_columns} for each in found]
        _write_table(out, names, rows, task, briefs)


def _past_failures(
    results: Iterable["Prediction | InputError"], paths: Sequence[str], lines: Sequence[int]
) -> Iterator["Prediction"]:
    """A file that cannot be read keeps its place, with no prediction. If none can be, that is an error."""
    failures = 0
    for result, path, line in zip(results, paths, lines, strict=True):
        if not isinstance(result, InputError):
            warn_of([result], [line])
            yield {"input": path, **_rounded(result)}
            continue
        if (failures := failures + 1) == len(paths):
            raise result
        log.warning(f"Row {line} has no result: {result}.")
        yield {"input": path, "prediction": None, "error": str(result)}


def _write_table(
    out: Path, names: list[str] | None, rows: Sequence["Row"], task: "Task", found: Sequence["Prediction"]
) -> None:
    from numbaformer.data.writers import write_table

    added = {name: [_cell(each.get(name)) for each in found] for name in task.out_columns}
    write_table(out, names, rows, added)
    log.info(f"Wrote {len(rows):,} rows to {out}.")


@with_options(RUNNING, _READING)
def embed(
    model: ModelFolder,
    files: InputFiles = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Give an embedding for each token.")] = False,
    passages: Annotated[
        bool,
        typer.Option("--passages", help="Cut whole files, or a folder's, into passages, and embed each."),
    ] = False,
    prompt: Annotated[
        str | None, option("NAME", "One of the model's prompts, such as query. [default: the model's]")
    ] = None,
    prefix: Annotated[str | None, option("TEXT", "Put this before each text. [default: none]")] = None,
    out: Annotated[
        Path | None,
        option("FILE", "Write an .npy array, or a .jsonl, .json or .parquet table. [default: print]"),
    ] = None,
    columns: InputColumns = None,
    **options: Any,
) -> None:
    """Print each line's sentence embedding, as a JSON array."""
    import numpy as np

    from numbaformer.data import writers
    from numbaformer.data.inputs import TEXTS, read_inputs
    from numbaformer.data.sources import Reading
    from numbaformer.files import whole_file
    from numbaformer.tasks.common.files import EmbedsFiles

    is_table = out is not None and out.suffix.lower() != ".npy"
    if passages and (per_token or (out is not None and not is_table)):
        raise InputError(
            "--passages gives a table, with each one's place: it takes no --per-token and no .npy"
        )
    if out is not None:
        _check_destination(out, "--per-token" if per_token else None)
        _check_suffix(out, (".npy", *_TYPED_TABLES))
    pipe = open_model(model, options)
    is_usual_prefix, prefix = prompt is None and prefix is None, pipe.embedder.prefix(prompt, prefix)
    reading, blocks = Reading(columns, **options, remembered=pipe.task.columns), []
    if passages and not pipe.task.reads_text:
        raise InputError("--passages cuts up texts, which this model does not read")
    if passages:
        from numbaformer.cli.documents import embed_passages

        prefix = pipe.embedder.document_prefix if is_usual_prefix else prefix
        embed_passages(pipe, files or [], reading, prefix, out)
        return
    if isinstance(pipe.embedder, EmbedsFiles):
        _embed_files(pipe, pipe.embedder, files or [], reading, per_token, out)
        return
    file = _only(files)
    for names, rows, texts in read_inputs(file, TEXTS[1,], reading, whole=is_table):
        lines = [row.number for row in rows]
        found = pipe.embedder.details(pipe.engine, texts, lines, per_token, prefix)
        warn_of(found, lines)
        vectors = [each["prediction"] for each in found]
        if out is None or is_table:
            vectors = [each.astype(float).round(7).tolist() for each in vectors]
        if out is not None and is_table:
            writers.write_table(out, names, rows, {"embedding": vectors})
            log.info(f"Wrote {len(rows):,} rows to {out}.")
            return
        _name_files(file, rows)
        if out is None:
            print("".join(f"{json.dumps(each)}\n" for each in vectors), end="", flush=True)
        else:
            blocks.append(np.stack(vectors))
    if out is not None:
        array = np.concatenate(blocks or [pipe.embed([])])
        with whole_file(out) as destination:
            np.save(destination, array)
        log.info(f"Wrote {len(array):,} embeddings to {out}.")


def _embed_files(
    pipe: "Pipeline",
    embedder: "EmbedsFiles",
    files: Sequence[Path],
    reading: "Reading",
    per_token: bool,
    out: Path | None,
) -> None:
    """A file that cannot be read gets null, or in an array a row of NaN."""
    import numpy as np

    from numbaformer.data.media import read_files
    from numbaformer.data.writers import write_table
    from numbaformer.files import whole_file

    def listed(vector: Any) -> Any:
        return None if vector is None else vector.astype(float).round(7).tolist()

    names, rows, paths = read_files(files, embedder.media, reading)
    lines = [row.number for row in rows]
    found = _past_failures(embedder.embed_files(pipe.engine, paths, per_token), paths, lines)
    if any(path.is_dir() for path in files) and (out is None or out.suffix.lower() == ".npy"):
        for line, path in zip(lines, paths, strict=True):
            log.info(f"Row {line} is {_one_line(path)}")
    if out is None:
        for each in found:
            print(json.dumps(listed(each["prediction"])), flush=True)
        return
    vectors = [each["prediction"] for each in found]
    if out.suffix.lower() == ".npy":
        width = next((len(each) for each in vectors if each is not None), None) or pipe.embed([]).shape[1]
        array = np.full((len(vectors), width), np.nan, np.float32)
        for row, vector in enumerate(vectors):
            if vector is not None:
                array[row] = vector
        with whole_file(out) as destination:
            np.save(destination, array)
    else:
        write_table(out, names, rows, {"embedding": list(map(listed, vectors))})
    log.info(f"Wrote {len(vectors):,} embeddings to {out}.")


def _only(files: Sequence[Path] | None) -> Path | None:
    if files and len(files) > 1:
        raise InputError(f"give one FILE, not {len(files)}: this model reads the texts in it, one a line")
    return files[0] if files else None


def _name_files(folder: Path | None, rows: Sequence[Any]) -> None:
    """Bare results would not show which of a folder's files each is for."""
    if folder is not None and folder.is_dir():
        for row in rows:
            log.info(f"Row {row.number} is {_one_line(row.stored['id'])}")


def _check_destination(out: Path, rival: str | None) -> None:
    from numbaformer.data.writers import check_writable

    if rival:
        raise InputError(f"give {rival} or --out, not both")
    if out.exists():
        raise InputError(f"{out} exists already: choose another name")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent}")
    check_writable(out)


def _check_suffix(out: Path, suffixes: Sequence[str], *others: str) -> None:
    """The `others` are a task's own, which the message offers too."""
    name = out.name.lower()
    if ".npy" not in suffixes:  # only `predict` compresses its table
        name = name.removesuffix(".gz")
    if not name.endswith(tuple(suffixes)):
        offered = " or ".join(dict.fromkeys([*others, *suffixes[:6]]))
        raise InputError(f"--out must end in {offered}. For plain lines, use > {out}")


def _rounded(value: Any) -> Any:
    """To six places, but for a predicted score, whose scale may be anything."""
    if isinstance(value, dict):
        return {
            name: part if name == "prediction" and isinstance(part, float) else _rounded(part)
            for name, part in value.items()
        }
    if isinstance(value, list):
        return [_rounded(part) for part in value]
    return round(value, 6) if isinstance(value, float) else value


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> Any:
    """A number stays one."""
    return _text(value) if isinstance(value, list | dict) else value


def _one_line(text: str) -> str:
    """Escape, as JSON would, whatever some reader takes for the end of a line."""
    return text.translate(_ESCAPES)
