import pytest

from numbaformer.errors import InputError
from numbaformer.text.chat import ChatLayout, checked_messages, checked_variables
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.turns import TurnEncoder

START, END = 1, 2
TOKENIZER = Tokenizer.learn(["q a\n\nq a\n\n"], 300, template="stream").with_controls([START, END])


def template(content="{{ m.content }}"):
    turn = "<s>{{ m.role }}\n" + content + "</s>"
    return "{% for m in messages %}" + turn + "{% endfor %}{{ '<s>assistant\n' if add_generation_prompt }}"


def conversation(count):
    """Its ninth answer has thoughts, and its twelfth starts with a space."""
    answers = [{8: "hm|a", 11: " a"}.get(i, f"a{i}") for i in range(count)]
    turns = [turn for i, answer in enumerate(answers) for turn in (("user", f"q{i}"), ("assistant", answer))]
    return [{"role": role, "content": content} for role, content in [("system", "be kind"), *turns]]


def test_a_messages_other_fields_are_rendered_and_its_parts_are_separated():
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = checked_messages(
        [{"role": "user", "name": "Ada", "weight": 0, "content": parts, "audio": None}]
    )
    layout = ChatLayout(TOKENIZER, "{{ messages[0] | tojson }}", {})
    assert layout.text(messages) == '{"role": "user", "content": "one\\ntwo", "name": "Ada"}'


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"name": "</s>"}, {}),
        ({}, {"a": "</s>"}),
        ({}, {"a": "</", "b": "s>"}),
        ({"name": "<"}, {"a": "/s>"}),
        ({}, {"c": [{"</s>": 1}]}),
    ],
    ids=str,
)
def test_no_field_or_variable_can_spell_a_control_token(fields, variables):
    source = "<s>{{ messages[0].name }}{{ a }}{{ b }}{% for each in c %}{{ each | first }}{% endfor %}"
    messages = checked_messages([{"role": "user", "content": "hi", **fields}])
    found = ChatLayout(TOKENIZER, source, {}).prompt(messages, checked_variables(variables))
    assert found == [START, *TOKENIZER.encode("</s>")]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"messages": []}, "cannot set messages"),
        ({"eos_token": ""}, "cannot set eos_token"),
        ({"a": print}, "only what JSON can"),
        ({"a": "\ud800"}, "template_variables"),
        ("enable_thinking", "must map names to values"),
    ],
    ids=ascii,
)
def test_bad_variables_are_refused_by_name(variables, cause):
    with pytest.raises(InputError, match=cause):
        checked_variables(variables)


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ loop.index }}. {{ m.content }}",
        "{{ m.content if loop.last else m.content.split('|')[-1] }}",
        "{{ '~' if loop.last }}{{ m.content }}",
        "{{ m.content if loop.revindex < 16 }}",
        "{{ m.content }}{{ raise_exception('a gap') if m.content == 'q9' and messages | length < 20 }}",
    ],
    ids=["plain", "numbered", "drops thoughts", "marks the last", "forgets old turns", "needs every turn"],
)
def test_each_answer_of_a_long_chat_is_learned_once_after_the_ids_that_it_would_follow(content):
    layout, messages = ChatLayout(TOKENIZER, template(content), {}), conversation(16)
    messages[14]["weight"] = 0
    found = []
    for turns in TurnEncoder(layout, (END,), 10_000).encode(messages):
        flags = [*turns.is_learned, False]
        edges = [i for i in range(1, len(flags)) if flags[i] != flags[i - 1]]
        found += [(turns.ids[:a], turns.ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    expected = [layout.answered(messages[: i + 1]) for i in range(2, len(messages), 2) if i != 14]
    assert found == [(prompt, answer if END in answer else [*answer, END]) for prompt, answer in expected]


def test_the_work_on_a_chat_grows_in_step_with_its_turns():
    rendered = []
    layout = ChatLayout(TOKENIZER, template("{{ count(m) or m.content }}"), {"count": rendered.append})
    counts = []
    for turns in (50, 200):
        rendered.clear()
        assert len(TurnEncoder(layout, (END,), 10_000).encode(conversation(turns))) == 1
        counts.append(len(rendered))
    assert counts[1] < 5 * counts[0]
