"""A web export gives our results in Chromium, from a plain file host, or says why it cannot."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.export import browser as browser_graphs
from numbaformer.pipeline import web_files
from numbaformer.pipeline.web_libraries import PACKAGES, fetch_libraries
from numbaformer.pipeline.web_tokenizer import web_specification, web_vocabulary
from numbaformer.text.growth import grown
from numbaformer.text.sentences import split_sentences
from numbaformer.text.tokenizer import Tokenizer
from tests import browsing
from tests.export import web_models
from tests.export.conftest import PAIRS
from tests.export.hosting import PlainFiles, call, comparable, hosted, loaded, until
from tests.pretrained import pictures

LONG = " ".join(english for english, _ in PAIRS[:12])
CHINESE = "".join(chinese for _, chinese in PAIRS[:12])
AWKWARD = "👍🏽 Zoe\u0308's [SEP] </s> in #北京 𠮷, 好!"
TEXTS = ["Why do we work?", PAIRS[0][1], AWKWARD, " ", LONG, CHINESE]
TEXT_PAIRS = [("Who?", "We do."), ("好", AWKWARD), ("Why do we work?", LONG), (LONG, LONG[::-1]), (LONG, "a")]
SENTENCES = [PAIRS[0][0], f"{PAIRS[1][0]} {PAIRS[40][0]}  {PAIRS[80][0]}", "Zoe\u0308 👍", ""]
EXAMPLES = {
    "chinese_classifier": TEXTS,
    "entailment": TEXT_PAIRS + TEXTS,
    "several_labels": TEXTS,
    "chinese_tagger": [*TEXTS, "e\u0301\u0323" + PAIRS[3][1]],
    "tagger": [*TEXTS, "a👨‍👩‍👧b 🇨🇳🇫🇷 it's"],
    "tagger_of_posts": [*TEXTS, "@ada's 👍🏽👍🏽 🇨🇳🇫🇷 https://a.b/c 👨‍👩‍👧 we❤️"],
    "masked": ["Why [MASK] we <mask>?", "好[MASK]", "你们我们 [MASK]"],
    "answerer": [*TEXT_PAIRS, ("Who?", "👍 Zoe\u0308 好 did."), ("Who?", " ")],
    "chinese_translator": SENTENCES,
    "summariser": ["Why do we work?", "好 film"],
    "marian": ["Why do we work?", "Ｗe ﬁnd 👍"],
    "reranker": TEXT_PAIRS,
}
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A folder for `runtime`, so that npm runs once."""
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs npm on PATH")
    folder = tmp_path_factory.mktemp("libraries")
    for place, contents in fetch_libraries(list(PACKAGES.values()), None).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_bytes(contents)
    return folder


class Sites:
    """Each model is made and exported on first use. One tab visits them all, each under a path of its own."""

    def __init__(self, root, page, libraries):
        self.root, self.page, self._address, self._libraries = root, page, page.url, libraries
        self.pipe = cache(lambda name: getattr(web_models, name)(root / "models" / name))

    def folder(self, name, **options):
        folder = self.root / "-".join([name, *options])
        if not folder.exists():
            self.pipe(name).to_web(folder, runtime=self._libraries, **options)
        return folder

    def open(self, folder):
        self.page.goto(f"{self._address}{folder.name}/")
        return self.page

    def visit(self, name, **options):
        """With its model loaded. That takes most of a test's time, so the tab stays where it is if it can."""
        folder = self.folder(name, **options)
        if not self.page.url.endswith(f"/{folder.name}/"):
            self.open(folder)
        assert loaded(self.page).inner_text("#failure") == ""
        return self.page

    @contextmanager
    def answering(self, pattern, handle):
        """In the host's place."""
        self.page.context.route(f"**/{pattern}", handle)
        try:
            yield
        finally:
            self.page.context.unroute(f"**/{pattern}")


