"""`predict --document` and `embed --passages`, which read whole files and not their lines."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numbaformer.data.documents import read_document, read_documents
from numbaformer.data.sources import Reading
from numbaformer.data.spool import in_blocks
from numbaformer.data.table import Row
from numbaformer.data.writers import write_table
from numbaformer.errors import InputError
from numbaformer.files import write_whole
from numbaformer.notices import first_few

if TYPE_CHECKING:
    from numbaformer.pipeline import Pipeline

log = logging.getLogger(__name__)

_PASSAGES_AT_ONCE = 512


def predict_document(
    pipe: "Pipeline", file: Path | None, reading: Reading, out: Path | None, options: dict[str, Any]
) -> None:
    [result] = pipe.predict_details([read_document(file, reading.encoding)], document=True, **options)
    for notice in result.get("notices", ()):
        log.warning(notice["message"])
    if out is None:
        print(result["prediction"].replace("\r\n", "\n"), end="")
    else:
        write_whole(out, result["prediction"].encode(errors="backslashreplace"))
        log.info(f"Wrote {out}.")


def embed_passages(
    pipe: "Pipeline", files: Sequence[Path], reading: Reading, prefix: str, out: Path | None
) -> None:
    """A record for each passage, with its place, its text and its embedding."""
    records, vectors, unspelled = [], [], dict[str, None]()
    for block in in_blocks(_passages(pipe, files, reading, prefix), _PASSAGES_AT_ONCE):
        found = pipe.embedder.details(pipe.engine, [each["text"] for each in block], (), prefix=prefix)
        for record, result in zip(block, found, strict=True):
            vector = result["prediction"].astype(float).round(7).tolist()
            if "notices" in result:
                unspelled[record["file"]] = None
            if out is None:
                print(json.dumps({**record, "embedding": vector}, ensure_ascii=False))
            else:
                records.append(record)
                vectors.append(vector)
    if unspelled:
        names = first_few(list(unspelled), 5)
        log.warning(
            f"The model's vocabulary cannot spell some passages of {names}, so their vectors mean little."
        )
    if out is not None:
        if not records:
            raise InputError("there is no text to cut into passages")
        rows = [Row(number, list(record.values()), record) for number, record in enumerate(records, 1)]
        write_table(out, None, rows, {"embedding": vectors})
        log.info(f"Wrote {len(rows):,} passages to {out}.")


def _passages(
    pipe: "Pipeline", files: Sequence[Path], reading: Reading, prefix: str
) -> Iterator[dict[str, Any]]:
    for file, row, text in read_documents(files, reading):
        place = {"file": file} if row is None else {"file": file, "row": row}
        for start, end in pipe.passages(text, prefix=prefix):
            yield {**place, "start": start, "end": end, "text": text[start:end]}
