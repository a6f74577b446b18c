"""What a task declares to the resolver: the roles of its columns, their shapes, and other tools' layouts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numbaformer.data import names
from numbaformer.data.columns import Column, as_turns
from numbaformer.data.doubts import Doubt
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import ToolLayout
from numbaformer.data.table import Cell, CellError, cell_text


def as_text(cell: Cell) -> str:
    """A list of one text is that text."""
    if isinstance(cell, str):
        return cell.strip()
    if as_turns(cell):
        raise CellError("a conversation", ", not a text. The task chat learns from conversations")
    if not isinstance(cell, list) or len(cell) > 1 or not all(isinstance(item, str) for item in cell):
        raise CellError(f"{cell_text(cell):.60}", ", which is not one text")
    return "".join(cell).strip()


def as_json(cell: Cell) -> str:
    """An object, or a list that is not of texts, is written as JSON."""
    is_of_texts = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
    return as_text(cell) if isinstance(cell, str) or is_of_texts or as_turns(cell) else cell_text(cell)


def as_texts(cell: Cell) -> list[str]:
    """Each item of a list is a text."""
    items = as_list(cell)
    if items is None or (isinstance(cell, str) and not all(isinstance(item, str) for item in items)):
        items = [cell]
    texts = [as_text(item) for item in items if item is not None]
    return list(filter(None, texts))


def never(_: Column) -> bool:
    return False


class Role(NamedTuple):
    """What a column is for. It is found by its name, or else by its cells, or else as what is left."""

    name: str
    called: Sequence[str]  # patterns, the best first
    read: Callable[[Cell], Any] = as_text
    find: Callable[[list[Column]], list[Column]] | None = None  # those whose cells suit it
    suits: Callable[[Column], bool] = lambda _: True  # whether a column may have it for being left
    takes_many: bool = False  # whether it reads a list of columns
    takes_objects: bool = False  # whole, where other roles look at the fields inside them


class Shape(NamedTuple):
    """The roles of one kind of example, in the order of `--columns`."""

    roles: Sequence[Role]
    doubts: Sequence[Doubt] = ()  # about a column that it leaves unused
    takes_first: bool = False  # whether a table with no names may have more columns after these


class Schema(NamedTuple):
    shapes: Sequence[Shape]  # on a tie the first wins
    usage: str  # of `--columns`
    layouts: Sequence[ToolLayout] = ()


def is_no_label(column: Column) -> bool:
    return not column.could_be_labels


def _sentences(columns: list[Column]) -> list[Column]:
    found = [each for each in columns if not (each.holds_numbers or each.could_be_labels or each.lists)]
    return [each for each in found if not each.is_called(names.LABEL)] or columns


_TEXT = f"(({names.TEXT}) ?)+"
TEXT = Role("text", ("text", f"(?!comment$){_TEXT}", "comment"))
ONLY_TEXT = TEXT._replace(called=(*TEXT.called, names.PROMPT), find=_sentences)  # with no target beside it
FIRST = Role("first", (f"premise|({_TEXT}|sent )[1a]", "query|question", _TEXT), suits=is_no_label)
SECOND = Role("second", (f"hypothesis|({_TEXT}|sent )(2|b|pair)", "passage|document"), suits=is_no_label)

SOURCE = Role("text", (names.PROMPT, f"({names.SOURCE})( text)?|user", _TEXT), as_json, takes_objects=True)
TARGET = Role(
    "target",
    (names.CHOSEN, f"({names.ANSWER}|{names.TARGET})( text)?", "summary"),
    as_json,
    takes_objects=True,
)
