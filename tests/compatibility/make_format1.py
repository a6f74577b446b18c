"""How format1/ was made. Only commit f496ed4 may run this: later releases must open what that one stored.

PYTHONPATH=<a checkout of f496ed4> python tests/compatibility/make_format1.py
"""

import json
import os
import shutil
from pathlib import Path

import numbaformer as nf
from tests.pretrained.checkpoints import edit, make

TINY = {"width": 8, "heads": 2, "ffn_width": 8, "layers": 1, "max_length": 48}
POSTS = ["We work.", "@We's café #work_here, https://x.org/a. 我们 한국에서"]
RUNS = {  # the task, its data, its settings, and the texts to predict from
    "translate": ("translate", "pairs.tsv", {**TINY, "vocab_size": 340}, ["We work.", "I eat. We sing."]),
    "classify": ("classify", "labels.tsv", {**TINY, "vocab_size": 320}, POSTS),
    "tag": ("tag", "tags.conll", {**TINY, "tokenizer": "characters", "vocab_size": 100}, POSTS),
    "lm": ("lm", "text.txt", {**TINY, "vocab_size": 320}, ["We work.", ""]),
    "mlm": ("mlm", "text.txt", {**TINY, "tokenizer": "characters", "vocab_size": 100}, ["We w[MASK]rk."]),
    "tuned-tag": ("tag", "tags.conll", {"from_": "roberta"}, POSTS),
    "tuned-lm": ("lm", "text.txt", {"from_": "gpt2"}, ["We work."]),
}
EXPORTED = "translate", "tag", "tuned-lm"


def main():
    os.chdir(Path(__file__).parent / "format1")
    for folder in filter(Path.is_dir, list(Path().iterdir())):
        shutil.rmtree(folder)
    make(Path("roberta"), "Roberta", "Model", hidden_size=6, intermediate_size=8, num_hidden_layers=1)
    make(Path("gpt2"), "GPT2", "LMHeadModel", n_embd=6, n_layer=1)
    edit(Path("gpt2"), "tokenizer_config.json", chat_template="<s>{{ messages[0].content }}{{ eos_token }}")
    results = {}
    for name, (task, data, settings, texts) in RUNS.items():
        pipe = nf.train(task, data, out=name, steps=20, lr=0.02, batch_size=4, progress=False, **settings)
        Path(name, ".lock").unlink(missing_ok=True)
        options = {"max_new_tokens": 3} if task in ("translate", "lm") else {}
        calls = [options, *({**options, "chat": True},) * (name == "tuned-lm")]
        calls += [{**options, "temperature": 0.9, "top_p": 0.9, "seed": 3}] * (task == "lm")
        results[name] = {"task": task, "texts": texts}
        results[name]["calls"] = [[each, pipe.predict_details(texts, **each)] for each in calls]
        if name in EXPORTED:
            nf.export.to_onnx(pipe, f"{name}-onnx")
        shutil.copytree(name, "resumed")
        nf.train(task, out="resumed", resume=True, steps=23, progress=False)
        history = Path("resumed/history.jsonl").read_text().splitlines()
        results[name]["next_losses"] = [json.loads(line)["loss"] for line in history[20:]]
        shutil.rmtree("resumed")
    Path("results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
