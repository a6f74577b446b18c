"""Each task's view shows what Python gives, and whatever a visitor or a model wrote stays text."""

import math
from dataclasses import dataclass

import pytest
from playwright.sync_api import expect

import numbaformer as nf
from numbaformer.tasks.base import TASKS, Task
from numbaformer.tasks.classify import Classify, MultiLabel
from tests.browsing import PHONE, bars, run, settle, texts
from tests.pretrained import checkpoints, pictures
from tests.pretrained.whisper import make_whisper, syllables, write_sound

TEXT = "😀好 <img src=x onerror=a()>"
PASSAGES = ["<b>one</b>", "two 好", "a third"]


def assert_plain(page):
    """With attention on the result, no markup from a text, and nothing wider than the phone."""
    expect(page.locator(".pointable").first).to_be_visible()
    assert page.locator("main img, main b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.text_content("#failure") == ""


def as_bars(probabilities):
    return [
        (name, f"{share:.1%}") for name, share in sorted(probabilities.items(), key=lambda each: -each[1])
    ]


def test_labels_have_their_probabilities_for_a_text_a_text_with_a_tab_and_a_pair(visit, tiny):
    page = visit(pipe := tiny("classify"))
    expect(page.locator("#first")).to_be_focused()
    [text, spaced, pair] = pipe.predict_details([TEXT, "so good", ("so", "good")])
    assert as_bars(spaced["probabilities"]) != as_bars(pair["probabilities"])
    run(page, TEXT)
    assert bars(page) == as_bars(text["probabilities"])
    assert page.text_content(".headline strong") == text["prediction"]
    assert_plain(page)

    run(page, "so\tgood")
    assert bars(page) == as_bars(spaced["probabilities"])
    assert texts(page, ".token") == list("sogood")
    page.click("summary")
    run(page, "so", "good")
    assert bars(page) == as_bars(pair["probabilities"])
    assert texts(page, ".passage") == ["so", "good"]


def test_several_labels_may_apply_and_an_nli_model_names_its_boxes(visit, tiny):
    base = tiny("classify")
    task = MultiLabel(base.tokenizer, 48, labels=["entailment", "neutral"])
    page = visit(pipe := nf.Pipeline(task, base.engine, base.model))
    page.get_by_label("Premise").fill("a")
    page.get_by_label("Hypothesis").fill("b")
    page.click("#run")
    settle(page)
    [result] = pipe.predict_details([("a", "b")])
    assert bars(page) == as_bars(result["probabilities"])
    assert sorted(texts(page, ".chosen .name")) == result["prediction"]
    expect(page.locator("#result")).to_contain_text("need not add up")


def test_a_text_out_of_scope_gets_a_note_and_many_labels_are_folded_away(visit, tiny, monkeypatch):
    shares = {f"label {i}": (10 - i) / 55 for i in range(10)}
    result = {"prediction": "label 0", "confidence": 10 / 55, "probabilities": shares}
    monkeypatch.setattr(
        Classify, "predict", lambda _, __, given, *___: [{**result, "in_scope": float(*given)}]
    )
    page = visit(tiny("classify"))
    run(page, "0.9")
    assert (page.locator(".bar:visible").count(), texts(page, ".notices li")) == (5, [])
    run(page, "0.1")
    expect(page.locator(".notices")).to_contain_text("none of its labels fits")
    page.get_by_text("The other 5 labels").click()
    assert page.locator(".bar:visible").count() == 10


def test_a_reranker_orders_passages_and_its_other_tab_scores_what_was_typed(visit, tiny):
    page = visit(pipe := tiny("score"))
    run(page, "which", "\n\n".join(PASSAGES))
    ranked = pipe.rank("which", PASSAGES)
    assert bars(page) == [(PASSAGES[i], f"{1 / (1 + math.exp(-logit)):.1%}") for i, logit in ranked]
    assert_plain(page)
    page.get_by_role("button", name="One score").click()
    page.click("#run")
    settle(page)
    assert float(page.text_content(".headline")) == pytest.approx(pipe.predict(["which"])[0], abs=0.006)


def test_an_embedder_orders_passages_explains_its_scores_and_notes_the_one_that_was_cut(visit, tiny):
    page, passages = visit(pipe := tiny("embed")), [*PASSAGES, TEXT]
    run(page, TEXT, "\n".join(passages))
    assert bars(page) == [(passages[i], f"{score:.2f}") for i, score in pipe.rank(TEXT, passages)]
    expect(page.locator("#result")).to_contain_text("the higher, the closer in meaning")
    assert_plain(page)
    run(page, "b", "b\n" + "a " * 99)
    assert ["truncated" in each for each in texts(page, ".bar")] == [False, True]


def test_entities_are_marked_in_the_text(visit, tiny):
    page = visit(pipe := tiny("tag"))
    run(page, TEXT)
    assert texts(page, "mark") == [each["text"] + each["type"] for each in pipe.predict([TEXT])[0]] != []
    assert_plain(page)


def test_an_answer_is_marked_in_a_passage_that_takes_several_windows(visit, tmp_path):
    checkpoints.make(tmp_path, "Bert", "ForQuestionAnswering")
    page, passage = visit(pipe := nf.load(tmp_path)), f"{TEXT} and many more words than one window holds"
    run(page, "who", passage)
    [answer] = pipe.predict([("who", passage)])
    assert texts(page, "mark") == texts(page, ".headline strong") == [answer]
    assert texts(page, ".passage") == ["who", passage]
    assert "".join(texts(page, ".pointable")) == "who" + passage.replace(" ", "")
    assert_plain(page)


def test_each_mask_has_its_candidates(visit, tiny):
    page = visit(pipe := tiny("mlm"))
    run(page, "😀 <b> ")
    expect(page.locator("#failure")).to_contain_text("The text has no [MASK]")
    for _ in range(2):
        page.get_by_role("button", name="Insert [MASK]").click()
    run(page, text := page.input_value("#first"))
    [result] = pipe.predict_details([text])
    assert text == "😀 <b> [MASK][MASK]"
    assert texts(page, ".passage") == [result["prediction"]]
    assert texts(page, "mark") == [mask[0]["token"] for mask in result["masks"]]
    assert bars(page) == [(c["token"], f"{c['probability']:.1%}") for mask in result["masks"] for c in mask]
    assert_plain(page)


def test_a_translation_that_is_cut_is_marked(visit, tiny):
    page = visit(pipe := tiny("translate"))
    run(page, TEXT)
    [result] = pipe.predict_details([TEXT])
    assert texts(page, ".passage") == [result["prediction"], TEXT]
    assert texts(page, ".notices li") == [notice["message"] for notice in result["notices"]]
    expect(page.locator(".ending.cut")).to_be_visible()
    assert_plain(page)


def test_a_text_is_continued_as_far_as_the_context_allows(visit, tiny):
    page = visit(pipe := tiny("lm"))
    for prompt, room in (("<b>好", 25), ("x" * 47, 1)):  # of 48 tokens
        run(page, prompt)
        assert texts(page, ".passage") == [prompt, pipe.predict([prompt], max_new_tokens=room)[0]]
        expect(page.locator(".ending.cut")).to_be_visible()
    assert page.text_content("#failure") == ""
    whole = "".join(texts(page, ".passage"))
    page.get_by_role("button", name="Keep going").click()
    expect(page.locator("#failure")).to_contain_text("more text than the model can read")
    assert page.input_value("#first") == "".join(texts(page, ".passage")) == whole


@dataclass(frozen=True)
class Measure(Task):
    name = "measure"
    read = tokenise = dataset = evaluate = None

    def predict(self, engine, given, lines, /):
        return [{"prediction": len(text), "words": text.split()} for text in given]


del TASKS["measure"]  # other tests expect only ours


def test_a_task_that_declares_no_view_shows_all_of_its_result(visit, tiny):
    base = tiny("classify")
    page = visit(nf.Pipeline(Measure(base.tokenizer, 48), base.engine, base.model))
    run(page, "<b> 好")
    assert texts(page, ".headline, dt, dd") == ["5", "words", '["<b>","好"]']
    assert_plain(page)


@pytest.fixture
def photos(tmp_path):
    pictures.write_photos(tmp_path / "photos", each=1)
    return sorted((tmp_path / "photos").rglob("*.png"))


def test_a_photo_is_classified_once_it_is_chosen_and_a_bad_file_leaves_the_result(visit, photos, tmp_path):
    pictures.make(tmp_path / "vit", "ViT", "ForImageClassification")
    page = visit(pipe := nf.load(tmp_path / "vit"))
    page.click("#run")
    expect(page.locator("#failure")).to_contain_text("No file is chosen")
    page.set_input_files("#file", photos[0])
    expect(page.locator("#result img")).not_to_have_js_property("naturalWidth", 0)
    expected = as_bars(pipe.predict_details(photos[:1])[0]["probabilities"])
    assert bars(page) == expected

    for size, said in ((10, "<b>.png"), (26 << 20, "more than the server takes")):
        (path := tmp_path / "<b>.png").write_bytes(bytes(size))
        page.set_input_files("#file", [])
        page.set_input_files("#file", path)
        expect(page.locator("#failure")).to_contain_text(said)
    assert bars(page) == expected


def test_photos_are_ordered_by_their_likeness_to_the_first(visit, photos, tmp_path):
    pictures.make(tmp_path / "dino", "Dinov2", "Model")
    page = visit(pipe := nf.load(tmp_path / "dino"))
    page.set_input_files("#file", photos[0])
    expect(page.locator("#failure")).to_contain_text("Choose two or more")
    page.set_input_files("#file", photos)
    expect(page.locator(".bar")).to_have_count(len(photos) - 1)
    first, *others = (each / math.hypot(*each) for each in pipe.embed(photos))
    scores = sorted((float(first @ each) for each in others), reverse=True)
    assert texts(page, ".value") == [f"{score:.2f}" for score in scores]


def test_a_recording_is_written_down_beside_its_player(visit, tmp_path):
    make_whisper(tmp_path)
    page, sound = visit(pipe := nf.load(tmp_path)), write_sound(tmp_path / "talk.wav", syllables(2))
    page.get_by_label("Language").fill("zh")
    page.set_input_files("#file", sound)
    expect(page.locator("#result")).to_contain_text("Language: Chinese", timeout=60_000)
    [result] = pipe.predict_details([sound], language="zh")
    assert texts(page, ".segments span") == [each["text"] for each in result["segments"]] != []
    expect(page.locator("audio")).to_have_js_property("duration", 2)
