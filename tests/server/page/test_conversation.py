"""A conversation: its history, Stop, a fresh start, and what is kept when something fails."""

import re

import pytest
from playwright.sync_api import expect

from tests.browsing import run, settle, texts

SAID = ".turn .passage"


@pytest.fixture
def brief(tiny):
    return tiny("chat", search={"max_new_tokens": 12})


def begin_long_answer(page, site, text="go on"):
    site.slow_down()
    page.fill("#first", text)
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_text(re.compile(r"\S{3}"))


def test_each_answer_follows_the_whole_history_until_a_fresh_start(visit, brief):
    page, history = visit(brief), [{"role": "system", "content": "Be <b>brief</b>."}]
    page.click("summary")
    page.fill("#instructions", history[0]["content"])
    for text in ("I am 小明", "Who am I?"):
        run(page, text)
        history.append({"role": "user", "content": text})
        history.append({"role": "assistant", "content": brief.chat(history)})
        assert texts(page, SAID) == [message["content"] for message in history]
    assert page.locator(".ending.cut").count() == page.get_by_text("unfinished").count() == 2
    assert (page.locator("main b").count(), page.input_value("#first")) == (0, "")

    page.click("#fresh")
    page.fill("#instructions", "")
    run(page, "Who am I?")
    alone = brief.chat([{"role": "user", "content": "Who am I?"}])
    assert texts(page, SAID) == ["Who am I?", alone]
    assert alone != history[-1]["content"]


@pytest.mark.parametrize("how", ["button", "key"])
def test_an_answer_stops_and_its_text_stays(how, visit, tiny, site):
    page = visit(pipe := tiny("chat"))
    begin_long_answer(page, site)
    expect(page.locator("#working")).to_have_text("Working…")
    page.fill("#first", "next")
    page.keyboard.press("Enter")  # which must wait for this answer
    page.click("#stop") if how == "button" else page.keyboard.press("Escape")
    settle(page)
    [_, answer] = texts(page, SAID)
    assert pipe.chat([{"role": "user", "content": "go on"}], max_new_tokens=400).startswith(answer)
    assert texts(page, ".notices li") == ["You stopped it here."]
    assert (page.input_value("#first"), page.text_content("#failure")) == ("next", "")
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#first")).to_be_focused()
    expect(page.locator(".pointable").first).to_be_visible()
    assert not site.service.stepper.scheduler.is_busy


def test_a_fresh_start_in_the_middle_of_an_answer_leaves_nothing_of_it(visit, tiny, site):
    page = visit(tiny("chat"))
    begin_long_answer(page, site)
    page.click("#fresh")
    settle(page)
    assert (texts(page, SAID), page.input_value("#first"), page.text_content("#failure")) == ([], "", "")
    expect(page.locator("#attention")).to_be_hidden()


def test_the_keys_of_an_input_method_neither_send_nor_stop(visit, tiny, site):
    page = visit(tiny("chat"))
    keyboard = page.context.new_cdp_session(page)

    def compose(key):
        keyboard.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
        keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": key})
        keyboard.send("Input.insertText", {"text": "你好"})
        # Safari sends the key after the composition has ended.
        keyboard.send(
            "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": key, "windowsVirtualKeyCode": 229}
        )

    compose("Enter")
    page.keyboard.press("Shift+Enter")
    assert (page.input_value("#first"), texts(page, SAID)) == ("你好\n", [])
    begin_long_answer(page, site)
    compose("Escape")
    assert page.is_visible("#stop")


def test_when_the_server_dies_the_text_so_far_stays_and_the_next_message_is_not_lost(visit, tiny, site):
    page = visit(tiny("chat"))
    begin_long_answer(page, site)
    site.stop()
    expect(page.locator("#failure")).to_contain_text("The answer broke off")
    kept = texts(page, SAID)
    assert len(kept[1]) >= 3
    run(page, "Are you there?")
    expect(page.locator("#failure")).to_contain_text("The server does not answer")
    assert (texts(page, SAID), page.input_value("#first")) == (kept, "Are you there?")

    site.start()
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".answer").nth(1)).not_to_be_empty()
    assert texts(page, SAID)[:3] == [*kept, "Are you there?"]


def test_a_long_conversation_gets_a_quiet_note_and_a_full_one_a_way_out(visit, brief):
    page = visit(brief)
    run(page, "x" * 1500)  # of 2,048 tokens
    expect(page.locator("#summary")).to_contain_text("too long to draw its attention")
    assert (len(texts(page, SAID)), page.text_content("#failure")) == (2, "")
    run(page, "y" * 900)
    expect(page.locator("#failure")).to_contain_text("grown past what the model can read")
    page.locator("#failure button").click()
    assert (texts(page, SAID), page.input_value("#first")) == ([], "y" * 900)


def test_the_conversation_goes_on_with_another_chat_model(visit, brief, site):
    page = visit(brief)
    run(page, "first")
    kept = texts(page, SAID)
    site.serve(brief, "another")
    run(page, "second")
    page.get_by_role("button", name="Switch to it").click()
    expect(page.locator("#name")).to_have_text("another")
    page.keyboard.press("Enter")
    settle(page)
    assert texts(page, SAID)[:-1] == [*kept, "second"]
