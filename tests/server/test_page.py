"""The page in a real browser, for each task, on a phone's width and by keyboard."""

import pytest
from playwright.sync_api import expect

from tests.server.clients import call, user
from tests.server.conftest import MODELS, serving

TEXT = "<img src=x onerror=alert(1)>😀好"


def opened(browser, server):
    """The page, and a list of whatever it should not have done."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("dialog", faults.append)
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request))
    page.goto(server.url)
    return page, faults


@pytest.mark.parametrize("task", MODELS)
def test_each_task_shows_its_result_and_its_attention_and_text_stays_text(task, served, browser):
    server = served(task)
    (page, faults), pipe, text = opened(browser, server), server.pipe, TEXT[14:] if task == "lm" else TEXT
    text += " [MASK]" * (task == "mlm")
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.insert_text(text)
    if task == "embed":
        page.keyboard.press("Tab")
        page.keyboard.insert_text(f"<b>a</b>\n{text}")
    if task == "chat":  # a random model writes on and on
        page.route(
            "**/completions", lambda r: r.continue_(post_data={**r.request.post_data_json, "max_tokens": 20})
        )
    page.keyboard.press("Control+Enter")
    expect(page.locator("#attention")).to_be_visible()

    shown = page.locator("#result").text_content()
    if task == "embed":
        assert shown.startswith(f"{text}1.000<b>a</b>")
    elif task == "chat":
        assert shown == pipe.chat(user(text), max_new_tokens=20)
    elif task == "classify":
        for label, share in pipe.predict_details([text])[0]["probabilities"].items():
            assert f"{label}{share:.1%}" in shown
    elif task == "tag":
        assert (
            page.locator("mark").all_text_contents()
            == [e["text"] + e["type"] for e in pipe.predict([text])[0]]
            != []
        )
    else:
        assert shown == str(pipe.predict([text], **{"max_new_tokens": 24} if task == "lm" else {})[0])

    tokens, summary = page.locator("#queries button"), page.locator("#summary")
    tokens.nth(1).focus()
    page.keyboard.press("ArrowRight")
    expect(tokens.nth(2)).to_have_attribute("aria-pressed", "true")
    before = summary.text_content()
    page.locator("#head").select_option("2")
    expect(summary).not_to_have_text(before)
    tokens.nth(0).hover()
    expect(tokens.nth(0)).to_have_attribute("aria-pressed", "true")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (page.locator("img, b").count(), page.locator("#error").text_content(), faults) == (0, "", [])


@pytest.mark.parametrize(("task", "text"), [("lm", "a"), ("classify", "ภาษาไทย"), ("embed", "a")])
def test_notices_are_notes_beside_the_result(task, text, served, browser):
    server = served(task)
    page, faults = opened(browser, server)
    page.locator("#text").fill(text)
    if task == "embed":
        page.locator("#second").fill("a " * 99)
        [notice] = call(server, "/v1/rerank", {"query": text, "documents": ["a " * 99]})[1]["notices"]
    else:
        options = {"max_new_tokens": 24} if task == "lm" else {}
        [notice] = server.pipe.predict_details([text], **options)[0]["notices"]
    for _ in range(2):  # a second run replaces the notes
        page.locator("#run").click()
        expect(page.locator("#attention")).to_be_visible()
        expect(page.locator("#notes li")).to_contain_text([notice["message"]])
        assert page.locator("#notes li").count() == 1
    assert page.locator("#result").text_content()
    assert (page.locator("#error").text_content(), faults) == ("", [])


def test_a_text_too_long_for_the_attention_map_keeps_its_result(served, browser):
    page, _ = opened(browser, served("classify"))
    page.locator("#text").fill("a b " * 300)
    page.locator("#run").click()
    expect(page.locator("#notes")).to_contain_text("No attention map")
    assert (page.locator("#result meter").count(), page.locator("#error").text_content()) == (2, "")


def test_it_asks_for_the_key(folders, browser):
    with serving(folders / "score", "--api-key", "key") as server:
        page, _ = opened(browser, server)
        page.locator("#key").fill("key")
        page.keyboard.press("Enter")
        expect(page.locator("#name")).to_have_text("score")
