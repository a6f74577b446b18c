"""Templates that lay tools out in each of the ways that published ones do, and a conversation for them."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's 天气.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "北京"]}, "hot": {"type": "boolean"}},
            "required": ["city"],
        },
    },
}
TIME = {"type": "function", "function": {"name": "time"}}
TOOLS = [WEATHER, TIME]


def call(name, **arguments):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


def round_trip(question, calls, results, answer):
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": "call12345", "content": result} for result in results),
        {"role": "assistant", "content": answer},
    ]


def template(calls):
    return (
        "{% if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{{ '<s>assistant:' if add_generation_prompt }}"
    )


def each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_ONLY_ONE = "{{ raise_exception('one call') if not loop.first }}"
TAGGED = template(
    each_call("{{ '\\n' if not loop.first }}<tool_call>\n" + _OBJECT + "\n</tool_call>")
)  # Qwen
BARE = template(each_call(_ONLY_ONE + _OBJECT.replace('"arguments"', '"parameters"')))  # Llama 3
LISTED = template(
    "<s>[" + each_call(_OBJECT + "{{ ', ' if not loop.last }}") + "]"
)  # Mistral's control token
IN_XML = template(
    each_call("<f={{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}")
)
