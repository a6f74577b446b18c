"""Random models know no JSON, so whatever is well formed here is the grammar's doing."""

import json
import re
import sys
from contextlib import nullcontext
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import numbaformer as nf
from bench.schemas import random_case
from numbaformer.inference import json_schema, speculative
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.grammar import GrammarError, Lark
from numbaformer.inference.json_schema import json_rule
from numbaformer.inference.scheduler import Budget, Scheduler
from numbaformer.kernels import get_backend
from numbaformer.pipeline import Pipeline
from numbaformer.tasks.lm import CausalLM
from numbaformer.tasks.translate import Translate
from numbaformer.text.tokenizer import Tokenizer
from tests.pretrained.checkpoints import TRANSLATORS, make

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "城市": {"enum": ["北京", "北市", "no"]},
        "scores": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
        "note": {"type": "boolean"},
    },
    "required": ["name", "城市", "scores"],
}
TEXTS = [
    '{"name": "Ann", "城市": "北京", "scores": [1, 20]}',
    "the cat says yes, or no: 2024-01-03",
    "我爱北京。true false",
] * 3
PROMPTS = ["the cat", "yes", "北京", "no: 20", "or"]
SHAPE = {"width": 32, "heads": 2, "ffn_width": 48, "decoder_layers": 1, "max_length": 400}
WAYS = [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3}, {"temperature": 2.0, "top_p": 0.8}]
WAYS += [
    {"beams": 3},
    {"beams": 2, "early_stopping": "enough"},
    {"repetition_penalty": 2.0, "min_new_tokens": 90},
]


def own_model(size=400, characters=False, ends=True, **shape):
    tokenizer = Tokenizer.learn(TEXTS, size, characters=characters, template="stream")
    model = nf.LanguageModel(nf.Config(vocab_size=tokenizer.vocab_size, **SHAPE | shape))
    task = CausalLM(tokenizer, model.config.max_length, end_id=tokenizer.end_id if ends else None)
    return Pipeline(task, NativeEngine(model), model)


