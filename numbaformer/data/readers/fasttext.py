"""fastText's lines: a text, with each label as a word such as `__label__good`."""

import re
from typing import Any

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate

_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?:\s+,)?(?:\s+|$)")


def recognises(source: Source) -> bool:
    return 2 * sum("__label__" in line for line in source.opening) > len(source.opening)


def read(source: Source) -> Table:
    return tabulate(source.name, ((number, _record(line)) for number, line in source.lines()))


def _record(line: str) -> dict[str, Any]:
    labels = _LABEL.findall(line)
    return {"text": _LABEL.sub("", line), "label": labels if len(labels) > 1 else "".join(labels)}


FORMAT = Format((), read, recognises)
