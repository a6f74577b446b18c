"""Numbers as people type them, with a decimal point or a decimal comma, and perhaps in groups of three."""

import re
from collections.abc import Iterable

from numbaformer.data.table import CellError

PLAIN = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[., '])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_AS_ASCII = str.maketrans("－−．，\u00a0\u202f’", "--.,  '")  # Python reads full-width digits itself
_LARGEST = 1e30


def is_number(cell: str) -> bool:
    text = cell.translate(_AS_ASCII)
    return bool(PLAIN.fullmatch(text) or _GROUPED.fullmatch(text))


class Notation:
    """Whether `1,250` is more than a thousand is told by the other cells of its column."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._grouping, self._has_decimal_commas = set[str](), False
        for cell in cells:
            text = cell.strip().translate(_AS_ASCII)
            plain, grouped = PLAIN.fullmatch(text), _GROUPED.fullmatch(text)
            if grouped and not plain:
                self._grouping.add(grouped["mark"])
            elif plain and not grouped and "," in text:
                self._has_decimal_commas = True

    def read(self, cell: str) -> float:
        text = cell.translate(_AS_ASCII)
        if grouped := _GROUPED.fullmatch(text):
            mark = grouped["mark"]
            if mark in self._grouping or not PLAIN.fullmatch(text):
                text = text.replace(mark, "")
            elif (mark == ",") != (self._has_decimal_commas or "." in self._grouping):
                raise CellError(f"the score {cell}, whose {mark!r} may mark thousands or decimals")
        if not PLAIN.fullmatch(text) or abs(number := float(text.replace(",", "."))) > _LARGEST:
            raise CellError(f"the score {cell!r:.60}, which is not a number within ±{_LARGEST:g}")
        return number
