"""Renaming, reordering or adding a field gives the same examples, or an error that names it."""

import random

import pytest

from numbaformer import InputError
from tests.data.examples import HERBS, examples, save, turns


def ask(i):
    return f"When do I water the {HERBS[i]}?"


def tell(i):
    return f"Water the {HERBS[i]} in the morning."


def other(i):
    return f"Dry the {HERBS[i - 1]} in a dark room."


def topic(i):
    return ("pests", "water", "light")[i % 3]


TABLES = {
    "classify": [
        lambda i: {"text": ask(i), "label": topic(i)},
        lambda i: {"text": ask(i), "text_pair": tell(i), "label": i % 2},
        lambda i: {"premise": ask(i), "hypothesis": tell(i), "label": topic(i)},
        lambda i: {"text": ask(i), "label": topic(i), "answer": "reject" if i % 4 else "accept"},
        lambda i: {"text": ask(i), "labels": [topic(i), topic(i // 3 + 1) + "s"]},
    ],
    "score": [
        lambda i: {"text": ask(i), "score": i / 4},
        lambda i: {"query": ask(i), "passage": tell(i), "relevance": i / 4},
    ],
    "embed": [
        lambda i: {"question": ask(i), "answer": tell(i)},
        lambda i: {"anchor": ask(i), "positive": tell(i), "negative": other(i)},
        lambda i: {"sentence1": ask(i), "sentence2": tell(i), "score": i / 4},
        lambda i: {"text": ask(i), "label": topic(i)},
    ],
    "translate": [
        lambda i: {"source": ask(i), "target": tell(i)},
        lambda i: {"instruction": other(i), "input": HERBS[i], "output": tell(i)},
        lambda i: {"prompt": ask(i), "answer": {"herb": HERBS[i], "when": "morning"}},
    ],
    "chat": [
        lambda i: {"question": ask(i), "answer": tell(i)},
        lambda i: {"system": "You help keen gardeners.", "prompt": ask(i), "completion": tell(i)},
        lambda i: {"prompt": ask(i), "chosen": tell(i), "rejected": other(i)},
        lambda i: {"messages": turns(ask(i), tell(i))},
        lambda i: {"messages": turns(ask(i), tell(i)), "label": i % 2 == 0},
    ],
    "tag": [
        lambda i: {"tokens": ask(i).split(), "ner_tags": ["O"] * 5 + ["B-HERB"]},
        lambda i: {"text": ask(i), "spans": [{"start": 20, "end": len(ask(i)) - 1, "label": "HERB"}]},
    ],
    "mlm": [lambda i: {"text": ask(i)}],
}
HARMLESS = {
    "id": lambda i: 100 + 7 * i,
    "created_at": lambda i: f"2024-03-{i + 1:02}",
    "Notes": lambda i: f"seen in the shed on day {i}",
    "备注": lambda i: "再看" * (i % 3 == 0),
}
JUDGING = {
    "weight": lambda i: (0, 0.5, 1)[i % 3],
    "status": lambda i: ("accept", "reject")[i % 3 == 1],
    "is_correct": lambda i: i % 5 > 0,
}
UNKNOWN = [
    lambda i: i % 2 == 0,
    lambda i: i * i / 7,
    lambda i: "abc"[i % 3],
    lambda i: f"the {HERBS[i]} was sown by the gate",
    lambda i: [f"sow {HERBS[i]}", "water it"],
    lambda i: {"by": HERBS[i], "at": i},
    lambda i: turns(f"Is the {HERBS[i]} up?", "Not yet."),
]
CASES = [(task, number) for task, tables in TABLES.items() for number in range(len(tables))]


def made_up_name(chance):
    return "".join(chance.choices("bcdfgkmpvxz", k=6))


def shuffled(records, chance):
    keys = chance.sample(list(records[0]), len(records[0]))
    return [{key: record[key] for key in keys} for record in records]


def outcome(task, path, records, name):
    """The examples and the report, or None after an error that names the field."""
    try:
        return examples(task, save(path, records))
    except InputError as error:
        message = str(error).replace(str(path), "")
    assert name in message
    return None


@pytest.fixture(params=["data.jsonl", "data.csv"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize(("task", "number"), CASES)
@pytest.mark.parametrize("seed", range(3))
def test_a_changed_table_gives_the_same_examples_or_an_error_that_names_the_field(task, number, seed, path):
    chance, records = random.Random(f"{task} {number} {seed}"), list(map(TABLES[task][number], range(12)))
    expected, _ = examples(task, save(path, records))
    assert examples(task, save(path, shuffled(records, chance)))[0] == expected

    for old in records[0]:
        new = made_up_name(chance)
        renamed = [{new if key == old else key: value for key, value in each.items()} for each in records]
        if found := outcome(task, path, shuffled(renamed, chance), new):
            assert found[0] == expected, old

    for make in UNKNOWN:
        new = made_up_name(chance)
        wider = [{**each, new: make(i)} for i, each in enumerate(records)]
        if found := outcome(task, path, shuffled(wider, chance), new):
            assert found[0] == expected, make(1)
            assert new in found[1].partition("Unused")[2]


@pytest.mark.parametrize(("task", "number"), CASES)
def test_a_harmless_field_is_named_and_one_that_judges_rows_stops_the_run(task, number, path):
    records = list(map(TABLES[task][number], range(12)))
    expected, _ = examples(task, save(path, records))
    for name, make in (HARMLESS | JUDGING).items():
        wider = [{name: make(i), **each} for i, each in enumerate(records)]
        found = outcome(task, path, wider, name)
        if name in JUDGING:
            assert found is None, name
        else:
            assert found[0] == expected, name
            assert f"Unused: {name}." in found[1]


def test_columns_settles_what_stopped_the_run():
    records = [{"text": ask(i), "label": topic(i), "verified": i % 2 == 0} for i in range(12)]
    with pytest.raises(InputError, match=r"the column verified .* --columns text,label"):
        examples("classify", records)
    found, said = examples("classify", records, columns="text,label")
    assert (len(found), "Unused: verified" in said) == (12, True)


def test_place_decides_only_where_there_are_no_names_or_no_other_columns(tmp_path):
    rows = [(ask(i), tell(i), other(i)) for i in range(12)]
    pairs = [row[:2] for row in rows]
    assert examples("translate", rows)[0] == examples("translate", [("en", "de"), *pairs])[0] == pairs
    assert examples("translate", [(i, *pair) for i, pair in enumerate(pairs)])[0] == pairs
    with pytest.raises(InputError, match=r"--columns SOURCE,TARGET. It has en \(such as 'When do.*; fr "):
        examples("translate", [("en", "de", "fr"), *rows])


@pytest.mark.parametrize("task", ["classify", "score", "translate", "chat", "mlm"])
def test_a_list_is_never_a_text_by_accident(task):
    records = [{"text": ask(i).split(), "target": i % 3} for i in range(12)]
    with pytest.raises(InputError, match=r"row 1 .* column text, which is not one text"):
        examples(task, records)


def test_a_list_is_an_answer_in_json_when_its_column_is_chosen():
    records = [{"prompt": ask(i), "answer": [HERBS[i], "water"][: 1 + i % 2]} for i in range(4)]
    with pytest.raises(InputError, match=r"row 2 .*--columns to learn it as JSON"):
        examples("translate", records)
    found, _ = examples("translate", records, columns="prompt,answer")
    assert [answer for _, answer in found[:2]] == ['["basil"]', '["mint", "water"]']
