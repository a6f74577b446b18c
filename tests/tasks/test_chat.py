import json
import math

import numpy as np
import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer import machine
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.tasks.schemas.conversations import read_conversations
from numbaformer.training import guards
from tests.pretrained.checkpoints import assert_same_gradients, edit, make

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
# As Qwen3's does, this marks only the last answer.
CHANGING = TEMPLATE.replace(
    "{{ m.content }}", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)


def turns(*texts, system=None):
    found = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + found


CHATS = [turns("hi", "hello", "more", "no"), turns("2+2", "4", system="sum"), turns("more", "yes")]


def base(folder, template=TEMPLATE):
    model = make(folder, "Qwen2", "ForCausalLM", max_position_embeddings=96)
    edit(folder, "tokenizer_config.json", chat_template=template, additional_special_tokens=["<s>", "</s>"])
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base((folder := tmp_path_factory.mktemp("chat")) / "in")
    rows = [{"messages": each} for each in CHATS]
    nf.train(
        "chat",
        rows * 8,
        valid=rows,
        out=folder / "run",
        from_=folder / "in",
        steps=200,
        lr=1e-2,
        progress=False,
    )
    return folder / "run"


@pytest.mark.parametrize("template", [TEMPLATE, CHANGING], ids=["one sequence", "a sequence a turn"])
def test_the_loss_is_transformers_over_the_answers_and_their_end_tokens(template, tmp_path):
    model, tokenizer = (
        base(tmp_path / "in", template),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "in"),
    )
    losses = []
    for chat, turn in ((c, i) for c in CHATS for i, each in enumerate(c) if each["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat[: turn + 1])["input_ids"][:-1])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    rows = [{"messages": each} for each in CHATS]
    pipe = nf.train("chat", rows, valid=rows, out=tmp_path / "run", from_=tmp_path / "in", steps=1, lr=1e-12)
    assert json.loads((tmp_path / "run/history.jsonl").read_text())["valid_loss"] == pytest.approx(
        np.mean(losses), 1e-5
    )
    for each in (pipe, nf.load(tmp_path / "in")):
        scores = each.evaluate(rows, max_new_tokens=1)
        expected = [np.mean(losses), math.exp(np.mean(losses))]
        assert [scores["loss"], scores["perplexity"]] == pytest.approx(expected, 1e-4)


SYSTEM = "be brief and be kind"
BRIEFED = [
    {"messages": turns(*pair, system=SYSTEM)} for pair in [("hi", "hello"), ("2+2", "4"), ("no", "so")]
]


def tokens_read(monkeypatch, folder, **options):
    """In the one step of a run on `BRIEFED`, and in all its sequences."""
    read, decode = [], nf.LanguageModel.decode
    monkeypatch.setattr(nf.LanguageModel, "decode", lambda m, given: read.append(given) or decode(m, given))
    options |= {"steps": 1, "batch_size": 3, "progress": False}
    nf.train("chat", BRIEFED, valid=BRIEFED, out=folder / "run", from_=folder / "in", **options)
    [layout] = [each.layout for each in read if each.run.training]
    return layout.tokens, json.loads((folder / "run/history.jsonl").read_text())["tokens"] - 3


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "GPT2"])
def test_a_system_prompt_is_read_once_a_batch_for_transformers_gradients(family, tmp_path, monkeypatch):
    theirs = make(
        tmp_path / "in",
        family,
        "LMHeadModel" if family == "GPT2" else "ForCausalLM",
        max_position_embeddings=96,
    )
    own = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<s>", "</s>"]}
    edit(tmp_path / "in", "tokenizer_config.json", chat_template=TEMPLATE, **own)
    tokenizer, losses, compared = transformers.AutoTokenizer.from_pretrained(tmp_path / "in"), [], []
    for chat in (row["messages"] for row in BRIEFED):
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        each = torch.nn.functional.cross_entropy(theirs(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[len(prompt) - 1 :])
    torch.cat(losses).mean().backward()
    step = nf.AdamW.step
    monkeypatch.setattr(
        nf.AdamW,
        "step",
        lambda own, ours, clip: (compared.append(assert_same_gradients(ours, theirs)), step(own, ours, clip)),
    )
    read, whole = tokens_read(monkeypatch, tmp_path, dropout=0.0)
    assert compared
    assert whole - read == 2 * len(
        tokenizer(f"<s>s:{SYSTEM}</s>\n<s>u:", add_special_tokens=False)["input_ids"]
    )


@pytest.mark.parametrize(
    "options", [{"dropout": 0.1}, {"model": nf.LanguageModel}], ids=["dropout", "own model"]
)
def test_it_is_read_in_each_conversation_where_the_result_could_differ(options, tmp_path, monkeypatch):
    if "model" in options:
        shape = {"width": 16, "heads": 2, "ffn_width": 16, "layers": 1, "dropout": 0.0, "max_length": 200}
        nf.train("lm", [(SYSTEM,)] * 400, out=tmp_path / "in", steps=1, progress=False, **shape, **options)
    else:
        base(tmp_path / "in")
    read, whole = tokens_read(monkeypatch, tmp_path, **options)
    assert read == whole


def test_it_learns_to_answer_and_to_stop_in_every_form(run, tmp_path):
    pipe = nf.load(run)
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    pipe.to_transformers(tmp_path / "out")
    for each in (pipe, nf.load(tmp_path / "onnx"), nf.load(tmp_path / "out")):
        assert [each.chat(chat[:-1]) for chat in CHATS] == ["no", "4", "yes"]
    assert pipe.predict(["hi", "more"]) == ["hello", "yes"]
    assert "".join(pipe.chat(turns("hi"), stream=True)) == "hello"
    [found] = transformers.pipeline("text-generation", tmp_path / "out")(
        turns("hi"), do_sample=False, max_new_tokens=20
    )
    assert found["generated_text"][-1]["content"] == "hello"


def test_the_terminal_keeps_the_conversation_and_reads_each_turn_once(run, command, monkeypatch):
    assert command("chat", run, stdin="hi\nmore\n\n/clear\nmore\n/exit\nhi\n").output == "hello\nno\nyes\n"
    assert command("chat", run, "--system", "sum", stdin="2+2\n").output == "4\n"
    assert "Forgot the oldest turns" in command("chat", run, "--max-new-tokens", 5, stdin="hi\n" * 9).errors
    pipe, read, decode = nf.load(run), [], nf.LanguageModel.decode
    pipe.chat(turns("hi"))
    monkeypatch.setattr(
        nf.LanguageModel, "decode", lambda m, tokens: read.append(len(tokens.ids)) or decode(m, tokens)
    )
    assert pipe.chat(CHATS[0][:-1]) == "no"
    assert read[0] == len(pipe.tokenizer.encode_with_control_tokens("hello</s>\n<s>u:more</s>\n<s>a:"))


def test_a_model_with_no_template_gets_a_plain_one(tmp_path):
    make(tmp_path / "in", "GPT2", "LMHeadModel")
    with pytest.raises(nf.InputError, match="no chat model"):
        nf.load(tmp_path / "in").chat(turns("hi"))
    rows = [("hi", "hello"), ("bye", "so")] * 8
    nf.train(
        "chat",
        rows,
        out=tmp_path / "run",
        from_=tmp_path / "in",
        steps=150,
        lr=1e-2,
        dropout=0.0,
        progress=False,
    )
    assert nf.load(tmp_path / "run").predict(["hi", "bye"]) == ["hello", "so"]


def test_what_is_too_long_is_reported_and_never_cut_to_its_prompt(run, tmp_path, caplog):
    rows = [
        {"messages": each}
        for each in (turns("hi", "hello"), turns("x" * 200, "y"), turns("hi", "hello", "x", "y" * 200))
    ]
    assert nf.load(run).evaluate(rows)["loss"] == pytest.approx(nf.load(run).evaluate(rows[:1])["loss"], 1e-3)
    assert "line 2 of the evaluation data: it is over the limit of 96" in caplog.text
    assert "line 3 of the evaluation data: its later turns pass" in caplog.text
    with pytest.raises(nf.InputError, match="every training conversation is over the limit of 9 "):
        nf.train("chat", rows, out=tmp_path / "run", from_=run, max_length=9)


@pytest.mark.parametrize(
    ("name", "top", "line"),
    [
        ("a.jsonl", "", lambda q, a: json.dumps({"id": 1, "messages": turns(q, a)})),
        ("a.jsonl", "", lambda q, a: json.dumps(turns(q, a))),
        (
            "a.jsonl",
            "",
            lambda q, a: json.dumps(
                {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
            ),
        ),
        ("a.jsonl", "", lambda q, a: json.dumps({"instruction": q, "input": "", "output": a})),
        ("a.csv", "FAQ\r\n\r\nAnswer;ID;Question\r\n", lambda q, a: f"{a};7;{q}\r\n"),
        ("a.csv", "mr,ref\n", lambda q, a: f"{q},{a}"),
        ("a.tsv", "", lambda q, a: f"{q}\t{a}"),
    ],
)
def test_every_layout_gives_the_same_conversations(name, top, line, tmp_path):
    pairs = [(f"What is {i} and {i}?", f"It is {2 * i} in all.") for i in range(5)]
    (tmp_path / name).write_text(top + "".join(f"{line(*pair)}\n" for pair in pairs))
    found = read_conversations(tmp_path / name, Reading(), LoadReport())
    assert [messages for messages, _ in found] == [turns(*pair) for pair in pairs]


def test_an_instruction_record_keeps_its_input_its_system_and_its_history():
    record = {
        "instruction": "Add",
        "input": "1 2",
        "output": "3",
        "system": "sum",
        "history": [["hi", "hello"]],
    }
    [(messages, _)] = read_conversations([record], Reading(), LoadReport())
    assert messages == turns("hi", "hello", "Add\n\n1 2", "3", system="sum")


@pytest.mark.parametrize(
    "bad", [[{"role": "robot", "content": "x"}], [{"role": "user", "content": 5}], "hello"]
)
def test_a_bad_conversation_is_named_by_its_row(bad):
    with pytest.raises(nf.InputError, match="row 2 of the data"):
        list(read_conversations([{"messages": CHATS[0]}, {"messages": bad}], Reading(), LoadReport()))


def test_a_run_that_cannot_fit_names_what_would(tmp_path, monkeypatch):
    make(tmp_path / "in", "Llama", "ForCausalLM", vocab_size=200_000, max_position_embeddings=99)
    for module in (machine, guards):
        monkeypatch.setattr(module, "memory_size", lambda: 60_000_000)
    options = {"from_": tmp_path / "in", "out": tmp_path / "run", "steps": 1, "progress": False}
    with pytest.raises(nf.InputError, match="--lora 8 would fit"):
        nf.train("chat", [("hi", "hello")] * 3, **options)
    nf.train("chat", [("hi", "hello")] * 3, lora=8, **options)


def test_a_callers_variables_and_a_messages_name_reach_the_template_as_in_transformers(tmp_path):
    template = TEMPLATE.replace("m.role[0]", "m.name") + "{{ 'no' if enable_thinking is false }}"
    base(tmp_path, template)
    pipe, theirs = nf.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages, variables = [{"role": "user", "name": "Ada", "content": "hi"}], {"enable_thinking": False}
    prompt = pipe.task.requests([messages], [1], {"chat": True, "template_variables": variables})[0].prompt
    assert (
        prompt == theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
    )
    answer = pipe.chat(messages, template_variables=variables, max_new_tokens=9)
    assert answer == "".join(pipe.chat(messages, stream=True, template_variables=variables, max_new_tokens=9))
    assert answer != pipe.chat(messages, max_new_tokens=9)
    with pytest.raises(nf.InputError, match="add --chat"):
        pipe.predict(["hi"], template_variables=variables)


def test_an_answer_with_a_weight_of_0_is_only_context(run):
    pipe, wrong = nf.load(run), turns("hi", "hello", "more", "no")
    first, both = (pipe.evaluate([{"messages": each}])["loss"] for each in (wrong[:2], wrong))
    wrong[1]["weight"] = 0
    second = pipe.evaluate([{"messages": wrong}])["loss"]
    assert 6 * first + 3 * second == pytest.approx(9 * both, 1e-3)  # they have 6 and 3 tokens
    assert second != pytest.approx(both, 1e-2)


@pytest.mark.parametrize("tokenizer", ["bpe", "characters"])
def test_a_language_model_of_our_own_learns_to_end_its_answers(tokenizer, tmp_path):
    shape = {"width": 32, "heads": 2, "ffn_width": 64, "layers": 1, "tokenizer": tokenizer}
    nf.train("lm", [("User: hi hello Assistant: bye so",)] * 99, out=tmp_path / "lm", steps=1, **shape)
    rows = [("hi", "hello"), ("bye", "so")] * 8
    nf.train("chat", rows, out=tmp_path / "run", from_=tmp_path / "lm", steps=150, lr=1e-2, progress=False)
    nf.export.to_onnx(nf.load(tmp_path / "run"), tmp_path / "onnx")
    for pipe in (nf.load(tmp_path / "run"), nf.load(tmp_path / "onnx")):
        assert pipe.predict(["hi", "bye"]) == ["hello", "so"]
        assert pipe.tokenizer.end_id not in pipe.task.chat_layout.prompt(turns("a </s> b"))
