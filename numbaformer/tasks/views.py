"""What a task tells the page: which view suits it, and which passes of the model made a result."""

from typing import Literal, NamedTuple

from numbaformer.text.places import Placed

ViewName = Literal[  # each is a file in server/page/views/
    "answer",
    "conversation",
    "entities",
    "json",
    "labels",
    "masks",
    "pictures",
    "ranking",
    "score",
    "similarity",
    "stream",
    "target",
    "transcript",
]


class View(NamedTuple):
    """How the page asks for an example, and shows its result."""

    result: ViewName = "json"
    first: str | None = None  # the names of its two boxes, in place of the usual ones
    second: str | None = None
    also: ViewName | None = None  # a second view, on a tab of its own


class Pass(NamedTuple):
    """One sequence that the model reads. The text that it writes is numbered after those that it is given."""

    source: Placed
    target: Placed = Placed([], [])  # a translator's, from its start token on