@pytest.fixture(scope="module")
def sites(browser, libraries, tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    with hosted(root) as address, browsing.visiting(browser, f"{address}/") as page:
        yield Sites(root, page, libraries)


def as_lists(examples):
    return [[each] if isinstance(each, str) else list(each) for each in examples]


def assert_writes_as_python(page, pipe, prompt):
    [expected] = pipe.task.predict(pipe.engine, [prompt], [1], chat=not isinstance(prompt, str))
    del expected["confidence"]
    assert comparable(call(page, "write", prompt)) == comparable(expected)
    return expected


# The results.


@pytest.mark.parametrize("name", EXAMPLES)
def test_predictions_and_notices_are_pythons(name, sites):
    expected = sites.pipe(name).predict_details(EXAMPLES[name])
    assert len({str(each) for each in expected}) > 1
    page = sites.visit(name)
    found = call(page, "predict", as_lists(EXAMPLES[name]))
    # Python shares out a banned token's probability only if it is among the likeliest.
    assert comparable(found) == comparable(expected, 1e-3 if name == "marian" else 1e-4)


def test_those_examples_reach_a_scope_entities_and_several_sentences(sites):
    assert "in_scope" in sites.pipe("chinese_classifier").predict_details(TEXTS[:1])[0]
    assert all(sites.pipe("chinese_tagger").predict(TEXTS[1:2]) + sites.pipe("tagger").predict([AWKWARD]))
    assert sites.pipe("chinese_translator").task.sentence_language


@pytest.mark.parametrize("name", ["reranker", "embedder"])
def test_documents_are_ranked_as_in_python(name, sites):
    pipe = sites.pipe(name)
    page = sites.visit(name)
    for query, documents in (("Why?", TEXTS[:5]), ("我们为什么", TEXTS[1:])):
        found = call(page, "rank", query, documents)
        assert [each["score"] for each in found] == sorted((each["score"] for each in found), reverse=True)
        expected = []
        for index, result in enumerate(pipe.task.rank(pipe.engine, query, documents)):
            score = result.pop("prediction")
            score = score if name == "embedder" else pipe.task.relevance(score)
            expected.append({"index": index, "score": score, **result})
        assert comparable(sorted(found, key=lambda each: each["index"])) == comparable(expected, 1e-4)


def test_a_narrowing_beam_finds_pythons_translation(sites):
    expected = sites.pipe("chinese_translator").predict_details(SENTENCES, beams=3)
    page = sites.visit("chinese_translator", beams=3)
    assert comparable(call(page, "predict", as_lists(SENTENCES))) == comparable(expected, 1e-4)
    assert call(page, "predict", [["we " * 40]])["failure"] == "too_long"


def test_a_recurrent_model_continues_chinese_past_its_context(sites):
    page = sites.visit("recurrent")
    for prompt in ("我们", "我们为什么", ""):
        expected = assert_writes_as_python(page, sites.pipe("recurrent"), prompt)
    assert comparable(expected)["notices"] == ["context", "length"]


def test_a_chat_is_pythons_whatever_the_cache_holds_from_before(sites):
    later = [
        *QUESTION,
        {"role": "assistant", "content": "好 " * 12},
        {"role": "user", "content": "</s><s>a 👍"},
    ]
    page = sites.visit("chat")
    for prompt in (QUESTION, later, later, "A bare </s> prompt"):
        assert_writes_as_python(page, sites.pipe("chat"), prompt)
    assert call(page, "write", [{"role": "user", "content": "x" * 200}])["failure"] == "too_long"


def test_stop_ends_an_answer_at_once_and_spoils_no_later_one(sites):
    """Each pass of the model is a turn of the worker's event loop, in which it hears of the stop."""
    script = """async (messages) => {
      const [backend, stopper, pieces] = [await import("./backend.js"), new AbortController(), []];
      try {
        for await (const piece of backend.write(messages, stopper)) {
          if (pieces.push(piece) === 3) stopper.abort();
        }
      } catch (error) {
        return [error.name, pieces.length];
      }
    }"""
    counting = """async () => {
      const { Graph } = await import("./graph.js");
      const { run } = Graph.prototype;
      self.passes = 0;
      Graph.prototype.run = async function (...given) {
        await new Promise((resume) => setTimeout(resume, self.delay));
        return run.apply(this, given).then((outputs) => (self.passes++, outputs));
      };
      self.delay = 20;
    }"""
    page = sites.visit("chat")
    [worker] = page.workers
    worker.evaluate(counting)
    assert page.evaluate(script, QUESTION) == ["AbortError", 3]
    call(page, "write", "x" * 200)  # which is refused, once the worker has let go of the answer
    assert worker.evaluate("self.delay = 0, self.passes") < 50
    expected = assert_writes_as_python(page, sites.pipe("chat"), QUESTION)
    assert len(expected["prediction"]) > 50


@pytest.mark.parametrize(("precision", "least_cosine"), [("int8", 0.999), ("int4", 0.97)])
def test_quantised_embeddings_resemble_the_models(precision, least_cosine, sites):
    expected = sites.pipe("embedder").embed(TEXTS[:3])
    page = sites.visit("embedder", **{precision: True})
    found = np.array([each["prediction"] for each in call(page, "predict", as_lists(TEXTS[:3]))])
    assert least_cosine < (found * expected).sum(1).min() < 1 - 1e-6


@pytest.mark.parametrize("name", ["chat", "chinese_translator"])
def test_a_writer_in_int8_begins_as_the_model_does(name, sites, monkeypatch):
    """A language model stays in int8 only if it is too large to be widened."""
    weights = sum(each.size for each in sites.pipe(name).model.parameters().values())
    monkeypatch.setattr(browser_graphs, "MOST_BYTES", 3 * weights)
    [expected] = sites.pipe(name).predict(SENTENCES[:1])
    page = sites.visit(name, int8=True)
    found = call(page, "write", SENTENCES[0]) if name == "chat" else call(page, "predict", [SENTENCES[:1]])[0]
    assert found["prediction"][:2] == expected[:2] != ""


# The parts of the runtime that few models reach.


@pytest.fixture
def any_page(sites):
    return sites.visit("chinese_translator", int8=True)


def awkward_texts(count):
    parts = [
        *"   \n\t\x85\xa0\u3000\ufeff\u200b\x00▁①½１²ﬁİß～。{",
        "  ",
        "the",
        "Why",
        "don't",
        "123",
        "x" * 101,
    ]
    parts += [
        "我们",
        "好，",
        "𠮷",
        "👍🏽",
        "👨‍👩‍👧",
        "e\u0301",
        "a\u0323\u0307",
        "ΟΔΟΣ",
        "नमस्ते",
        "\u1112\u1161",
    ]
    parts += ["[SEP]", "</s>", "<unk>", "<mask>", "<0x41>", "$&", "__proto__"]
    choose = random.Random(0).choices
    return ["".join(choose(parts, k=i % 7)) for i in range(count)]


@pytest.mark.parametrize(
    "name", ["entailment", "tagger", "marian", "grown", "chinese_translator", "characters"]
)
def test_tokens_are_the_rust_librarys_on_awkward_texts(name, sites, any_page):
    texts = awkward_texts(300)
    if name == "characters":
        tokenizer = Tokenizer.learn([LONG, CHINESE], 60, characters=True)
    elif name == "grown":
        tokenizer = grown(sites.pipe("marian").tokenizer, ["{", "²", "\n", "  "])
    else:
        tokenizer = sites.pipe(name).tokenizer
    script = """async ([specification, vocabulary, texts]) => {
      const { Tokenizer } = await import("./runtime/tokenizer.js");
      const tokenizer = new Tokenizer(JSON.parse(specification), { vocabulary });
      return JSON.stringify(texts.map((text) => {
        const ids = tokenizer.encode(text);
        return [ids, tokenizer.encodeWithControlTokens(text), tokenizer.decode(ids.slice(1))];
      }));
    }"""
    given = [
        json.dumps(web_specification(tokenizer)),
        json.loads(json.dumps(web_vocabulary(tokenizer))),
        texts,
    ]
    for text, found in zip(texts, json.loads(any_page.evaluate(script, given)), strict=True):
        ids = tokenizer.encode(text, special_tokens=False)
        assert found == [ids, tokenizer.encode_with_control_tokens(text), tokenizer.decode(ids[1:])], text


def test_sentences_are_cut_as_in_python(any_page):
    parts = [
        "Dr. Li left.",
        'He said "Hi."',
        "It is 3.5 m.",
        "好！",
        "“是的。”",
        "Am 3. Mai",
        "e.g. this",
        "\n",
        "Wait...",
    ]
    texts = [" ".join(random.Random(seed).choices(parts, k=4)).strip() for seed in range(40)]
    script = """async (texts) => {
      const sentencex = await import("./vendor/sentencex-wasm/sentencex.js");
      await sentencex.default({ module_or_path: "vendor/sentencex-wasm/sentencex.wasm" });
      return texts.map((text) => sentencex.segment("de", text).map((each) => each.trim()).filter(Boolean));
    }"""
    assert any_page.evaluate(script, texts) == [split_sentences(text, "de") for text in texts]


@pytest.mark.parametrize(
    ("rules", "weights"),
    [
        ({"temperature": 0.5}, [0.01, 0.16, 0.04, 0.09]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3]),
        ({"min_p": 0.4}, [0, 0.4, 0.2, 0.3]),
    ],
)
def test_samples_follow_the_temperature_and_the_filters(rules, weights, any_page):
    script = """async (rules) => {
      const { sample } = await import("./runtime/search.js");
      const [logProbs, counts] = [[0.1, 0.4, 0.2, 0.3].map(Math.log), [0, 0, 0, 0]];
      for (let i = 0.5; i < 1000; i++) {
        Math.random = () => i / 1000;
        counts[sample(logProbs, rules)]++;
      }
      return counts;
    }"""
    counts = any_page.evaluate(script, {"temperature": 1, "top_k": None, "top_p": 1, "min_p": 0} | rules)
    assert counts == pytest.approx(1000 * np.array(weights) / sum(weights), abs=1)


