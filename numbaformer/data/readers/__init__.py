"""A file a format. Each sets `FORMAT`, and is found here by a file's extension or by its first lines."""

import os
import pkgutil
from functools import cache
from importlib import import_module

from numbaformer.data.readers import delimited
from numbaformer.data.readers.base import Format, Source, suffix
from numbaformer.data.table import Table
from numbaformer.errors import InputError
from numbaformer.files import FilePath

_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".arrow", ".feather", ".pkl", ".docx", ".pdf")


def read_table(source: Source, plain: Format) -> Table:
    """`plain` reads delimited text, and whatever no format claims."""
    if source.suffix in _UNREADABLE:
        raise InputError(
            f"{source.name} is in a format that cannot be read: save it as .xlsx, CSV or Parquet"
        )
    named = [each for each in _formats() if source.suffix in each.suffixes]
    if source.delimiter and not named:
        return plain.read(source)
    for each in named or [each for each in _formats() if each.recognises]:
        if each is not delimited.FORMAT and (each.recognises is None or each.recognises(source)):
            return each.read(source)
    return plain.read(source)


def is_table(path: FilePath) -> bool:
    """Whether the name says that this is not plain text."""
    known = any(suffix(path) in each.suffixes for each in _formats())
    return known or suffix(path) in _UNREADABLE or os.path.isdir(path)


@cache
def _formats() -> list[Format]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [module.FORMAT for module in modules if hasattr(module, "FORMAT")]
