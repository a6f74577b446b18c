"""`/attention` gives the passes that made a result, and says where each token lies."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer.server.service import Service
from numbaformer.text.places import offsets_in
from tests.server.clients import post, user


def spelled(places, *texts):
    return [place and texts[place[0]][place[1] : place[2]] for place in places]


def theirs(kind, folder):
    return kind.from_pretrained(folder, attn_implementation="eager")


def test_a_row_is_the_attention_that_transformers_had_as_it_wrote_that_token(folders, in_process):
    service, messages = (
        in_process("chat"),
        [*user("user a"), {"role": "assistant", "content": "a"}, *user("好")],
    )
    prompt = service.pipe.task.chat_layout.prompt(messages)
    model = theirs(transformers.AutoModelForCausalLM, folders / "chat")
    # A space and a letter, which the tokenizer itself would have joined.
    written = [*service.pipe.tokenizer.encode("b ", special_tokens=False), prompt[-2]]
    body = {"messages": messages, "answer": "b a", "answer_ids": written, "layer": 1, "head": 4}
    _, found = post(service, "/attention", body)

    texts = "user a", "a", "好", "b a"
    assert "".join(filter(None, spelled(found["key_places"], *texts))) == "useraa好好好ba"
    assert [place[0] for place in found["key_places"] if place] == [0] * 5 + [1] + [2] * 3 + [3] * 2
    rows = [row for row, place in enumerate(found["query_places"]) if place]
    for row, count in zip(rows, (0, 2), strict=True):  # of the tokens before it
        before = torch.tensor([prompt + written[:count]])
        expected = model(before, output_attentions=True).attentions[0][0, 3, -1].detach()
        np.testing.assert_allclose(found["weights"][row][: len(expected)], expected, atol=2e-4)


def test_each_sentence_has_its_own_pass_with_the_tokens_that_beam_search_wrote(folders):
    base = nf.load(folders / "translate")
    task = replace(base.task.with_beams(3), sentence_language="en", prefix="to: ")
    pipe, sentences = nf.Pipeline(task, base.engine, base.model), ["One cat.", "Two dogs ran."]
    text = f" {sentences[0]}\n\n{sentences[1]}"
    [answer] = pipe.predict([text])
    with closing(Service(pipe, "translator")) as service:
        _, found = post(service, "/attention", {"text": text, "answer": answer})
    assert "".join(filter(None, spelled(found["key_places"], text))) == "Onecat.Twodogsran."

    model, weights = (
        theirs(transformers.AutoModelForSeq2SeqLM, folders / "translate"),
        np.array(found["weights"]),
    )
    for sentence in sentences:
        source = torch.tensor([pipe.tokenizer.encode(f"to: {sentence}")])
        target = model.generate(source, num_beams=3)[:, :-1]
        layers = model(source, decoder_input_ids=target, output_attentions=True).cross_attentions
        expected = layers[-1][0].mean(0).detach()
        rows, columns = expected.shape
        np.testing.assert_allclose(weights[:rows, :columns], expected, atol=2e-4)
        assert not weights[:rows, columns:].any()
        weights = weights[rows:, columns:]
    assert weights.size == 0


def test_a_reranker_reads_the_query_with_each_document_and_an_embedder_reads_each_alone(in_process):
    texts = "q", " ab", "c"
    for task, expected in (("score", "-q-ab--q-c-"), ("embed", "-q--ab--c-")):
        _, found = post(in_process(task), "/attention", {"text": texts[0], "documents": texts[1:]})
        assert "".join(each or "-" for each in spelled(found["key_places"], *texts)) == expected
        np.testing.assert_allclose(np.sum(found["weights"], 1), 1, atol=1e-3)


def test_tokens_are_found_in_a_text_that_differs_from_what_they_spell(folders):
    tokenizer, text = nf.load(folders / "chat").tokenizer, " e\u0301 x  y"
    ids = tokenizer.encode("é x y", special_tokens=False)
    assert [text[start:end] for start, end in offsets_in(text, ids, tokenizer) if end] == ["x", "y"]


@pytest.mark.parametrize(
    ("task", "body", "param"),
    [
        ("chat", {}, "text"),
        ("chat", {"text": "a", "messages": user("a")}, "text"),
        ("chat", {"text": ["a", "b"]}, "text"),
        ("chat", {"text": "a", "answer_ids": [270]}, "answer_ids"),
        ("chat", {"text": "a", "answer_ids": [-1]}, "answer_ids"),
        ("chat", {"text": "a", "answer_ids": [7] * 1025}, "text"),
        ("chat", {"messages": user("") * 129}, "text"),
        ("chat", {"text": "a", "documents": ["b"]}, None),
        ("lm", {"text": ""}, "text"),
        ("lm", {"messages": user("a")}, None),
        ("classify", {"messages": user("a")}, None),
        ("classify", {"text": "a", "layer": 3}, "layer"),
        ("classify", {"text": "a", "kind": "cross"}, "kind"),
        ("score", {"text": "a " * 40, "documents": ["b"] * 30}, "text"),
        ("translate", {"text": ["a", "b"]}, None),
    ],
)
def test_what_cannot_be_mapped_is_refused(task, body, param, in_process):
    status, found = post(in_process(task), "/attention", body)
    assert (status, found["error"]["param"]) == (400, param)