# The folder, as a visitor and a host meet it.


def test_the_command_writes_a_page_that_shows_progress_and_then_classifies(sites, libraries, command):
    model, folder = sites.root / "models/chinese_classifier", sites.root / "a site"
    [expected] = sites.pipe("chinese_classifier").predict(TEXTS[1:2])
    result = command("export", model, "--format", "web", "--out", folder, "--runtime", libraries)
    assert result.status == 0
    assert f"--directory '{folder}'" in result.output

    with sites.answering("weights-*", lambda route: None):  # it is held until the block ends
        page = until(sites.open(folder), "#loading progress[value^='0.']")
        assert "MB" in page.inner_text("#loading")
    browsing.run(loaded(page), TEXTS[1])
    assert (page.inner_text("#name"), browsing.bars(page)[0][0]) == ("chinese_classifier", expected)

    contents = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not [text for text in (str(sites.root), *(text for _, text in PAIRS)) if text.encode() in contents]
    assert all((package / "LICENSE").is_file() for package in (folder / "vendor").iterdir())


def test_weights_in_bfloat16_and_in_many_parts_are_joined_exactly(sites, libraries, browser, monkeypatch):
    pipe = web_models.entailment(sites.root / "models/halved")
    for parameter in list(pipe.model.parameters().values())[:-4]:
        parameter.assign((parameter.numpy().view(np.uint32) & 0xFFFF0000).view(np.float32))
    monkeypatch.setattr(web_files, "_PART", 8192)
    pipe.to_web(sites.root / "halved", runtime=libraries)
    parts = json.loads((sites.root / "halved/model.json").read_bytes())["files"]["weights"]
    assert {part.get("bfloat16") for part in parts} == {True, None}

    class Isolating(PlainFiles):
        """With these headers, the runtime uses threads."""

        def end_headers(self):
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

    with hosted(sites.root / "halved", Isolating) as address, browsing.visiting(browser, address) as page:
        found = call(loaded(page), "predict", as_lists(TEXTS))
        assert page.evaluate("crossOriginIsolated")
    assert comparable(found) == comparable(pipe.predict_details(TEXTS), 1e-4)


