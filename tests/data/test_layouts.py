"""Other tools' files give the examples that they mean."""

import pytest

from numbaformer import InputError
from tests.data.examples import HERBS, examples, save, turns

SHAREGPT = {"keys": ("from", "value"), "roles": ("human", "gpt")}
ASK, GOOD, BAD = "When do I water it?", "Water it in the morning.", "No idea, go away."


def weighted(key, off, on):
    asked, bad, again, good = turns(ASK, BAD, "Please.", GOOD)
    return {"messages": [asked, {**bad, key: off}, again, {**good, key: on}]}


def in_parts(text):
    return [{"type": "text", "value": text}]


CONVERSATIONS = {
    "weights": (weighted("weight", 0, 1), [ASK, f"({BAD})", "Please.", GOOD]),
    "flags": (weighted("train", False, True), [ASK, f"({BAD})", "Please.", GOOD]),
    "the last is unwanted": (weighted("loss_weight", 1.0, 0.0), [ASK, BAD]),
    "parts": ({"messages": turns(in_parts(ASK), in_parts(GOOD))}, [ASK, GOOD]),
    "gemini": (
        {
            "contents": turns(
                [{"text": ASK}], [{"text": GOOD}], keys=("role", "parts"), roles=("user", "model")
            )
        },
        [ASK, GOOD],
    ),
    "exchanges": (
        {"category": "问答", "conversation": [{"human": ASK, "assistant": GOOD}] * 2},
        [ASK, GOOD] * 2,
    ),
    "xtuner": (
        {"conversation": [{"system": "Be kind.", "input": ASK, "output": GOOD}]},
        ["Be kind.", ASK, GOOD],
    ),
    "prompt and completion": ({"prompt": turns(ASK), "completion": turns(ASK, GOOD)[1:]}, [ASK, GOOD]),
    "repeated prompt": ({"prompt": ASK, "prompt_id": "x", "messages": turns(ASK, GOOD)}, [ASK, GOOD]),
    "flat preferences": ({"rejected": BAD, "prompt": ASK, "chosen": GOOD}, [ASK, GOOD]),
    "implicit prompt": ({"rejected": turns(ASK, BAD), "chosen": turns(ASK, GOOD)}, [ASK, GOOD]),
    "whole preferences": (
        {
            "prompt": ASK,
            "chosen": turns(ASK, GOOD),
            "rejected": turns(ASK, BAD),
            "messages": turns(ASK, GOOD),
            "score_chosen": 8,
        },
        [ASK, GOOD],
    ),
    "preferences after a history": (
        {
            "conversations": turns("Hi.", "Hello.", ASK, **SHAREGPT),
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        },
        ["Hi.", "(Hello.)", ASK, GOOD],
    ),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_gives_its_turns_and_marks_those_not_to_learn(name, tmp_path):
    record, expected = CONVERSATIONS[name]
    assert examples("chat", save(tmp_path / "a.jsonl", [record] * 3))[0] == [expected] * 3


@pytest.mark.parametrize(("key", "value"), [("weight", 0.5), ("rating", 1)])
def test_a_judgment_of_an_answer_that_cannot_be_obeyed_stops_the_run(key, value):
    with pytest.raises(InputError, match=f"row 1 .*{key} = {value}"):
        examples("chat", [weighted(key, value, 1)])


@pytest.mark.parametrize("task", ["chat", "translate"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": ASK, "answer": {"herb": "罗勒", "at": [1]}}, [ASK, '{"herb": "罗勒", "at": [1]}']),
        ({"sentence": ASK, "fields": {"summary": "x", "n": 1}}, [ASK, '{"summary": "x", "n": 1}']),
        ({"id": 1, "row": {"question": ASK, "answer": GOOD}}, [ASK, GOOD]),
        ({"instruction": "Shout.", "input": ASK, "target": GOOD}, [f"Shout.\n\n{ASK}", GOOD]),
        ({"instruction": ASK, "input": "", "output": GOOD, "text": f"### {ASK} ### {GOOD}"}, [ASK, GOOD]),
        ({"id": 1, "text": ASK, "label": [GOOD], "Comments": ["checked on monday"]}, [ASK, GOOD]),
        (
            {
                "context": GOOD,
                "question": ASK,
                "answers": {"text": ["morning"] * 2, "answer_start": [16, 16]},
            },
            [f"{ASK}\n\n{GOOD}", "morning"],
        ),
    ],
)
def test_a_prompt_and_its_answer_are_found_whole(task, record, expected):
    assert list(map(list, examples(task, [record] * 3)[0])) == [expected] * 3


@pytest.mark.parametrize("task", ["chat", "translate"])
@pytest.mark.parametrize("columns", [None, "prompt,completion"])
def test_an_answer_marked_false_is_left_out_and_counted(task, columns, tmp_path):
    records = [{"prompt": ASK, "completion": text, "label": text == GOOD} for text in (BAD, GOOD, BAD)]
    found, said = examples(task, save(tmp_path / "a.csv", records), columns=columns)
    assert list(map(list, found)) == [[ASK, GOOD]]
    assert "Read 3 training rows" in said
    assert "Left out lines 2, 4 of the training data: its label is false" in said


def test_each_item_of_a_list_is_a_text_for_an_embedder(tmp_path):
    records = [
        {"query": "q", "pos": ["a a"], "neg": ["b b", "c c"]},
        {"query": "r", "pos": ["d", "e"], "neg": []},
    ]
    expected = [("q", "a a", "b b"), ("q", "a a", "c c"), ("r", "d", "d"), ("r", "e", "e")]
    for name in ("a.jsonl", "a.csv"):
        assert examples("embed", save(tmp_path / name, records))[0] == expected


@pytest.mark.parametrize("name", ["remarks", "checked by Ada"])
def test_remarks_beside_an_embedders_pairs_are_passed_over(name, tmp_path):
    pairs = [(f"When is {herb} sown?", f"Sow {herb} in May.") for herb in HERBS]
    records = [
        {"question": q, "answer": a, name: "look at this again" * (i % 4 == 0)}
        for i, (q, a) in enumerate(pairs)
    ]
    assert examples("embed", save(tmp_path / "a.csv", records))[0] == pairs


def test_an_embedders_pairs_keep_their_order_and_need_no_category():
    pairs = [(f"When is {herb} sown?", f"Sow {herb} in May.") for herb in HERBS]
    faq = [{"question": q, "answer": a, "category": "ab"[i % 2]} for i, (q, a) in enumerate(pairs)]
    assert examples("embed", faq)[0] == examples("embed", [("title", "text"), *pairs])[0] == pairs


def test_the_classes_of_entailment_are_no_scores_for_an_embedder():
    rows = [
        {"premise": f"I sow {herb}.", "hypothesis": "I sow.", "label": i % 3} for i, herb in enumerate(HERBS)
    ]
    with pytest.raises(InputError, match=r"the column label .* classes of entailment"):
        examples("embed", rows)


LABELS = [["light"], ["pests"], ["light", "pests"], ["water"]]


def nested(text, *results, **more):
    annotation = {"id": 1, "result": list(results), "was_cancelled": False, "lead_time": 2.5, **more}
    return {
        "id": 1,
        "annotations": [annotation],
        "drafts": [],
        "data": {"text": text},
        "total_annotations": 1,
    }


def choices(labels):
    return {"from_name": "topic", "to_name": "text", "type": "choices", "value": {"choices": labels}}


def flat(labels):
    return labels[0] if len(labels) == 1 else {"choices": labels}


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("a.csv", lambda i, labels: {"id": i, "text": HERBS[i], "label": "#".join(labels), "Comments": ""}),
        (
            "a.csv",
            lambda i, labels: {
                "annotation_id": i,
                "topic": flat(labels),
                "lead_time": i / 3,
                "text": HERBS[i],
            },
        ),
        ("a.jsonl", lambda i, labels: {"text": HERBS[i], "id": i, "topic": flat(labels), "annotator": 1}),
        ("a.jsonl", lambda i, labels: nested(HERBS[i], choices(labels))),
        (
            "a.jsonl",
            lambda i, labels: {
                "text": HERBS[i],
                "options": [{"id": "x"}],
                "accept": labels,
                "answer": "accept",
            },
        ),
    ],
)
def test_a_labelling_tools_export_gives_every_row_with_its_labels(name, record, tmp_path):
    found, _ = examples("classify", save(tmp_path / name, [record(i, LABELS[i % 4]) for i in range(12)]))
    spelled = [(text, label.strip('[]"').split('", "')) for text, label in found]
    assert spelled == [(HERBS[i], LABELS[i % 4]) for i in range(12)]


