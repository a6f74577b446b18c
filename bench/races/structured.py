"""SmolLM2 under a JSON Schema: `python -m bench.races.structured DATA [--only JOB...] [--peer llama-server]`.

`seeded`, `alone` and `text` sample from the untuned model in int8, with a schema and then freely for as many
tokens. `e2e` tunes it to turn a restaurant's description into its fields. `server` serves that model, against
llama.cpp's server with Q8_0 weights. Each client sends its next request when its last has been answered.
Give a `--peer` that is compiled for the processor: a packaged one may use no vector instructions at all.
"""

import http.client
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

import numbaformer as nf
from bench import sides
from bench.races.serving import SMOLLM, server
from bench.races.writers import e2e
from bench.schemas import random_case
from numbaformer.inference.request import Request
from numbaformer.inference.scheduler import Budget
from numbaformer.inference.search import complete
from numbaformer.training.written_answers import Answer, score_answers

LIMIT = 1024  # new tokens
STORY = {"type": "string", "minLength": 500, "maxLength": 600}  # of which the grammar forces nothing
SAMPLED = {  # the cases, and how many run at once
    "seeded": ([random_case(seed) for seed in range(200)], 32),
    "alone": ([random_case(seed) for seed in range(12)], 1),
    "text": ([(STORY, f"Tell a story about the number {n}.") for n in range(32)], 32),
}
LOADS = {1: 12, 8: 48}  # clients, and the requests that they send in all
LOOKUP = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 4]
KEYS = "name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near"
NAMES = "name", "near"  # any text, where each other field has a few values
SCORES = "valid_json", "field_f1", "exact_match"


def sampled(job: str, options: Any) -> dict[str, Any]:
    """Only 32 grammars are kept, so each round of `seeded` compiles its schemas again."""
    cases, rows = SAMPLED[job]
    pipe = nf.load(SMOLLM, precision="int8", threads=options.threads)

    def write(own_options: list[dict[str, Any]]) -> tuple[list[Request], float]:
        start, requests = time.perf_counter(), []
        for line, ((_, prompt), own) in enumerate(zip(cases, own_options, strict=False), 1):
            requests += pipe.task.requests([prompt], [line], {"chat": True, "temperature": 1.0, **own})
        complete(pipe.engine, requests, Budget(rows))
        return requests, time.perf_counter() - start

    write([{"schema": {"type": "object"}, "max_new_tokens": 20}] * rows)
    found: dict[str, Any] = {"held": [], "free": []}
    for _ in range(options.rounds):
        requests, seconds = write([{"schema": schema, "max_new_tokens": LIMIT} for schema, _ in cases])
        counts = [len(each.tokens) for each in requests]
        found["held"].append(round(sum(counts) / seconds))
        _, seconds = write([{"max_new_tokens": count, "min_new_tokens": count} for count in counts])
        found["free"].append(round(sum(counts) / seconds))

    ended = valid = 0
    for request, (schema, _) in zip(requests, cases, strict=True):
        if request.finish_reason != "length":
            text = "".join(pipe.task.detokenizer(request).spell(request.answer))
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            ended += 1
            valid += validator.is_valid(json.loads(text))
    return found | {"cases": len(cases), "ended": ended, "valid": valid, "tokens": sum(counts)}


def reversed_e2e(data: Path, part: str) -> list[tuple[str, str]]:
    """Each description, and its fields as JSON."""
    fields = re.compile(r"(\w[\w ]*)\[(.*?)\]")
    return [
        (text, json.dumps(dict(fields.findall(listed)), ensure_ascii=False))
        for listed, text in e2e(data, part)
    ]


def e2e_schema(data: Path) -> dict[str, Any]:
    answers = [json.loads(answer) for _, answer in reversed_e2e(data, "train")]
    properties = {key: {"enum": sorted({each[key] for each in answers if key in each})} for key in KEYS}
    properties |= {key: {"type": "string", "maxLength": 40} for key in NAMES}
    return {"type": "object", "properties": properties, "required": ["name"], "additionalProperties": False}


def tuned(options: Any) -> nf.Pipeline:
    """On the first of the two descriptions of each restaurant."""
    if not (out := options.runs / "e2e-fields").exists():
        rows, valid = reversed_e2e(options.data, "train")[::2], reversed_e2e(options.data, "valid")
        nf.train("chat", rows, valid=valid, out=out, from_=SMOLLM, lora=8, epochs=1, threads=options.threads)
    return nf.load(out, threads=options.threads)


def fields(_: str, options: Any) -> dict[str, Any]:
    """The untuned model is told what to do."""
    valid, schema = reversed_e2e(options.data, "valid"), e2e_schema(options.data)
    request = f"Give the restaurant's facts as JSON, with any of {list(KEYS)}."
    asked = [(f"{text}\n\n{request}", answer) for text, answer in valid]
    found = {}
    for name, pipe, rows in (("tuned", tuned(options), valid), ("untuned", nf.load(SMOLLM), asked)):
        for way, own in (("free", {}), ("held", {"schema": schema})):
            scores = pipe.evaluate(rows, **own)
            found[f"{name}, {way}"] = {score: round(scores[score], 1) for score in SCORES}
    return found


def ask(port: int, schema: dict[str, Any], prompt: str) -> str:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 200, "temperature": 0}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "fields", "schema": schema}}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return json.load(connection.getresponse())["choices"][0]["message"]["content"]


def served(job: str, options: Any) -> dict[str, Any]:
    """Each round has a new server, which knows none of the prompts."""
    merged, gguf = options.runs / "e2e-int8", options.runs / "e2e-gguf"
    if not merged.exists():
        tuned(options).to_gguf(gguf, int8=True)
        nf.quantize(options.runs / "e2e-fields", merged, "int8")
    clients, schema = int(job.removeprefix("server-")), e2e_schema(options.data)
    rows = reversed_e2e(options.data, "valid")[::2][: LOADS[clients]]
    peer = [options.peer, "-m", next(gguf.glob("*.gguf")), "-np", clients, "-c", 512 * clients]
    peer += LOOKUP if clients == 1 else []
    commands = {"numbaformer": [sys.executable, "-m", "numbaformer", "serve", merged], "llama.cpp": peer}

    found = {name: {"answers_a_second": []} for name in commands}
    for name, words in [*commands.items()] * options.rounds:
        with server(*words, "--threads", options.threads) as port, ThreadPoolExecutor(clients) as pool:
            ask(port, schema, "Hello")
            start = time.perf_counter()
            texts = list(pool.map(partial(ask, port, schema), [prompt for prompt, _ in rows]))
            found[name]["answers_a_second"].append(round(len(rows) / (time.perf_counter() - start), 2))
        scores = score_answers([Answer(0, *row, text) for row, text in zip(rows, texts, strict=True)])
        found[name] |= {score: round(scores[score], 1) for score in SCORES}
    return found


JOBS = dict.fromkeys(SAMPLED, sampled) | {"e2e": fields} | {f"server-{clients}": served for clients in LOADS}


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peer", metavar="PROGRAM", default="llama-server", help="llama.cpp's server")
    parser.set_defaults(rounds=3, precision="int8")
    sides.run_each(parser.parse_args(), lambda job, options: JOBS[job](job, options))


if __name__ == "__main__":
    main()
