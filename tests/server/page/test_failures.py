"""Each failure says what happened and what to do, and keeps what was typed and the last result."""

import threading

import pytest
from playwright.sync_api import expect

from numbaformer.server import app, limits
from numbaformer.tasks.classify import Classify
from tests.browsing import bars, run, settle, texts


def test_the_key_is_asked_for_calmly_and_a_wrong_one_is_called_wrong(visit, tiny, site):
    page = visit(pipe := tiny("classify"), key="right key")
    expect(page.locator(".alert.neutral")).to_contain_text("This server asks for a key")
    for wrong in ("wrong", "密钥", "clé"):
        page.fill("#key", wrong)
        page.keyboard.press("Enter")
        expect(page.locator(".alert:not(.neutral)")).to_contain_text("That key is not right")
        expect(page.locator("#key")).to_have_value(wrong)
    page.fill("#key", " right key ")
    page.keyboard.press("Enter")
    run(page, "good")
    assert (len(bars(page)), page.text_content("#failure")) == (2, "")

    site.serve(pipe, key="a new key")
    run(page, "typed")
    page.fill("#key", "a new key")
    page.keyboard.press("Enter")
    expect(page.locator(".passage")).to_have_text("typed")


def test_a_stopped_server_leaves_the_result_and_the_layer_that_it_shows(visit, tiny, site, monkeypatch):
    page = visit(tiny("classify"))
    failure = page.locator("#failure")
    run(page, "good")
    page.locator(".token").first.click()
    result, summary = bars(page), page.text_content("#summary")

    site.stop()
    page.select_option("#layer", "1")
    expect(failure).to_contain_text("The server does not answer. Check that it is running")
    assert (page.input_value("#layer"), page.text_content("#summary")) == ("2", summary)
    site.start()
    page.get_by_role("button", name="Try again").click()
    settle(page)
    assert (page.input_value("#layer"), failure.text_content()) == ("1", "")
    assert page.text_content("#summary") != summary

    site.stop()
    run(page, "typed")
    expect(failure).to_contain_text("The server does not answer")
    assert (bars(page), page.input_value("#first")) == (result, "typed")

    monkeypatch.setattr(app, "_STARTED", 1)  # its weights might now be others
    site.start()
    page.select_option("#layer", "2")
    expect(failure).to_contain_text("restarted after it gave this result")
    run(page, "typed")
    assert (texts(page, ".token"), failure.text_content()) == (list("typed"), "")


def test_another_model_is_named_and_takes_over_what_was_typed(visit, tiny, site):
    page = visit(tiny("classify"))
    run(page, "good")
    result = bars(page)
    site.serve(tiny("tag"), "<b>tagger")
    page.select_option("#layer", "1")
    expect(page.locator("#failure")).to_contain_text("now runs another model, <b>tagger")
    run(page, "typed")
    expect(page.locator("#failure")).to_contain_text("now runs another model")
    assert (bars(page), page.input_value("#layer")) == (result, "2")

    page.get_by_role("button", name="Switch to it").click()
    page.get_by_role("button", name="Find entities").click()
    expect(page.locator(".token").first).to_have_text("typed")
    assert (page.text_content("#name"), page.input_value("#first")) == ("<b>tagger", "typed")


def test_a_wait_shows_and_can_be_stopped(visit, tiny, monkeypatch):
    page, released = visit(tiny("classify")), threading.Event()
    run(page, "good")
    result, predict = bars(page), Classify.predict
    monkeypatch.setattr(Classify, "predict", lambda *given: released.wait(30) and predict(*given))
    page.fill("#first", "slow")
    page.click("#run")
    expect(page.locator("#working")).to_have_text("Working…")
    page.click("#stop")
    released.set()
    settle(page)
    assert (bars(page), page.text_content("#working"), page.text_content("#failure")) == (result, "", "")


@pytest.mark.parametrize("task", ["classify", "embed", "lm", "chat"])
def test_only_spaces_get_the_same_message_in_each_kind_of_form(task, visit, tiny):
    page = visit(tiny(task))
    run(page, " \t\u3000\n")
    expect(page.locator("#failure")).to_contain_text("is empty. Type or paste some text there.")
    expect(page.locator("#first")).to_be_focused()
    if task == "embed":
        run(page, "a query", "")
        expect(page.locator("#failure")).to_contain_text("“Passages, one a line” is empty")
        expect(page.locator("#second")).to_be_focused()


def test_a_refusal_a_full_queue_a_fault_and_a_proxy_each_say_what_to_do(visit, tiny, monkeypatch):
    page = visit(pipe := tiny("translate"))
    failure = page.locator("#failure")
    run(page, "x" * 300)
    expect(failure).to_contain_text("Shorten it, and try again")
    expect(failure).to_contain_text("reads at most 200 tokens")
    page.route("**/attention", lambda route: route.abort())
    run(page, "a")
    expect(page.locator("#summary")).to_contain_text("could not be fetched")
    assert (len(texts(page, ".answer")), failure.text_content()) == (1, "")
    monkeypatch.setattr(type(pipe.task), "predict", lambda *_: 1 / 0)
    run(page, "a")
    expect(failure).to_contain_text("Something went wrong")
    monkeypatch.setattr(limits, "REQUESTS", 0)
    run(page, "a")
    expect(failure).to_contain_text("The server is busy with other requests. Wait a moment")
    page.route("**/predict", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    run(page, "a")
    expect(failure).to_contain_text("The server does not answer")


def test_a_text_that_is_read_in_windows_keeps_its_result_and_gets_a_quiet_note(visit, tiny):
    page = visit(tiny("classify"))
    for repeats in (50, 600):
        run(page, "a b " * repeats)
        expect(page.locator("#summary")).to_contain_text("too long to draw its attention")
        assert (len(bars(page)), page.text_content("#failure")) == (2, "")
