"""What the tasks that write text share: their notices, and their options at the extremes."""

import pytest

import numbaformer as nf
from tests.pretrained.checkpoints import edit, make


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """It has a context of 48 tokens, a token for each character, and never ends a text."""
    make(folder := tmp_path_factory.mktemp("lm"), "GPT2", "LMHeadModel", eos_token_id=269)
    edit(folder, "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    edit(folder, "generation_config.json", suppress_tokens=[269], _from_model_config=False)
    return folder


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    make(folder := tmp_path_factory.mktemp("translator"), "T5", "ForConditionalGeneration")
    return nf.load(folder)


def codes(results):
    return [[notice["code"] for notice in each.get("notices", ())] for each in results]


def test_a_continuation_says_that_it_was_cut_and_that_its_prompt_slid_out(lm, caplog):
    pipe, options = nf.load(lm), {"chat": False, "max_new_tokens": 9}
    caplog.clear()
    found = pipe.predict_details(["x" * 40, "x" * 41], **options)
    assert codes(found) == [["length"], ["context", "length"]]
    assert codes(pipe.predict_details(["x" * 40], stop=found[0]["prediction"][0], **options)) == [[]]
    assert not caplog.records


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_only_an_answer_is_warned_of_for_reaching_its_limit(lm, chat, is_streamed, caplog):
    pipe = nf.load(lm)
    list(pipe.stream("x", chat=chat) if is_streamed else pipe.predict(["x"], chat=chat))
    assert caplog.text.count("Line 1: The text is unfinished") == chat
    assert caplog.text.count("Line 1: The text outgrew the model's context of 48 tokens") == 1


def test_a_translation_says_that_it_was_cut_and_that_its_source_is_unknown(translator, caplog):
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    found = translator.predict_details(["", "the cat", "the สวัสดีตอนเช้า"], **options)
    assert codes(found) == [[], ["length"], ["unknown_text", "length"]]
    assert not caplog.records
    translator.evaluate([("the cat", "a"), ("the สวัสดีตอนเช้า", "b")], **options)
    assert "Line 2 of the evaluation data: The model's vocabulary cannot spell" in caplog.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("extreme", "strong"),
    [
        ({"temperature": 5e-324}, {}),
        ({"temperature": 5e-324, "top_k": 5}, {}),
        ({"temperature": 1e308, "min_p": 0.5}, {"temperature": 1e15}),
        ({"repetition_penalty": 1e308}, {"repetition_penalty": 1e9}),
        ({"repetition_penalty": 1e-308, "temperature": 1e-308}, {"repetition_penalty": 1e-9}),
    ],
    ids=str,
)
def test_an_extreme_option_writes_what_a_strong_one_does(lm, extreme, strong):
    pipe, options = nf.load(lm), {"chat": False, "max_new_tokens": 9}
    assert pipe.predict(["cat"], **extreme, **options) == pipe.predict(["cat"], **strong, **options)


def test_a_limit_beyond_any_integer_type_is_no_limit(translator):
    assert translator.predict(["a"], max_new_tokens=10**30) == translator.predict(["a"], max_new_tokens=999)


def test_a_checkpoints_filters_apply_only_once_the_caller_samples(lm):
    pipe, options = nf.load(lm), {"chat": False, "max_new_tokens": 9}
    greedy, sampled = (pipe.predict(["cat"], temperature=each, **options) for each in (0, 5))
    pipe.task.search["min_p"] = 1.0
    assert pipe.predict(["cat"], **options) == greedy != sampled
    assert pipe.predict(["cat"], temperature=5, **options) == greedy
    assert pipe.predict(["cat"], temperature=5, min_p=0, **options) == sampled
