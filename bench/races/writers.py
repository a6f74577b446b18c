"""Fine-tuning a translator and a chat model, beside their peers: `python -m bench.races.writers DATA`.

A time is a whole process's, from its start to a saved model, and memory is that process's peak. The peer is
timed with glibc keeping its memory, and its peak is that of five steps without. Both sides'
models are scored by the same greedy search. `decode` needs `pip install ctranslate2`. Results are added to
those in `--out`.
"""

import csv
import gzip
import shutil
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu

import numbaformer as nf
from bench import sides
from bench.sides import measured

T5, SMOL, PREFIX = (
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "translate English to German: ",
)
JOBS = {
    "t5": ("translate", "--from", T5, "--epochs", 2, "--prefix", PREFIX),
    "lora": ("chat", "--from", SMOL, "--lora", 8, "--epochs", 1),
    "full": ("chat", "--from", SMOL, "--steps", 5),  # for its memory
}


def multi30k(data: Path, part: str, count: int) -> list[tuple[str, str]]:
    texts = (gzip.decompress((data / f"multi30k/{part}.{side}.gz").read_bytes()) for side in ("en", "de"))
    return list(zip(*(text.decode().split("\n")[:count] for text in texts), strict=True))


def e2e(data: Path, part: str) -> list[Any]:
    with gzip.open(data / f"e2e/{part}.csv.gz", "rt", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def score(model: Any, job: str, data: Path) -> dict[str, Any]:
    pipe = nf.load(model)
    if job == "t5":
        return {
            "bleu": round(pipe.evaluate(multi30k(data, "test_2016_flickr", 300), prefix=PREFIX)["bleu"], 2)
        }
    references: dict[str, list[str]] = {}
    for prompt, reference in e2e(data, "valid"):
        references.setdefault(prompt, []).append(reference)
    answers, shorter = (pipe.predict(list(references), chat=True, max_new_tokens=n) for n in (200, 199))
    bleu = corpus_bleu(answers, list(zip(*references.values(), strict=True))).score
    return {"bleu": round(bleu, 2), "unfinished": sum(a != b for a, b in zip(answers, shorter, strict=True))}


def same_in_peft(folder: Path, prompts: list[str]) -> int:
    """For how many of the prompts it writes our text."""
    import peft
    import torch
    import transformers

    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, same = transformers.AutoTokenizer.from_pretrained(SMOL), 0
    for prompt, ours in zip(prompts, nf.load(folder).predict(prompts), strict=True):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=200)[0, inputs["input_ids"].shape[1] :]
        same += tokenizer.decode(written, skip_special_tokens=True) == ours
    return same


def table_for(job: str, options: Any) -> Path:
    table = options.runs / f"{job}.csv"
    rows = multi30k(options.data, "train", 3000) if job == "t5" else e2e(options.data, "train")
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("input", "output"), *rows])
    return table


def tune(job: str, options: Any) -> dict[str, Any]:
    (task, *words), out, table = JOBS[job], options.runs / job, table_for(job, options)
    shutil.rmtree(out, ignore_errors=True)
    found = {"numbaformer": measured("numbaformer", "train", task, table, *words, "--out", out)}
    if options.peer:
        found["transformers"] = peer = {"mb": measured("bench.peers.writers", out, 5)["mb"]}
        if job != "full":
            peer["seconds"] = measured("bench.peers.writers", out, **sides.KEEP_MEMORY)["seconds"]
    if job != "full":
        for side, folder in zip(found, (out, f"{out}-peer"), strict=False):
            found[side] |= score(folder, job, options.data)
    if job == "t5":
        found["untuned"] = score(T5, job, options.data)
    if job == "lora":
        found["numbaformer"]["same_in_peft_of_5"] = same_in_peft(
            out, [row[0] for row in e2e(options.data, "valid")[:10:2]]
        )
    return found


def decode(options: Any) -> dict[str, Any]:
    """t5-small translates 300 lines. Each side has its tokenising inside the time, and they take turns."""
    import ctranslate2
    import transformers

    texts = [PREFIX + source for source, _ in multi30k(options.data, "test_2016_flickr", 300)]
    folder, tokenizer = str(options.runs / "t5-ctranslate2"), transformers.AutoTokenizer.from_pretrained(T5)
    ctranslate2.converters.TransformersConverter(T5).convert(folder, force=True)

    def theirs(translator: Any, batch: int, beams: int) -> list[str]:
        sources = list(map(tokenizer.convert_ids_to_tokens, tokenizer(texts)["input_ids"]))
        results = translator.translate_batch(sources, beam_size=beams, max_batch_size=batch)
        ids = [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    found = {}
    for precision in ("float32", "int8"):
        pipe = nf.load(T5, precision=precision, threads=options.threads)
        translator = ctranslate2.Translator(folder, compute_type=precision, intra_threads=options.threads)
        for beams in (1, 4):
            runs = {"numbaformer": partial(pipe.predict, texts, beams=beams)}
            runs["CTranslate2"] = partial(theirs, translator, 128 // beams, beams)
            pipe.predict(texts[:40], beams=beams)
            seconds, written = {name: list[float]() for name in runs}, {}
            for name, run in [*runs.items()] * options.rounds:
                start, written[name] = time.perf_counter(), run()
                seconds[name].append(round(time.perf_counter() - start, 2))
            found[f"{precision}, {beams} beam(s)"] = {
                **{
                    name: {"seconds": statistics.median(each), "rounds": each}
                    for name, each in seconds.items()
                },
                "same_lines": sum(a == b for a, b in zip(*written.values(), strict=True)),
            }
    return found


def measure(name: str, options: Any) -> dict[str, Any]:
    return decode(options) if name == "decode" else tune(name, options)


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*JOBS, "decode"], default=[*JOBS, "decode"])
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    sides.run_each(options, measure)


if __name__ == "__main__":
    main()