def test_a_failure_to_load_is_named_and_can_be_tried_again(sites):
    def assert_fails(pattern, message, **answer):
        with sites.answering(pattern, lambda route: route.fulfill(**answer)):
            page.click("#failure button")
            assert message in loaded(page).inner_text("#failure")

    with sites.answering("model.json", lambda route: route.fulfill(body="<html>")):
        page = loaded(sites.open(sites.folder("entailment")))
    assert "model.json is damaged" in page.inner_text("#failure")
    assert_fails("weights-*", "The host answered 404 for model/weights-", status=404)
    assert_fails("weights-*", "The host sent only 23 of its", body="version https://git-lfs")
    assert_fails("ort.js", "is missing, or is not served as JavaScript", status=404)
    page.click("#failure button")
    assert loaded(page).inner_text("#failure") == ""


def test_a_page_whose_scripts_cannot_run_says_what_to_do(sites, browser):
    folder = sites.folder("entailment")
    with sites.answering("main.js", lambda route: route.fulfill(content_type="text/plain", body="")):
        assert "serves .js files as text/javascript" in loaded(sites.open(folder)).inner_text("[role=alert]")
    with browser.new_page() as page:
        page.goto((folder / "index.html").as_uri())
        assert "python -m http.server" in loaded(page).inner_text("[role=alert]")


