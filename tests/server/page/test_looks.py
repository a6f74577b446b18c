"""The two languages, the two themes, and the files that the page is made of."""

import re
from typing import get_args

import pytest
from playwright.sync_api import expect

from numbaformer.server.page_files import FILES
from numbaformer.tasks.classify import Classify
from numbaformer.tasks.views import ViewName
from tests.browsing import bars, run, texts

# The lowest contrast of any visible text with what lies behind it, as WCAG 2 defines that.
LOWEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const grounds = (node) =>
        node ? [...grounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
    const found = [...document.querySelectorAll("body *")].filter(hasText);
    return found.filter((node) => node.checkVisibility()).map((node) => {
        const behind = luminance(grounds(node)) + 0.05;
        const ink = luminance([...grounds(node), getComputedStyle(node).color]) + 0.05;
        return [Math.max(ink / behind, behind / ink), node.textContent];
    }).sort((a, b) => a[0] - b[0])[0];
}"""
STRING = r'"((?:[^"\\\n]|\\.)*)"'


def source(path):
    return FILES[path].read_text("utf-8")


@pytest.mark.parametrize(("task", "text"), [("classify", "ภาษา a"), ("tag", "a 好, b"), ("chat", "hello")])
def test_all_text_has_the_contrast_of_wcag_aa_in_both_themes(task, text, visit, tiny):
    page = visit(
        tiny(task, **{"search": {"max_new_tokens": 12}} if task == "chat" else {}), color_scheme="dark"
    )
    run(page, text)
    page.locator(".pointable").last.click()
    run(page, " ")  # for an alert
    grounds = []
    for _ in range(2):
        contrast, where = page.evaluate(LOWEST_CONTRAST)
        assert contrast >= 4.5, where
        grounds.append(
            int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
        )
        page.get_by_label("Dark theme").click()
    assert grounds[0] < 64 < 192 < grounds[1]


def test_it_speaks_the_browsers_language_and_changes_it_in_place(visit, tiny):
    page = visit(tiny("classify"), locale="zh-CN")
    run(page, "ภาษาไทย")
    result = bars(page)
    run(page, "")
    said = "#about, #view .field > span, button:not(#language, #theme), #failure, .notices, #summary, footer"
    assert all(re.search("[\u4e00-\u9fff]", text) for text in texts(page, said))
    assert not re.search("[a-z]{3}", page.text_content("#failure") + page.text_content(".notices"))

    page.fill("#first", "typed")
    page.get_by_role("button", name="English").click()
    assert not any(re.search("[\u4e00-\u9fff]", text) for text in texts(page, said))
    assert (bars(page), page.input_value("#first"), page.get_attribute("html", "lang")) == (
        result,
        "typed",
        "en",
    )
    page.reload()
    expect(page.locator("#run")).to_have_text("Classify")


def test_a_probability_is_on_one_line_and_is_never_rounded_to_certainty(visit, tiny, monkeypatch):
    result = {"prediction": "x" * 80, "confidence": 0.99999, "probabilities": {"x" * 80: 0.99999, "y": 1e-5}}
    monkeypatch.setattr(Classify, "predict", lambda *_: [result])
    page = visit(tiny("classify"))
    run(page, "a")
    assert texts(page, ".value") == [">99.9%", "<0.1%"]
    assert page.locator(".value").first.bounding_box()["height"] < 25


def test_every_sentence_has_its_chinese_and_no_chinese_is_unused():
    chinese = dict(re.findall(rf"{STRING}:\s+{STRING},", source("/zh.js")))
    scripts = [
        source(path) for path in FILES if path.endswith(".js") and path not in ("/zh.js", "/backend.js")
    ]
    code = re.sub(r"(?m)^\s*(//|/?\*).*", "", "\n".join(scripts))
    written = {text for text in re.findall(STRING, code) if re.match(r"[A-Z“]|numbaformer |\{|.* \{", text)}
    written |= set(re.findall(rf"say\(\s*{STRING}", code))
    keys = {"Enter", "Ctrl+Enter", "Esc", "Escape", "English", "Failure"}
    declared = {"Picture", "Premise", "Hypothesis"}  # by tasks
    declared.add("An instruction and a text, such as “translate English to German: Hello”")
    assert chinese.keys() == written - keys | declared
    for english, translation in chinese.items():
        assert set(re.findall(r"\{\w+\}", english)) == set(re.findall(r"\{\w+\}", translation))


def test_each_view_that_a_task_may_declare_is_a_file():
    views = {path for path in FILES if path.startswith("/views/")}
    assert views == {f"/views/{name}.js" for name in get_args(ViewName)}


def test_the_files_need_no_key_and_the_policy_forbids_markup_from_text(visit, tiny):
    page = visit(tiny("classify"), key="key")
    attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"
    assert page.request.get(f"{page.url}views/labels.js").status == 200
    assert page.request.get(f"{page.url}views/absent.js").status == 401