def test_a_label_may_have_a_hash_of_its_own():
    records = [
        {"id": i, "text": herb, "label": ("C#", "F#", "C", "bug#12")[i % 4]} for i, herb in enumerate(HERBS)
    ]
    assert examples("classify", records)[0] == [(each["text"], each["label"]) for each in records]


@pytest.mark.parametrize("vector", [[1, 0, 1], [1.0, 0.0, 1.0], [True, False, True], "[1 0 1]"])
def test_a_vector_of_0_and_1_has_a_label_for_each_place(vector):
    found, _ = examples("classify", [{"text": "a", "label": vector}, {"text": "b", "label": [0, 1, 0]}])
    assert found == [("a", "[0, 2]"), ("b", "[1]")]


def test_a_column_of_flags_with_many_doubts_is_an_error_that_names_the_row():
    rows = [
        ("text", "pests", "water", "light"),
        *((h, "10??"[i % 4], i % 2, 1 - i % 2) for i, h in enumerate(HERBS)),
    ]
    with pytest.raises(InputError, match=r"row 4 .* '\?' in the column pests"):
        examples("classify", rows)


def span(start, end, **more):
    return {"start": start, "end": end, "labels": ["HERB"], **more}


def test_rejected_rows_and_spans_are_left_out_and_counted():
    spans = [span(0, 4, answer="reject"), span(9, 13)]
    records = [
        {"text": "mint and sage", "spans": spans, "answer": each} for each in ("accept", "reject", "ignore")
    ]
    found, said = examples("tag", records)
    assert found == [("mint and sage", ("sage", "HERB"))]
    assert all(each in said for each in ("1: its answer is reject", "1: its answer is ignore", "1 span(s)"))
    rows = [
        {"text": herb, "label": "x", "answer": ("accept", "reject")[i % 2]} for i, herb in enumerate(HERBS)
    ]
    for columns in (None, "text,label"):
        assert examples("classify", rows, columns=columns)[0] == [(herb, "x") for herb in HERBS[::2]]


