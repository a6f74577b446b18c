"""SmolLM2 in int8, served to 1, 8 and 32 clients: `python -m bench.races.serving [--peer llama-server]`.

Each client sends its next chat request when its last has been answered. The clients share the machine with
the server. The peer needs what `bench.races.llama` does, and has Q8_0 weights and a slot for each client.
"""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import numbaformer as nf
from bench import sides
from bench.peers import llama as llama_files
from numbaformer.pretrained.hub import download

SMOLLM, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
LOADS = {1: 8, 8: 32, 32: 64}  # clients, and the requests that they send in all
_TOPICS = "rivers volcanoes chess bread Rome bees railways sleep glass jazz tides maps salt owls clocks tea"
_FORMS = (
    "Explain the history of {}.",
    "Write a long story about {}.",
    "List ten facts about {}.",
    "Why do {} matter?",
)
PROMPTS = [form.format(topic) for form in _FORMS for topic in _TOPICS.split()]


class Answer(NamedTuple):
    text: str
    tokens: int
    first: float  # seconds until its first token
    last: float


def ask(port: int, prompt: str) -> Answer:
    connection, start = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    text, first, tokens = "", 0.0, 0
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            first = first or (time.perf_counter() - start if text else 0.0)
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    connection.close()
    return Answer(text, tokens, first, time.perf_counter() - start)


def _is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextmanager
def server(*words: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*map(str, words), "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if _is_healthy(port):
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def load(words: list[Any], clients: int) -> tuple[dict[str, float], list[str]]:
    """A new server, so that it knows none of the prompts."""
    with server(*words) as port, ThreadPoolExecutor(clients) as pool:
        ask(port, "Hello")
        start = time.perf_counter()
        answers = list(pool.map(lambda prompt: ask(port, prompt), PROMPTS[: LOADS[clients]]))
        seconds = time.perf_counter() - start
    texts, tokens, firsts, lasts = zip(*answers, strict=True)
    found = {"tokens_a_second": sum(tokens) / seconds, "first_token_ms": 1000 * np.median(firsts)}
    found["p99_ms"] = 1000 * np.quantile(lasts, 0.99)
    return {name: round(float(value)) for name, value in found.items()}, list(texts)


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--peer", metavar="PROGRAM", help="llama.cpp's llama-server")
    options, results = parser.parse_args(), dict[str, Any]()
    pipe = nf.load(SMOLLM, precision="int8", threads=options.threads)
    expected = [pipe.chat([{"role": "user", "content": each}], max_new_tokens=NEW_TOKENS) for each in PROMPTS]
    with TemporaryDirectory() as scratch:
        ours = [sys.executable, "-m", "numbaformer", "serve", SMOLLM, "--precision", "int8"]
        if options.peer:
            exact = llama_files.write_gguf(download(SMOLLM, contents=True), Path(scratch, "gguf"))
            weights = llama_files.quantised(exact, "Q8_0")
        for clients in [*LOADS] * options.rounds:
            commands = {"numbaformer": ours}
            if options.peer:
                commands["llama.cpp"] = [
                    options.peer,
                    "-m",
                    weights,
                    "-np",
                    clients,
                    "-c",
                    512 * clients,
                    "--jinja",
                    "--chat-template",
                    pipe.task.chat_template,
                ]
            for name, words in commands.items():
                found, texts = load([*words, "--threads", options.threads], clients)
                if name == "numbaformer":
                    found["unlike_pipe_chat"] = sum(a != b for a, b in zip(texts, expected, strict=False))
                results.setdefault(f"{name}, {clients}", []).append(found)
                print(name, clients, found, flush=True)
    sides.save(options, results)


if __name__ == "__main__":
    main()
