"""Parquet, through pyarrow."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError


def import_pyarrow(name: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{name} is Parquet, which needs pyarrow: run pip install pyarrow") from None
    return pyarrow


def read(source: Source) -> Table:
    return tabulate(source.name, enumerate(_records(source), 1))


def _records(source: Source) -> Iterator[dict[str, Any]]:
    pyarrow = import_pyarrow(source.name)
    try:
        with source.binary() as data:
            file = pyarrow.parquet.ParquetFile(data)
            tags = _tag_names(file.schema_arrow.metadata or {})
            for batch in file.iter_batches(4096):
                for record in batch.to_pylist():
                    for column, names in tags.items():
                        record[column] = [names.get(tag, tag) for tag in record.get(column) or ()]
                    yield record
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source.name} is not a Parquet file that can be read: {error}") from None


def _tag_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face's datasets store a list of tags as numbers, and their names in the schema."""
    names = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            if isinstance(feature, dict) and "names" in feature.get("feature", {}):
                names[column] = dict(enumerate(feature["feature"]["names"]))
    return names


FORMAT = Format((".parquet", ".pq"), read)
