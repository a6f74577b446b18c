"""The manual's tables, made from bench/results. `python docs/refresh.py` writes them into its pages.

A page marks a table's place with the lines `<!--NAME-->` and `<!--end-->`. NAME is a function in one of this
folder's files: it takes `Results`, and yields the heading and then each row.
"""

import re

from bench.tables import few_labels, gpu, inference, inputs, pictures, speech, students, training, web
from bench.tables.results import Results

_PLACE = re.compile(r"^<!--(?!end)(\w+)-->\n.*?^<!--end-->$", re.MULTILINE | re.DOTALL)
_TABLES = (
    vars(few_labels)
    | vars(gpu)
    | vars(inference)
    | vars(inputs)
    | vars(pictures)
    | vars(speech)
    | vars(students)
    | vars(training)
    | vars(web)
)


def with_tables(page: str) -> str:
    return _PLACE.sub(lambda place: f"<!--{place[1]}-->\n{_markdown(place[1])}\n<!--end-->", page)


def _markdown(name: str) -> str:
    results = Results()
    heading, *rows = _TABLES[name](results)
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, ["---"] * len(heading), *rows)]
    return "\n".join([*lines, "", results.caption()])
