"""transformers repeats a fine-tuning run, whose `run.toml` is given as JSON, and prints its best score.

It has the same data, batch size, rate, schedule, clipping and validations. Each batch is padded to its own
longest row, AdamW is fused, and the loop is plain PyTorch, which costs less than the `Trainer` class.
"""

import json
import sys
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from seqeval.metrics import f1_score

from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.tasks.schemas.labelled import read_labelled
from numbaformer.tasks.schemas.tagged import read_tagged

IGNORE_INDEX = -100


def classification(used: dict[str, Any], tokenizer: Any) -> tuple[list[str], list[list[dict[str, Any]]]]:
    train = list(read_labelled(used["files"], Reading(), LoadReport()))
    labels = sorted({label for _, label, _ in train})
    parts = train, read_labelled(used["valid"], Reading(), LoadReport(), labels)
    return labels, [
        [{**tokenizer(*texts, truncation=True), "labels": labels.index(label)} for texts, label, _ in part]
        for part in parts
    ]


def tagging(used: dict[str, Any], tokenizer: Any) -> tuple[list[str], list[list[dict[str, Any]]]]:
    parts = [list(read_tagged(used[key], Reading(), LoadReport())) for key in ("files", "valid")]
    labels = sorted({tag for _, marks in parts[0] for _, _, tag in marks})

    def example(text: str, marks: list[tuple[int, int, str]]) -> dict[str, Any]:
        words, tags = [text[start:end] for start, end, _ in marks], [tag for _, _, tag in marks]
        encoded = tokenizer(words, is_split_into_words=True, truncation=True)
        owners = encoded.word_ids()
        firsts = [
            None if word == before else word for word, before in zip(owners, [None, *owners], strict=False)
        ]
        return {
            **encoded,
            "labels": [IGNORE_INDEX if word is None else labels.index(tags[word]) for word in firsts],
        }

    return labels, [[example(*sentence) for sentence in part] for part in parts]


@torch.no_grad()
def score(model: Any, batches: Any, labels: list[str], tags: bool) -> float:
    model.eval()
    rows = [
        pair
        for batch in batches
        for pair in zip(batch["labels"], model(**batch).logits.argmax(-1), strict=True)
    ]
    if not tags:
        return 100 * sum(int(true == found) for true, found in rows) / len(rows)
    truth, found = (
        [[labels[i] for i in row[side][row[0] != IGNORE_INDEX]] for row in rows] for side in (0, 1)
    )
    return 100 * f1_score(truth, found)


def main(used: dict[str, Any]) -> None:
    torch.manual_seed(used["seed"])
    torch.set_num_threads(used["threads"])
    tags, tokenizer = used["task"] == "tag", transformers.AutoTokenizer.from_pretrained(used["from"])
    labels, (train, valid) = (tagging if tags else classification)(used, tokenizer)
    kind = (
        transformers.AutoModelForTokenClassification
        if tags
        else transformers.AutoModelForSequenceClassification
    )
    model = kind.from_pretrained(used["from"], num_labels=len(labels))
    collate = (
        transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding
    )(tokenizer)
    size = used["batch_size"] * used["accumulate"]
    batches = torch.utils.data.DataLoader(train, size, shuffle=True, collate_fn=collate)
    checks = torch.utils.data.DataLoader(
        sorted(valid, key=lambda row: len(row["input_ids"])), size, collate_fn=collate
    )
    optimiser = torch.optim.AdamW(
        model.parameters(), used["lr"], (0.9, 0.98), weight_decay=used["weight_decay"], fused=True
    )
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, used["warmup"], used["epochs"] * len(batches)
    )
    best = -1.0
    for _ in range(used["epochs"]):
        model.train()
        for batch in batches:
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), used["clip_norm"])
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        if (found := score(model, checks, labels, tags)) > best:
            best = found
            with TemporaryDirectory() as folder:
                model.save_pretrained(folder)
    print(json.dumps({"f1" if tags else "accuracy": round(best, 3), "version": transformers.__version__}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
