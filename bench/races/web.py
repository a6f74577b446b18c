"""Web exports beside transformers.js, in Chromium: `python -m bench.races.web DATA`.

It needs `chromium` on PATH, and `npm install` in examples/node. Each side has a browser of its own, and runs
in a worker, on one thread, from a plain file host on this machine. They take turns, and each round starts
with an empty cache. The peer runs the public `Xenova/all-MiniLM-L6-v2`, and our float32 ONNX of SmolLM2.
"""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from playwright.sync_api import sync_playwright

import numbaformer as nf
from bench import sides
from bench.peers.inference import MINILM, PYTORCHS_EXPORT
from numbaformer.data.lines import read_lines

_ROOT = Path(__file__).parents[2]
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_JOBS = "minilm-float32", "minilm-int8", "smol-float32", "smol-int8", "smol-int4"
_PUBLIC = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "onnx/model.onnx",
    "onnx/model_quantized.onnx",
)
_TOKENS = 24  # of a continuation

# Each defines `side`, whose `start` loads the model.
_OURS = """async () => {
  const backend = await import("./backend.js");
  async function write(prompt, tokens) {
    const pieces = [];
    for await (const { text } of backend.write(prompt)) if (pieces.push(text) === tokens) break;
    return pieces.join("");
  }
  window.side = { start: backend.describe, predict: backend.predict, write };
}"""
_PEER = """(model) => {
  let worker;
  const call = (...message) => new Promise((resolve, reject) => {
    worker ??= new Worker("web.js", { type: "module" });
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data.result));
    worker.postMessage(message);
  });
  window.side = {
    start: () => call("describe", ...model),
    predict: (examples) => call("predict", examples),
    write: (prompt, tokens) => call("write", prompt, tokens),
  };
}"""
_TIMED = """async (calls) => {
  const [start, results] = [performance.now(), []];
  for (const [method, ...parameters] of calls) results.push(await side[method](...parameters));
  return [(performance.now() - start) / 1000, results.at(-1)];
}"""


class _Host(SimpleHTTPRequestHandler):
    sent: dict[str, int]  # bytes, by the path

    def copyfile(self, source: Any, outputfile: Any) -> None:
        self.sent[self.path] = self.connection.sendfile(source)

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def _hosted(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Host, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _prepare(job: str, root: Path) -> list[Any]:
    """Returns the arguments of the peer's `pipeline`."""
    model, precision = job.split("-")
    pipe_of, peer = partial(nf.load, MINILM if model == "minilm" else _SMOL), root / "peer"
    if not (root / job).exists():
        pipe_of().to_web(root / job, int8=precision == "int8", int4=precision == "int4")
    if not peer.exists():
        (peer / "minilm/onnx").mkdir(parents=True)
        (peer / "modules").symlink_to((_ROOT / "examples/node/node_modules").resolve())
        for name in _PUBLIC:
            (peer / "minilm" / name).symlink_to(hf_hub_download(PYTORCHS_EXPORT, name))
    shutil.copy(_ROOT / "bench/peers/web.js", peer)
    for folder in (root / job, peer):
        (folder / "blank.html").write_text("<!doctype html>")
    if model == "minilm":
        return ["feature-extraction", "minilm", {"dtype": "q8" if precision == "int8" else "fp32"}]
    if not (peer / "smol").exists():
        nf.export.to_onnx(pipe_of(), peer / "smol")
    return ["text-generation", "smol", {"dtype": "fp32", "subfolder": ""}]


def _workloads(job: str, data: Path) -> dict[str, list[Any]]:
    texts = [line.partition(" ")[2] for line in read_lines(data / "sst2/stsa.binary.dev.gz")]
    if job.startswith("smol"):
        return {
            "first": [["start"], ["write", "Once upon a time", 1]],
            "decode": [["write", "The capital of France is", _TOKENS]],
            "prefill": [["write", " ".join(texts[:5]), 1]],
        }
    return {
        "first": [["start"], ["predict", [texts[:1]]]],
        "one": [["predict", [[text]]] for text in texts[1:31]],
        "batch": [["predict", [[text] for text in texts[31:95]]]],
    }


def _visit(browser: Any, address: str, script: str, model: Any, workloads: dict[str, Any]) -> dict[str, Any]:
    _Host.sent = {}
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{address}/blank.html")
        page.evaluate(script, model)
        found = {}
        for name, calls in workloads.items():
            found[name] = page.evaluate(_TIMED, calls)
            page.wait_for_timeout(300)  # a stream that was left goes on for one more token
    return found | {"mb": round(sum(_Host.sent.values()) / 1e6, 1)}


def race(job: str, options: Any) -> dict[str, Any]:
    root = options.runs / "web"
    model, workloads = _prepare(job, root), _workloads(job, options.data)
    with sync_playwright() as playwright, _hosted(root) as address:
        first, second = (playwright.chromium.launch(executable_path=shutil.which("chromium")) for _ in "ab")
        ours, peer = [], []
        for _ in range(options.rounds):
            ours.append(_visit(first, f"{address}/{job}", _OURS, None, workloads))
            peer.append(_visit(second, f"{address}/peer", _PEER, model, workloads))
        results = {"browser": first.version, "mb": {"ours": ours[0]["mb"], "peer": peer[0]["mb"]}}

    for name in workloads:
        own, theirs = (sides.summary([each[name][0] for each in side]) for side in (ours, peer))
        speed = median(b / a for a, b in zip(own["rounds_ms"], theirs["rounds_ms"], strict=True))
        results[name] = {"ours": own, "peer": theirs, "speed": round(speed, 2)}
    if job.startswith("smol"):
        return results | {"text": {"ours": ours[0]["decode"][1], "peer": peer[0]["decode"][1]}}
    expected = nf.load(MINILM).embed([text for [text] in workloads["batch"][0][1]])
    vectors = (np.array([each["prediction"] for each in side[0]["batch"][1]]) for side in (ours, peer))
    own, theirs = (round(float((each * expected).sum(1).mean()), 4) for each in vectors)
    return results | {"cosine": {"ours": own, "peer": theirs}}


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=_JOBS, default=_JOBS)
    parser.set_defaults(rounds=3, threads=1)
    sides.run_each(parser.parse_args(), race)


if __name__ == "__main__":
    main()