@pytest.fixture(scope="module")
def pipe():
    return own_model()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its vocabulary is of bytes, and its model has more ids than that."""
    make(folder := tmp_path_factory.mktemp("qwen"), "Qwen2", "ForCausalLM", max_position_embeddings=400)
    return nf.load(folder)


def assert_valid(results, schema=SCHEMA):
    for each in results:
        assert "length" not in [notice["code"] for notice in each.get("notices", ())]
        jsonschema.validate(json.loads(each["prediction"]), schema)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_every_search_writes_what_the_schema_says_and_invents_no_key(way, pipe, checkpoint):
    for each in (pipe, checkpoint):
        found = each.predict_details(PROMPTS, schema=SCHEMA, **way)
        assert_valid(found, {**SCHEMA, "additionalProperties": False})


@pytest.mark.parametrize(
    "kind",
    [{"characters": True}, {"size": 60, "characters": True}, {"ends": False}, {"recurrence": "lstm"}],
    ids=["characters", "no bytes", "no end token", "recurrent"],
)
def test_our_own_vocabularies_and_models_are_held_too(kind):
    pipe = own_model(**kind)
    assert_valid(pipe.predict_details(PROMPTS, schema=SCHEMA, temperature=1))
    assert set(pipe.predict(PROMPTS * 4, choices=["北京", "我爱"], temperature=1)) == {"北京", "我爱"}


def test_seeded_schemas_pass_an_outside_validator(pipe):
    for seed in range(25):
        schema, _ = random_case(seed)
        assert_valid(pipe.predict_details(["yes"], schema=schema, temperature=1, max_new_tokens=2000), schema)


@pytest.mark.parametrize(
    "regex", [r"\d{4}-\d\d-\d\d", r"[a-c ]{5}", r" yes|no", r"^(北|南)京?/\.$", r"x{0,3}"]
)
def test_an_answer_matches_its_regex_as_a_whole(regex, pipe, checkpoint):
    for each in (pipe, checkpoint):
        found = each.predict(PROMPTS * 3, regex=regex, temperature=1)
        assert all(re.fullmatch(regex, text, re.ASCII) for text in found)
        assert len(set(found)) > 1


def test_a_choice_may_begin_another_and_its_confidence_is_its_probability(checkpoint):
    choices = ["y", "yes", ' "no"']
    found = checkpoint.predict_details(["a"] * 600, choices=choices, temperature=1)
    assert {each["prediction"] for each in found} == set(choices)
    # Each way of spelling a choice, with or without a space first, has a confidence of its own.
    ways = {(each["prediction"], round(each["confidence"], 5)) for each in found}
    assert 0.97 < sum(confidence for _, confidence in ways) < 1.0001


def test_greedy_search_takes_the_best_token_that_a_pattern_allows(checkpoint):
    ids, text = checkpoint.tokenizer.encode("the"), ""
    digits = [checkpoint.tokenizer.encode(digit)[0] for digit in "0123456789"]
    [found] = checkpoint.predict(["the"], grammar=Lark("start: /[0-9]{6}/"))
    for _ in range(6):
        best = checkpoint.engine.logits([ids])[-1, digits].argmax()
        ids, text = [*ids, digits[best]], text + str(best)
    assert found == text


@pytest.mark.parametrize("kind", [{}, {"recurrence": "lstm"}], ids=["attention", "recurrent"])
def test_forced_tokens_take_no_pass_of_their_own_and_change_no_score(kind, monkeypatch):
    pipe, passes, forward = own_model(**kind), [], Decoder._forward
    monkeypatch.setattr(type(get_backend("cpu")), "capture", lambda _: nullcontext())
    monkeypatch.setattr(Decoder, "_forward", lambda *given: passes.append(1) or forward(*given))
    grammar = Lark('start: "the cat says yes, or no: the cat says:" /[0-9]/')
    [found] = pipe.predict_details(["or"], grammar=grammar, logprobs=10)
    *before, last = found["logprobs"]
    assert len(passes) == 2 < len(before) - 5

    logits = pipe.engine.logits([pipe.tokenizer.encode("or") + [each["id"] for each in before]])[-1]
    gaps = [each["logprob"] - logits[each["id"]] for each in last["top"]]
    assert len(gaps) == 10
    assert np.ptp(gaps) < 1e-4


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_answer_has_the_same_bits_alone_in_company_and_with_drafts(precision, pipe, monkeypatch):
    monkeypatch.setattr(speculative, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(type(get_backend("cpu")), "has_quick_int8", True)
    engine, forms = (
        NativeEngine(pipe.model, precision),
        [{"schema": SCHEMA}, {}, {"regex": "(ab){9}c{1,3}d+"}],
    )

    def requests(**more):
        options = [{**forms[i % 3], "max_new_tokens": 50, **more} for i in range(len(PROMPTS))]
        return [pipe.task.requests([text], [1], own)[0] for text, own in zip(PROMPTS, options, strict=True)]

    def run(requests, every):
        scheduler = Scheduler(engine.continuous_runner(8, 999), Budget(), is_interactive=True)
        for request in requests:
            scheduler.waiting.append(request)
            for _ in range(every):
                scheduler.is_busy and scheduler.step()
        while scheduler.is_busy:
            scheduler.step()
        return [(each.tokens, each.log_prob) for each in requests]

    alone = run(requests(speculate=False), 99)
    assert run(requests(), 99) == run(requests(), 4) == run(requests(), 0) == alone


def test_a_stream_and_an_export_write_the_same(checkpoint, tmp_path):
    expected = checkpoint.predict(PROMPTS, schema=SCHEMA)
    assert ["".join(checkpoint.stream(each, schema=SCHEMA)) for each in PROMPTS] == expected
    nf.export.to_onnx(checkpoint, tmp_path / "onnx")
    export = nf.load(tmp_path / "onnx")
    assert export.predict(PROMPTS, schema=SCHEMA) == expected
    assert export.predict(PROMPTS[:1], schema=SCHEMA) == expected[:1]


@pytest.mark.parametrize("family", [*TRANSLATORS, None], ids=["T5", "Bart", "Marian", "ours"])
def test_a_translator_is_held_too(family, tmp_path):
    if family:
        make(tmp_path, *family)
        pipe = nf.load(tmp_path)
    else:
        tokenizer = Tokenizer.learn(TEXTS, 400)
        model = nf.Seq2Seq(nf.Config(vocab_size=tokenizer.vocab_size, encoder_layers=1, **SHAPE))
        pipe = Pipeline(Translate(tokenizer, 400, sentence_language="en"), NativeEngine(model), model)
    regex, sources = "the (cat|hat) eats [aeo]{2,3}", ["the cat. The hat.", "a", "he eats"]
    for way in ({}, {"beams": 2}, {"temperature": 1}):
        found = pipe.predict(sources, regex=regex, **way)
        assert all(re.fullmatch(regex, text) for text in found)
    if family is None:
        assert_valid(pipe.predict_details(sources, schema=SCHEMA))
        nf.export.to_onnx(pipe, tmp_path / "onnx")
        assert nf.load(tmp_path / "onnx").predict(sources, schema=SCHEMA) == pipe.predict(
            sources, schema=SCHEMA
        )


def test_only_an_answer_that_the_limit_cuts_is_marked(pipe, caplog):
    [whole] = pipe.predict_details(["or"], schema=SCHEMA, logprobs=0)
    count = len(whole["logprobs"])
    assert "notices" not in pipe.predict_details(["or"], schema=SCHEMA, max_new_tokens=count)[0]
    for limit in (2, 3, count - 1):
        [cut] = pipe.predict_details(["or"], schema=SCHEMA, max_new_tokens=limit, logprobs=0)
        assert [each["code"] for each in cut["notices"]] == ["length"]
        assert cut["logprobs"] == whole["logprobs"][:limit]
    pipe.predict(["or"], schema=SCHEMA, max_new_tokens=2)
    assert "unfinished" in caplog.text


def test_an_answer_may_outgrow_the_context():
    assert_valid(own_model(max_length=12).predict_details(PROMPTS, schema=SCHEMA, temperature=1))


def test_a_model_that_loves_white_space_cannot_pad_its_json(checkpoint):
    bias = {checkpoint.tokenizer.encode(space)[0]: 100 for space in " \n\t"}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    [found] = checkpoint.predict(["a"], schema=schema, logit_bias=bias)
    assert found == json.dumps(json.loads(found))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9, description="That are left.")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: Cat | None = None


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_pydantic_class_is_a_schema(pipe):
    found = pipe.predict(PROMPTS * 4, schema=Owner, temperature=1)
    assert {type(Owner.model_validate_json(text).pet) for text in found} == {Cat, Dog}


def test_schemas_that_are_merged_keep_each_others_keys(pipe):
    parts = [{"properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]
    schema = {"type": "object", "allOf": parts}
    closing = {pipe.tokenizer.encode("}")[0]: 100}
    assert_valid(pipe.predict_details(PROMPTS, schema=schema, logit_bias=closing), schema)


def test_a_grammar_may_wrap_a_schema_and_name_a_control_token(pipe):
    grammar = Lark(f'start: <[{pipe.tokenizer.start_id}]> "call " value "!"\nvalue: {json_rule(SCHEMA)}')
    [found] = pipe.predict(["or"], grammar=grammar)
    assert_valid([{"prediction": re.fullmatch("call (.*)!", found, re.DOTALL)[1]}])


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schema": {"properties": {"a": {"uniqueItems": True}}}}, "'uniqueItems' at #/properties/a"),
        ({"schema": {"type": "object", "requierd": ["a"]}}, "'requierd'"),
        ({"schema": {"name": "string"}}, "'name'"),
        ({"schema": {"properties": {"name": "string"}}}, "'string' at #/properties/name"),
        ({"schema": {"$ref": "other.json#/a"}}, "Nothing is fetched"),
        ({"schema": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"enum": ["x" * json_schema.MOST_CHARACTERS]}}, "may have 100,000"),
        ({"schema": nested(33)}, "more than 32 deep"),
        (
            {"schema": {"$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)}}},
            "3,000 different",
        ),
        ({"regex": "((a{1000}){1000}){1000}"}, "too complex"),
        ({"schema": False}, "no answer"),
        ({"schema": {"enum": [{1}]}}, "not JSON"),
        ({"schema": __file__}, "not valid JSON"),
        ({"schema": int}, "pydantic"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a" * 10_001}, "may have 10,000"),
        ({"choices": "yes,no"}, "a list"),
        ({"choices": []}, "a list"),
        ({"choices": ["a"] * 10_001}, "10,000 choices"),
        ({"grammar": "start: /a/"}, "Lark object"),
        ({"regex": "a", "choices": ["a"]}, "only one of regex and choices"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(options, named, pipe):
    with pytest.raises(GrammarError, match=re.escape(named)):
        pipe.predict(["or"], **options)


def test_what_a_vocabulary_cannot_write_is_refused():
    pipe = own_model(size=60, characters=True)
    with pytest.raises(GrammarError, match="cannot write '海'"):
        pipe.predict(["or"], choices=["北京", "海"])
    with pytest.raises(GrammarError, match="cannot write what the regex needs after '北'"):
        pipe.predict(["or"], regex="北[上海]")


def test_without_llguidance_the_extra_is_named(pipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(GrammarError, match=r"\.\[structured\]"):
        pipe.predict(["or"], regex="never compiled")


def test_bias_and_penalties_follow_openais_formula(checkpoint):
    prompt, bias = checkpoint.tokenizer.encode("the"), {"70": 4.5, 71: 4, 72: -100}
    options = {"logit_bias": bias, "presence_penalty": 0.7, "frequency_penalty": 0.3, "max_new_tokens": 12}
    [found] = checkpoint.predict_details(["the"], logprobs=3, **options)
    written = []
    for each in found["logprobs"]:
        logits = checkpoint.engine.logits([prompt + written])[-1].astype(float)
        counts = np.bincount(written, minlength=len(logits))
        logits[[70, 71, 72]] += 4.5, 4, -100
        logits -= 0.3 * counts + 0.7 * (counts > 0)
        log_probs = logits - np.log(np.exp(logits).sum())
        best = np.argsort(-log_probs)[:3].tolist()
        assert [other["id"] for other in each["top"]] == best
        assert [other["logprob"] for other in each["top"]] == pytest.approx(log_probs[best], abs=1e-4)
        assert (each["id"], each["logprob"]) == (best[0], each["top"][0]["logprob"])
        written.append(each["id"])
    assert 1 < written.count(70) < len(written) == 12


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": [1]},
        {"logprobs": 21},
        {"logprobs": 1, "beams": 2},
        {"presence_penalty": 3},
        {"no_repeat_ngram_size": 2, "regex": "a"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, pipe):
    with pytest.raises(nf.InputError, match=next(iter(options))):
        pipe.predict(["or"], **options)