@pytest.mark.parametrize("offsets", [(7, 11), (9, 13)], ids=["characters", "UTF-16"])
def test_a_span_is_checked_against_its_own_text(offsets):
    text = "🌱🌱 sow mint by the shed"
    assert examples("tag", [{"text": text, "label": [span(*offsets, text="mint")]}])[0] == [
        (text, ("mint", "HERB"))
    ]
    with pytest.raises(InputError, match=r"row 1 .* a span of 'sage'"):
        examples("tag", [{"text": text, "label": [span(*offsets, text="sage")]}])


def test_label_studios_default_export_gives_spans_and_choices():
    marked = {"from_name": "label", "to_name": "text", "type": "labels", "value": span(4, 8, text="mint")}
    records = [
        nested("sow mint", marked, choices(["sowing"])),
        nested("dig", choices(["digging"])),
        nested("skipped", was_cancelled=True),
    ]
    found, said = examples("tag", records)
    assert found == [("sow mint", ("mint", "HERB")), ("dig",)]
    assert "line 3 of the training data: it has not been annotated" in said
    assert examples("classify", records)[0] == [("sow mint", '["sowing"]'), ("dig", '["digging"]')]


@pytest.mark.parametrize("task", ["score", "embed"])
def test_unscored_rows_are_left_out_even_if_one_is_the_first(task, tmp_path):
    lines = [
        f"{i / 5 if i % 4 else ''}\tThe {herb} is up\tOur {herb} has come\n" for i, herb in enumerate(HERBS)
    ]
    (tmp_path / "a.tsv").write_text("".join(lines))
    found, said = examples(task, tmp_path / "a.tsv")
    assert (len(found), found[0]) == (9, ("The mint is up", "Our mint has come", 0.2))
    assert "lines 1, 5, 9 of the training data: there is no score" in said


@pytest.mark.parametrize(
    "cells",
    [
        ("1,250.75", "2,000", "3.5"),
        ("1.250,75", "2.000", "3,5"),
        ("1\u00a0250,75", "2 000", "3,5"),
        ("1'250.75", "2'000", "3.5"),
    ],
)
def test_a_score_may_have_groups_of_thousands(cells):
    found, _ = examples(
        "score", [{"text": herb, "score": cell} for herb, cell in zip(HERBS, cells, strict=False)]
    )
    assert [score for _, score in found] == [1250.75, 2000, 3.5]


def test_a_table_inside_a_cell_does_not_choose_the_delimiter_and_the_option_does(tmp_path):
    cell = "| Plan | Price |\n| --- | --- |\n| Free | 0 |\n| Pro | 9 |"
    path = save(
        tmp_path / "a.csv", [{"question": "Prices?", "answer": cell}, {"question": "App?", "answer": "Yes."}]
    )
    assert examples("mlm", path, columns="answer")[0] == [cell, "Yes."]
    path.write_text("a, b:c, d\ne, f:g, h\n")
    assert examples("translate", path, delimiter=":")[0] == [("a, b", "c, d"), ("e, f", "g, h")]


def test_an_export_for_another_task_is_refused_with_its_fields():
    marked = {"from_name": "label", "to_name": "text", "type": "labels", "value": span(4, 8)}
    spans = [{**nested(f"sow {herb} today", marked), "created_at": "2024-03-01"} for herb in HERBS[1:]]
    with pytest.raises(InputError, match=r"not clear which columns .* label \(such as '\[\{"):
        examples("classify", spans)
    labelled = [
        {"text": f"the {herb} looks dry", "label": label, "answer": answer}
        for herb in HERBS
        for label, answer in (("water", "accept"), ("pests", "reject"))
    ]
    with pytest.raises(InputError, match="the column answer"):
        examples("tag", labelled)
