"""A plain file host for web exports, and calls of their back end from inside the page."""

import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import pytest

_CALL = """async ([method, parameters]) => {
  const backend = await import("./backend.js");
  try {
    if (method !== "write") return await backend[method](...parameters);
    const pieces = await Array.fromAsync(backend.write(...parameters));
    const notices = pieces.flatMap((piece) => piece.notices ?? []);
    return { prediction: pieces.map((piece) => piece.text).join(""), notices };
  } catch (failure) {
    return { failure: failure.kind, detail: failure.message };
  }
}"""
_UNTIL = """async (selector) => {
  for (const start = Date.now(); !document.querySelector(selector); ) {
    if (Date.now() > start + 60_000) throw new Error(`there is still no ${selector}`);
    await new Promise((resume) => setTimeout(resume, 5));
  }
}"""


class PlainFiles(SimpleHTTPRequestHandler):
    """It knows no type for WebAssembly or for .mjs, and sends no special header."""

    extensions_map: ClassVar = {".wasm": "text/plain", ".mjs": "text/plain", ".js": "text/javascript"}

    def handle(self):
        with suppress(ConnectionError):  # a page may close in the middle of a download
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def hosted(folder, handler=PlainFiles):
    """Gives its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def until(page, selector):
    """Playwright's own waits are slower to notice, or need an `eval` that the page's policy forbids."""
    page.evaluate(_UNTIL, selector)
    return page


def loaded(page):
    """Waits until the model has loaded, or has failed to."""
    return until(page, "#first, [role=alert] p")


def call(page, method, *parameters):
    return page.evaluate(_CALL, [method, list(parameters)])


def comparable(result, tolerance=None):
    """With only the codes of its notices, and with any `tolerance` round its floats."""
    if isinstance(result, dict):
        found = {key: comparable(value, tolerance) for key, value in result.items() if key != "notices"}
        codes = sorted({notice["code"] for notice in result.get("notices", ())})
        return found | {"notices": codes} if codes else found
    if isinstance(result, list | tuple):
        return [comparable(each, tolerance) for each in result]
    return pytest.approx(result, abs=tolerance) if tolerance and isinstance(result, float) else result
