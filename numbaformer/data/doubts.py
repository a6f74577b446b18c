"""Why a column may not be passed over. Each doubt gives its reason, or None."""

from collections.abc import Callable
from typing import TypeAlias

from numbaformer.data import names
from numbaformer.data.columns import Column

Doubt: TypeAlias = Callable[[Column], str | None]

_JUDGES = "may say which rows to learn from, or how much"
_BELONGS = "may be a part of each example"

VERDICT = (
    "(.* )?(weights?|reward|quality|verdict|thumbs|correct|valid|approved|accept(ed)?|reject(ed)?|chosen"
    "|preferred|preference|winner|skip(ped)?|ignored?|excluded?|deleted|权重)( .*)?"
)
_VERDICTS = {"accept", "accepted", "approved", "reject", "rejected", "ignore", "skip", "skipped", "correct"}
_VERDICTS |= {"incorrect", "wrong", "invalid", "discard", "chosen", "👍", "👎", "通过", "拒绝", "不通过"}
_RATING = f"{names.SCORE}|.*(votes?|rank|grade|feedback|helpful|label).*"
_PARTS = (
    f"{names.PROMPT}|{names.ANSWER}|{names.CONTEXT}|input|prefix|task|system|history|hypothesis|text pair"
)
_DESCRIBES = (
    "(.* )?(category|topic|subject|domain|type|tags?|title|section|source|dataset|model|parse|类别|分类|来源)"
)


def holds_turns(column: Column) -> str | None:
    return "holds turns of a conversation" if column.holds_turns else None


def judges(column: Column) -> str | None:
    """A weight, or words such as accept and reject."""
    has_verdicts = len(column.values) <= 10 and bool(column.values & _VERDICTS)
    return _JUDGES if _varies(column) and (column.is_called(VERDICT) or has_verdicts) else None


def says_yes_or_no(column: Column) -> str | None:
    return _JUDGES if _varies(column) and column.holds_flags and not column.is_id else None


def rates(column: Column) -> str | None:
    """Beside two texts, a score or a label may say whether they belong together."""
    is_judgment = column.holds_numbers or column.could_be_labels
    return _JUDGES if is_judgment and not column.is_harmless and column.is_called(_RATING) else None


def labels_pairs(column: Column) -> str | None:
    """The same, whatever the column is called."""
    is_judgment = column.holds_numbers or column.could_be_labels
    is_sparse = 3 * len(column.filled) <= 2 * len(column.cells)  # as remarks are
    is_known = column.is_harmless or column.is_called(_DESCRIBES) or (is_sparse and not column.holds_numbers)
    return "makes these pairs with labels, which may not all match" if is_judgment and not is_known else None


def names_a_part(column: Column) -> str | None:
    is_text = not (column.is_harmless or column.holds_numbers)
    return _BELONGS if is_text and column.is_called(_PARTS) else None


def holds_texts(column: Column) -> str | None:
    """A different sentence in most rows may be the second text of a pair. In a few rows, it is a remark."""
    is_dense = 3 * len(column.filled) > 2 * len(column.cells) and 2 * len(column.values) > len(column.filled)
    return _BELONGS if _is_unknown(column) and is_dense and column.holds_sentences else None


def may_be_context(column: Column) -> str | None:
    """A model that is not shown what its answers rest on learns to make them up."""
    is_code = (
        column.is_constant or (column.could_be_labels and not column.holds_structures) or column.holds_numbers
    )
    return _BELONGS if _is_unknown(column) and (column.holds_sentences or not is_code) else None


def _is_unknown(column: Column) -> bool:
    return bool(column.name) and not (column.is_note or column.is_called(_DESCRIBES))


def _varies(column: Column) -> bool:
    return not column.is_constant and len(column.cells) > 1


OF_TEXTS = holds_turns, judges, names_a_part
OF_LABELS = *OF_TEXTS, says_yes_or_no, holds_texts
OF_ANSWERS = *OF_LABELS, rates, may_be_context
