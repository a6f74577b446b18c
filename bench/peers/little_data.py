"""The other side of `bench.races.little_data`: TASK MODEL TRAIN TEST OUT THREADS. It imports nothing of ours.

SetFit has its paper's 20 iterations of pairs, or 5 on over 500 rows. Its default, every pair, would be
585,000 for Banking77's ten rows a label.
sentence-transformers has our epochs, batch and learning rate, with its own trainer and loss. Its head is
random, so where ours starts from a probe it has twice the epochs and the rate, as `--no-probe` would.
"""

import json
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from scipy.stats import spearmanr
from sklearn.metrics import f1_score


def setfit(base: str, train: Any, test: Any, out: str) -> dict[str, float]:
    from setfit import SetFitModel, Trainer, TrainingArguments

    is_multi = isinstance(train[0]["label"], list)
    if is_multi:
        names = sorted({name for labels in train["label"] for name in labels})
        train, test = (
            Dataset.from_list([{**row, "label": [int(n in row["label"]) for n in names]} for row in part])
            for part in (train, test)
        )
    model = SetFitModel.from_pretrained(base, multi_target_strategy="one-vs-rest" if is_multi else None)
    arguments = TrainingArguments(
        out,
        num_iterations=20 if len(train) <= 500 else 5,
        save_strategy="no",
        report_to="none",
        show_progress_bar=False,
    )
    Trainer(model, arguments, train_dataset=train).train()
    model.save_pretrained(out)
    saved_at, found = time.time(), np.asarray(model.predict(list(test["text"])))
    score = 100 * f1_score(list(test["label"]), found, average="micro")
    return {"saved_at": saved_at, "micro_f1" if is_multi else "accuracy": round(score, 2)}


def sentence_transformers(
    task: str, base: str, train: Any, test: Any, out: str, used: Any
) -> dict[str, float]:
    import sentence_transformers as st

    low, high = min(train["label"]), max(train["label"])
    train = train.map(lambda row: {"label": (row["label"] - low) / (high - low)})
    kind = "CrossEncoder" if task == "score" else "SentenceTransformer"
    model = st.CrossEncoder(base, num_labels=1) if task == "score" else st.SentenceTransformer(base)
    losses = (st.cross_encoder if task == "score" else st.sentence_transformer).losses
    loss = (losses.BinaryCrossEntropyLoss if task == "score" else losses.CosineSimilarityLoss)(model)
    factor = 2 if used.get("probe") else 1
    arguments = getattr(st, f"{kind}TrainingArguments")(
        out,
        num_train_epochs=factor * used["epochs"],
        per_device_train_batch_size=used["batch_size"],
        learning_rate=factor * used["lr"],
        warmup_steps=factor * used["warmup"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    getattr(st, f"{kind}Trainer")(model, arguments, train, loss=loss).train()
    model.save_pretrained(out)
    saved_at, sides = time.time(), [list(test[name]) for name in ("sentence1", "sentence2")]
    if task == "score":
        found = model.predict(list(zip(*sides, strict=True)))
    else:
        found = model.similarity_pairwise(*map(model.encode, sides))
    return {"saved_at": saved_at, "spearman": round(100 * spearmanr(found, list(test["label"])).statistic, 2)}


def main(task: str, base: str, train_file: str, test_file: str, ours: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    train, test = (
        Dataset.from_list(list(map(json.loads, Path(file).read_text().splitlines())))
        for file in (train_file, test_file)
    )
    used, out = tomllib.loads(Path(ours, "run.toml").read_text()), f"{ours}-peer"
    if task == "classify":
        print(json.dumps(setfit(base, train, test, out)))
    else:
        print(json.dumps(sentence_transformers(task, base, train, test, out, used)))


if __name__ == "__main__":
    main(*sys.argv[1:])
