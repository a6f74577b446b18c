"""Exports give our results in onnxruntime-node, in transformers.js, and in onnxruntime-web under Chromium.

They need `npm install` in examples/node.
"""

import json
import re
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import numbaformer as nf
from tests.export.conftest import PAIRS
from tests.pretrained.checkpoints import make

EXAMPLE = Path(__file__).parents[2] / "examples/node"
CLIENTS = Path(__file__).with_name("clients.mjs")
TEXTS = ["Why do we work?", "we read 好书, and 好 Films", "我们为什么工作？"]
pytestmark = pytest.mark.skipif(
    not (EXAMPLE / "node_modules").exists(), reason="it needs npm install in examples/node"
)

NODE = """
import fs from "node:fs";
import * as ort from "onnxruntime-node";
import * as library from "@huggingface/transformers";
import { Tokenizer } from "@huggingface/tokenizers";

const [clients, root, jobs] = JSON.parse(process.argv[1]);
const { runGraph, runTransformers } = await import(clients);
Object.assign(library.env, { allowRemoteModels: false, localModelPath: root });
const found = { graph: {}, transformers: {} };
for (const [name, job] of Object.entries(jobs)) {
  const open = (file) => ort.InferenceSession.create(`${root}/${name}/${file}`);
  const read = (file) => JSON.parse(fs.readFileSync(`${root}/${name}/${file}`));
  found.graph[name] = await runGraph(ort, Tokenizer, open, read, job);
  if (job.model_class) found.transformers[name] = await runTransformers(library, name, job);
}
console.log(JSON.stringify(found));
"""
BROWSER = """async ([name, job, externalData]) => {
  const ort = await import("/modules/onnxruntime-web/dist/ort.wasm.min.mjs");
  const { Tokenizer } = await import("/modules/@huggingface/tokenizers/dist/tokenizers.min.mjs");
  const { runGraph } = await import("/clients.mjs");
  const open = (file) => ort.InferenceSession.create(`/${name}/${file}`, { externalData });
  const read = async (file) => (await fetch(`/${name}/${file}`)).json();
  return runGraph(ort, Tokenizer, open, read, job);
}"""
JOBS = "pairs", "pairs-int8", "embedder-int4", "chinese", "llama", "llama-int8", "t5", "beams"


@pytest.fixture(scope="module")
def exports(pipes, tmp_path_factory):
    """The folder that holds them, and each one's job and expected results."""
    root, scratch = tmp_path_factory.mktemp("exports"), tmp_path_factory.mktemp("models")
    jobs, expected = {}, {}

    def checkpoint(family, head, **changes):
        make(scratch / (family + head), family, head, **changes)
        if family == "Bert":  # a cased one
            (scratch / (family + head) / "tokenizer_config.json").write_text('{"do_lower_case": false}')
        return nf.load(scratch / (family + head))

    def add(name, pipe, texts, output, model_class=None, **options):
        nf.export.to_onnx(pipe, root / name, **options)
        pipe = nf.load(root / name) if options.keys() & {"int8", "int4"} else pipe
        jobs[name] = {"texts": texts, "graph": "model.onnx", "output": output, "model_class": model_class}
        if output == "sequences":
            jobs[name] |= {"graph": "generate.onnx", "limit": 6, "continues": pipe.task.name == "lm"}
            expected[name] = pipe.predict(texts, max_new_tokens=6, beams=options.get("beams"))
        elif output == "logits":
            expected[name] = pipe.engine.logits([pipe.task.encode(each).inputs for each in texts])
        else:
            expected[name] = pipe.embed(texts)

    pairs, bert = list(zip(TEXTS, TEXTS[::-1], strict=True)), checkpoint("Bert", "ForSequenceClassification")
    add("pairs", bert, pairs, "logits", "AutoModelForSequenceClassification")
    add("pairs-int8", bert, pairs, "logits", "AutoModelForSequenceClassification", int8=True)
    add("embedder-int4", checkpoint("Bert", "Model"), TEXTS, "sentence_embedding", "AutoModel", int4=True)
    rows = [(text, "question" if "？" in text else "statement") for _, text in PAIRS]
    chinese = nf.train("classify", rows, out=scratch / "zh", width=32, layers=1, steps=20, progress=False)
    add(
        "chinese", chinese, [text for text, _ in rows[:50:10]], "logits", "AutoModelForSequenceClassification"
    )
    llama = checkpoint("Llama", "ForCausalLM", max_position_embeddings=64)
    add("llama", llama, TEXTS, "sequences", "AutoModelForCausalLM")
    add("llama-int8", llama, TEXTS[:1], "sequences", "AutoModelForCausalLM", int8=True)
    add("t5", checkpoint("T5", "ForConditionalGeneration"), TEXTS, "sequences", "AutoModelForSeq2SeqLM")
    add("beams", pipes["translate"], [text for text, _ in PAIRS[:50:10]], "sequences", beams=3)
    return root, jobs, expected


def check(name, found, expected):
    if isinstance(expected, np.ndarray):  # runtimes round activations differently, or not at all
        np.testing.assert_allclose(
            found, expected, atol=(0.05 if "int" in name else 1e-4) * abs(expected).max()
        )
    else:
        assert [re.sub(r"<extra_id_\d+>", "", text) for text in found] == expected  # which `predict` hides


def node(*words):
    done = subprocess.run(["node", *words], cwd=EXAMPLE, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def in_node(exports):
    root, jobs, _ = exports
    return node("--input-type=module", "-e", NODE, json.dumps([CLIENTS.as_uri(), str(root), jobs]))


@pytest.mark.parametrize("name", JOBS)
def test_onnxruntime_node(name, in_node, exports):
    check(name, in_node["graph"][name], exports[2][name])


@pytest.mark.parametrize("name", JOBS[:-1])
def test_transformers_js(name, in_node, exports):
    check(name, in_node["transformers"][name], exports[2][name])


@pytest.fixture(scope="module")
def page(browser, exports):
    root = exports[0]
    (root / "modules").symlink_to(EXAMPLE / "node_modules")
    (root / "clients.mjs").symlink_to(CLIENTS)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        yield page
        server.shutdown()


@pytest.mark.parametrize("name", JOBS)
def test_onnxruntime_web(name, page, exports):
    root, jobs, expected = exports
    data = [{"path": file.name, "data": f"/{name}/{file.name}"} for file in (root / name).glob("*_data")]
    check(name, page.evaluate(BROWSER, [name, jobs[name], data]), expected[name])


def test_the_example_classifies_raw_text(exports):
    root, jobs, _ = exports
    texts = jobs["chinese"]["texts"]
    assert node("classify.mjs", root / "chinese", *texts) == [
        {"label": each["prediction"], "score": pytest.approx(each["confidence"], abs=1e-4)}
        for each in nf.load(root / "chinese").predict_details(texts)
    ]
