"""How v0_2/ was made. Only commit f9e5bf9 may run this: later releases must open what that one stored.

PYTHONPATH=<a checkout of f9e5bf9> python tests/compatibility/make_v0_2.py
"""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numbaformer as nf
from tests.pretrained.checkpoints import edit, make
from tests.tasks.little_data import labelled

TINY = {"hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 1}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
TEXTS = ["u c c", "x f 好"]
STOPPED_AFTER = 3  # steps
RUNS = {  # the task, its data and its settings
    "few-shot": ("classify", "labels.csv", {"from_": "bert"}),
    "probe": ("classify", "labels.csv", {"from_": "bert", "lr": 3.0}),
    "adapter": ("classify", "labels.csv", {"from_": "bert", "lora": 2}),
    "two-labels": ("classify", "two_labels.csv", {"from_": "few-shot", "epochs": 2}),
    "one-type": ("tag", "tags.conll", {"from_": "tagger", "epochs": 2}),
    "chat": ("chat", "chats.jsonl", {"from_": "qwen2"}),
}
STOPPED = "few-shot", "adapter", "two-labels", "one-type", "chat"  # each has a twin that was stopped


def write_inputs():
    make(Path("bert"), "Bert", "Model", **TINY)
    tags = dict(enumerate(["O", "B-x", "I-x", "B-y", "I-y"]))
    make(Path("tagger"), "Bert", "ForTokenClassification", id2label=tags, **TINY)
    shape = {**TINY, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    make(Path("qwen2"), "Qwen2", "ForCausalLM", **shape)
    special = ["<s>", "</s>"]
    edit(Path("qwen2"), "tokenizer_config.json", chat_template=TEMPLATE, additional_special_tokens=special)

    rows = [f"{text},{label}\n" for text, label in labelled(24)]
    Path("labels.csv").write_text("text,label\n" + "".join(rows), "utf-8")
    Path("two_labels.csv").write_text("text,label\n" + "".join(row for row in rows if "好" not in row))
    Path("tags.conll").write_text("".join(f"{word} O\nc B-x\nf I-x\n\n" for word in "abdeghijklmn"))
    chats = (
        [{"role": "user", "content": f"{i}+1"}, {"role": "assistant", "content": str(i + 1)}]
        for i in range(12)
    )
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))


def train_and_stop(task, data, out, settings):
    accumulate = nf.Trainer.accumulate

    def interrupted(trainer, *batches):
        if Path(out, "checkpoint.safetensors").exists() and trainer.optimiser.steps == STOPPED_AFTER - 1:
            signal.raise_signal(signal.SIGINT)
        return accumulate(trainer, *batches)

    with patch.object(nf.Trainer, "accumulate", interrupted), suppress(KeyboardInterrupt):
        nf.train(task, data, out=out, progress=False, **settings)


def results_of(name, task):
    options = {"max_new_tokens": 3, "temperature": 0} if task == "chat" else {}
    details = nf.load(name).predict_details(TEXTS, **options)
    return {"task": task, "texts": TEXTS, "options": options, "details": details}


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shutil.rmtree(folder := Path(__file__).parent / "v0_2")
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    results = {}
    for name, (task, data, settings) in RUNS.items():
        nf.train(task, data, out=name, progress=False, **settings)
        results[name] = results_of(name, task)
        if name in STOPPED:
            train_and_stop(task, data, f"{name}-stopped", settings)
    for precision in ("int8", "int4"):
        nf.quantize("chat", precision, precision=precision)
        results[precision] = results_of(precision, "chat")
    for name in ("adapter", "adapter-stopped"):  # which name their base by its whole path
        edit(Path(name), "adapter_config.json", base_model_name_or_path="bert")
    for name in ("adapter", "two-labels", "one-type", "chat"):  # their twins are what resumes
        Path(name, "checkpoint.safetensors").unlink()
    for lock in Path().glob("*/.numbaformer.lock"):
        lock.unlink()
    Path("results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
