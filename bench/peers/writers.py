"""transformers, and peft, repeat the run in a folder, and save their model beside it.

They have the same rows, epochs, rows an update, learning rate, schedule, clipping and adapters. Batches are
padded to their own longest row, AdamW is fused, and the loop is plain PyTorch. There is no validation.
"""

import csv
import json
import random
import sys
import tomllib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

IGNORE_INDEX = -100


def example(tokenizer: Any, used: dict[str, Any], prompt: str, answer: str) -> dict[str, Any]:
    if used["task"] == "translate":
        return dict(tokenizer(used["prefix"] + prompt, text_target=answer))
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    before = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    return {"input_ids": ids, "labels": [IGNORE_INDEX] * before + ids[before:]}


def main(folder: Path, steps: int = 0) -> None:
    used, translates = tomllib.loads((folder / "run.toml").read_text()), "t5" in folder.name
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(used["from"])
    model = kind.from_pretrained(used["from"], dtype=torch.float32).train()
    if rank := used.get("lora"):
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, settings)
    with open(used["files"][0], encoding="utf-8", newline="") as file:
        rows = [example(tokenizer, used, *row) for row in list(csv.reader(file))[1:]]
    rows = rows[len(rows) // 20 :]  # as many as we train on
    steps = steps or json.loads((folder / "history.jsonl").read_text().splitlines()[-1])["step"]
    size = used["batch_size"] * used["accumulate"]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(
        trained, used["lr"], (0.9, 0.98), weight_decay=used["weight_decay"], fused=True
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, used["warmup"], steps)
    order = [row for epoch in range(3) for row in random.Random(epoch).sample(rows, len(rows))]
    for step in range(steps):
        model(**collate(order[step * size : (step + 1) * size]), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, used["clip_norm"])
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(f"{folder}-peer")
    tokenizer.save_pretrained(f"{folder}-peer")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
