"""Each task's examples from a file, as plain values."""

import csv
import json

from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.tags import entity_spans
from numbaformer.tasks.schemas.conversations import read_conversations
from numbaformer.tasks.schemas.labelled import read_labelled
from numbaformer.tasks.schemas.matched import read_matched, read_scored_or_matched
from numbaformer.tasks.schemas.pairs import stream_pairs
from numbaformer.tasks.schemas.plain import stream_plain
from numbaformer.tasks.schemas.tagged import read_tagged

HERBS = [
    "basil",
    "mint",
    "thyme",
    "sage",
    "fennel",
    "parsley",
    "chives",
    "dill",
    "borage",
    "sorrel",
    "rue",
    "bay",
]


def _flat(rows):
    return [(*texts, target) if target is not None else texts for texts, target, _ in rows]


def _turns(rows):
    """A turn that is only context is in brackets."""
    return [
        [each["content"] if each.get("weight", 1) else f"({each['content']})" for each in row]
        for row, _ in rows
    ]


def _entities(rows):
    return [(text, *((text[a:b], kind) for a, b, kind in entity_spans(marks))) for text, marks in rows]


READERS = {
    "classify": (read_labelled, _flat),
    "score": (read_scored_or_matched, _flat),
    "embed": (read_matched, _flat),
    "translate": (stream_pairs, lambda rows: [row[:2] for row in rows]),
    "chat": (read_conversations, _turns),
    "tag": (read_tagged, _entities),
    "mlm": (stream_plain, list),
}


def examples(task, data, **reading):
    """The examples, and all that the user is told of them."""
    (read, simplify), report = READERS[task], LoadReport(data, "training")
    found = simplify(read(data, Reading(**reading), report))
    return found, " ".join([report.summary("rows"), *report.warnings()])


def save(path, records):
    """As JSON Lines or as CSV, where a list or an object is written as JSON."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        if str(path).endswith(".jsonl"):
            file.writelines(json.dumps(record) + "\n" for record in records)
            return path
        writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)))
        writer.writeheader()
        for record in records:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
            )
    return path


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[i % 2], text), strict=True)) for i, text in enumerate(texts)]