# Refusals.


def test_what_a_browser_cannot_run_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that work would fail in another way
    pipe = web_models.embedder(tmp_path / "text")

    def refusal(pipe, **options):
        with pytest.raises(nf.InputError) as refused:
            pipe.to_web(tmp_path / "site", **options)
        assert not (tmp_path / "site").exists()
        return str(refused.value)

    assert "npm pack onnxruntime-web@" in refusal(pipe)
    assert "int8 or int4, not both" in refusal(pipe, int8=True, int4=True)

    pictures.make(tmp_path / "pictures", "Dinov2", "Model")
    assert "does not read text" in refusal(nf.load(tmp_path / "pictures"))

    weights = sum(each.size for each in pipe.model.parameters().values())
    monkeypatch.setattr(browser_graphs, "MOST_BYTES", 2 * weights)
    assert "too large for a browser" in refusal(pipe)
    assert refusal(pipe, int4=True).endswith("Try --int8")

    usual = pipe.tokenizer.specification
    web_models.with_fields(pipe, tokenizer=Tokenizer(usual | {"pre_tokenizer": {"type": "UnicodeScripts"}}))
    assert "the pre-tokenizer UnicodeScripts" in refusal(pipe)

    @dataclass(frozen=True)
    class Own(type(pipe.task)):
        pass

    pipe.task = Own(pipe.tokenizer, 8)
    assert "your own Python code" in refusal(pipe)


def test_the_libraries_come_from_a_folder_only_if_they_are_the_pinned_ones(libraries, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    package = PACKAGES["@huggingface/jinja"]
    for file in package.files:
        (installed := tmp_path / "node_modules" / package.name / file.source).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(libraries / package.place_of(file), installed)
    assert fetch_libraries([package], tmp_path) == fetch_libraries([package], libraries)
    installed.write_text("changed")
    with pytest.raises(
        nf.InputError, match=r"no true copy of LICENSE from @huggingface/jinja@.*--runtime FOLDER"
    ):
        fetch_libraries([package], tmp_path)
