"""Attention on the text itself: which token lights which, and what holds while the choices change."""

import numpy as np
import pytest
from playwright.sync_api import expect

import numbaformer as nf
from numbaformer.text.demo_sentences import HELD_OUT, sentence_pairs
from numbaformer.text.tokenizer import Tokenizer
from tests.browsing import run, settle, texts
from tests.pipeline.untrained import untrained
from tests.pretrained.checkpoints import make

SENTENCES = {"They sing here.": "他们在这里唱歌。", HELD_OUT[0]: HELD_OUT[1], "Do you work?": "你工作吗？"}
IS_UNCOVERED = """node => {
    const { x, y } = node.getBoundingClientRect();
    return document.elementFromPoint(x + 2, y + 9) === node;
}"""


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """From English words to Chinese characters."""
    folder, pairs = tmp_path_factory.mktemp("translator"), sentence_pairs()
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    vocabulary = Tokenizer.learn([text for a, b in pairs for text in (a, "。".join(b))], 1000)
    vocabulary.save(folder / "vocabulary.json")
    options = {"width": 64, "layers": 2, "epochs": 3, "lr": 3e-3, "hold": 0.0, "weight_decay": 0.01}
    options |= {"tokenizer": folder / "vocabulary.json", "precision": "float32", "progress": False}
    return nf.train("translate", folder / "pairs.tsv", out=folder / "model", **options)


def lit(page, passage):
    """How strongly each token of that passage is lit, from 0 to 1."""
    tokens = page.locator(".passage").nth(passage).locator(".token")
    return np.array(tokens.evaluate_all("all => all.map(each => +each.style.getPropertyValue('--weight'))"))


def choose(page, **menus):
    for name, value in menus.items():
        page.select_option(f"#{name}", str(value))
        settle(page)


def chosen(page):
    return [page.input_value(f"#{name}") for name in ("kind", "layer", "head")]


def test_a_character_lights_the_word_that_wrote_it_in_its_own_sentence(visit, translator):
    page = visit(translator)
    run(page, " ".join(SENTENCES))
    assert texts(page, ".answer") == ["".join(SENTENCES.values())]
    page.locator(".token", has_text="工").first.hover()
    expect(page.locator("#summary")).to_contain_text("工 attends to work")

    alone = translator.inspect(*HELD_OUT)
    wrote_it = alone.cross[-1].weights.mean(0)[alone.target_tokens.index("工") - 1, :-1]  # without </s>
    expected = np.r_[np.zeros(4), wrote_it / wrote_it.max(), np.zeros(4)]
    np.testing.assert_allclose(lit(page, 1), expected, atol=2e-3)


def test_the_token_and_the_choices_hold(visit, translator):
    page = visit(translator, viewport={"width": 1200, "height": 800})
    run(page, HELD_OUT[0])
    page.locator(".token", has_text="工").click()
    page.locator(".token", has_text="为").hover()  # on the way to the menus
    choose(page, layer=1, head=2)
    alone = translator.inspect(*HELD_OUT)
    wrote_it = alone.cross[0].weights[1, alone.target_tokens.index("工") - 1, :-1]
    np.testing.assert_allclose(lit(page, 1), wrote_it / wrote_it.max(), atol=2e-3)

    for kind in ("decoder", "encoder", "cross"):
        choose(page, kind=kind)
        assert chosen(page) == [kind, "1", "2"]
        assert texts(page, ".held") == ["工"] * (kind != "encoder")
    choose(page, kind="decoder")
    assert list(lit(page, 0) > 0) == [character in "为什么我们要" for character in HELD_OUT[1]]
    page.click("#run")
    settle(page)
    assert (chosen(page), texts(page, ".held")) == (["decoder", "1", "2"], ["工"])

    page.uncheck("#attend")
    assert (texts(page, ".token"), texts(page, ".answer")) == ([], [HELD_OUT[1]])


def test_a_kind_with_fewer_layers_shows_its_last(visit, tmp_path):
    make(tmp_path, "T5", "ForConditionalGeneration")  # with three layers, and two in its decoder
    pipe = nf.load(tmp_path)
    page = visit(pipe)
    expect(page.get_by_label("An instruction and a text")).to_be_focused()
    run(page, "the cat")
    choose(page, kind="encoder", layer=3)
    choose(page, kind="cross")
    assert chosen(page) == ["cross", "2", ""]
    assert "Point at" in page.text_content("#summary")


def test_a_paragraph_is_in_view_with_its_highlights_by_touch_on_a_phone(visit, translator):
    page = visit(translator, has_touch=True, is_mobile=True)
    run(page, " ".join(["They sing here."] * 60 + [HELD_OUT[0]]))
    token = page.locator(".token", has_text="工")
    token.tap()
    for each in (
        token,
        page.locator(".token", has_text="work"),
        page.locator("#summary"),
        page.locator("#layer"),
    ):
        expect(each).to_be_in_viewport(ratio=0.95)
    expect(page.locator("#summary")).to_contain_text("工 attends to work")
    assert page.locator(".token", has_text="work").evaluate(IS_UNCOVERED)


def test_every_arrow_key_moves_and_the_focus_stays(visit, tiny):
    page = visit(tiny("classify"))
    run(page, "abc\ndef\nghi")
    page.focus("#run")
    page.keyboard.press("Tab")
    found = texts(page, ".held")
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowLeft", "ArrowUp", "End", "Home"):
        page.keyboard.press(key)
        found += texts(page, ".held")
    assert "".join(found) == "abehhgdia"

    page.focus("#layer")
    page.keyboard.press("ArrowUp")
    settle(page)
    expect(page.locator("#layer")).to_be_focused()
    assert (page.input_value("#layer"), texts(page, ".held")) == ("1", ["a"])
    page.focus(".passage")
    page.keyboard.press("Escape")
    assert not lit(page, 0).any()


def test_an_answer_lights_earlier_turns_from_the_very_tokens_that_were_written(visit, tiny):
    page = visit(tiny("chat", search={"max_new_tokens": 12}))
    run(page, "I am 小明")
    with page.expect_response("**/attention") as mapped:
        run(page, "Who?")
    assert len(mapped.value.request.post_data_json["answer_ids"]) == 12
    assert texts(page, ".turn.user .token") == list("Iam小明Who?")
    assert page.locator(".pointable").count() == page.locator(".turn:last-child .pointable").count() > 0
    page.locator(".pointable").first.hover()
    assert lit(page, 0).all()
    assert not lit(page, 3).any()


def test_a_model_with_no_attention_has_no_panel(visit):
    page = visit(untrained("mlm", recurrence="lstm", decoder_layers=0))
    run(page, "a [MASK]")
    assert (page.is_visible("#attention"), page.text_content("#failure")) == (False, "")
    assert page.locator(".bar").count() == 5
