"""What a chat model writes: how `evaluate` scores it, and how a schema leaves its learned style alone."""

import json

import pytest
import sacrebleu

import numbaformer as nf
from numbaformer.text.json_style import JsonStyle
from numbaformer.training.written_answers import Answer, score_answers
from tests.tasks.test_chat import base

PEOPLE = {"a": {"n": "é", "z": [1, 2], "b": True}, "b": {"n": "Bo", "b": False}, "c": {"z": [3], "b": True}}
ROWS = [(prompt, json.dumps(answer, indent=1)) for prompt, answer in PEOPLE.items()]
SCHEMA = {  # its keys are in another order than the data's
    "type": "object",
    "properties": {"b": {"type": "boolean"}, "z": {"type": "array"}, "n": {"type": "string"}},
}


def scored(*pairs):
    return score_answers([Answer(line, "?", *pair) for line, pair in enumerate(pairs, 1)])


def test_fields_are_counted_by_their_keys_and_values():
    scores = scored(
        ('{"a": 1, "b": {"c": "x"}}', ' {"b":{"c":"x"},"a":1.0}\n'),  # 2 of 2 and 2
        ('{"a": 1, "l": ["p", "q"], "n": null}', '{"a": true, "l": ["q", "p", "p"]}'),  # 2 of 3 and 4
        ('{"a": 1}', '```json\n{"a": 1}\n```'),  # 0 of 1 and 0
        ('{"a": 1}', '{"a": NaN}'),  # the same
        ("plain", "plain "),
    )
    assert (scores["exact_match"], scores["valid_json"]) == (40, 50)
    assert scores["field_f1"] == pytest.approx(100 * 2 * 4 / (7 + 6))
    worst = [(each["line"], each.get("wrong_fields")) for each in scores["worst_answers"]]
    assert worst == [(3, None), (4, None), (2, ["a", "l"])]


def test_plain_answers_get_sacrebleus_chrf_and_no_scores_of_json():
    expected, written = ["the cat sat", "北京欢迎你", "42"], ["the cat sits", "上海", "42"]
    scores = scored(*zip(expected, written, strict=True))
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(written, [expected]).score)
    assert not scores.keys() & {"valid_json", "field_f1"}
    assert [each["written"] for each in scores["worst_answers"]] == ["上海", "the cat sits"]


@pytest.mark.parametrize(
    ("layout", "spacing"), [({}, "spaced"), ({"separators": ",:"}, "compact"), ({"indent": 2}, "indented")]
)
def test_a_style_is_the_spacing_and_the_order_of_the_usual_keys(layout, spacing):
    answers = [{"c": 'a: ", b', "a": [{"y": 1, "x": 2}]}, {"a": [], "b": 1}] * 3 + [{"Ann": 1, "c": 2}]
    style = JsonStyle.learn([*(json.dumps(each, **layout) for each in answers), "no JSON"])
    assert style == ([spacing], [["c", "a", "b"], ["y", "x"]])
    assert style.ordered(["why", "b", "new", "c"]) == ["why", "c", "new", "b"]
    assert JsonStyle.learn(["no JSON", "1"]) is None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base((folder := tmp_path_factory.mktemp("fields")) / "in")
    options = {"steps": 300, "lr": 1e-2, "progress": False}
    nf.train("chat", ROWS * 3, valid=ROWS, out=folder / "run", from_=folder / "in", **options)
    return folder / "run"


def test_a_schema_leaves_a_tuned_model_its_spacing_its_escapes_and_its_order(run):
    pipe, (prompts, answers) = nf.load(run), zip(*ROWS, strict=True)
    assert pipe.predict(prompts) == pipe.predict(prompts, schema=SCHEMA) == list(answers)


def test_an_untuned_model_answers_any_pairs_that_train_chat_takes(run):
    pipe, table = nf.load(run.parent / "in"), {"said": ["a", "b"], "got": ["{}", "[]"], "by": ["x", "y"]}
    assert "field_f1" in pipe.evaluate(iter(ROWS), max_new_tokens=1)
    assert "field_f1" in pipe.evaluate(table, columns="said,got", max_new_tokens=1)
    assert pipe.evaluate(table, columns="said+got").keys() == {"loss", "perplexity"}


def test_the_commands_take_a_schema_and_evaluate_shows_the_worst_answers(run, command, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"properties": {"b": {"const": True}}, "type": "object"}))
    lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in PEOPLE.items()]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))

    scores = json.loads(command("evaluate", run, "rows.jsonl", "--json").output)
    assert [scores[name] for name in ("exact_match", "valid_json", "field_f1")] == [100] * 3
    report = command("evaluate", run, "rows.jsonl", "--schema", "s.json").output
    assert "valid_json  100.00" in report
    assert report.index("Line 2\n  prompt       b\n") < report.index("Line 1\n")
    before = json.loads(
        command("evaluate", run.parent / "in", "rows.jsonl", "--json", "--choices", "{},[]").output
    )
    assert (before["valid_json"], before["field_f1"]) == (100, 0)

    assert command("predict", run, "--choices", '["x, y"]', stdin="a\nb\n").output == "x, y\nx, y\n"
    assert command("chat", run, "--regex", "7{3}", stdin="a\n").output == "777\n"
    assert "cannot read lost.json" in command("predict", run, "--schema", "lost.json").errors
