"""transformers repeats a run of `train transcribe`: `python -m bench.peers.whisper_tuning RUN OUT`.

It has the same clips, window, batch size, rate, schedule and clipping. Its spectrograms are made once and
never varied, it validates nothing, AdamW is fused, and the loop is plain PyTorch.
"""

import csv
import json
import sys
import tomllib
from pathlib import Path

import torch
import transformers

from numbaformer.data.sound import RATE, Recording

IGNORE_INDEX = -100


def main(run: Path, out: Path) -> None:
    used = tomllib.loads((run / "run.toml").read_text("utf-8"))
    seconds = json.loads((run / "config.json").read_bytes())["task_config"]["seconds"]
    steps = json.loads((run / "history.jsonl").read_text().splitlines()[-1])["step"]
    torch.manual_seed(used["seed"])

    model = transformers.WhisperForConditionalGeneration.from_pretrained(used["from"]).train()
    model.config.max_source_positions, encoder = 50 * seconds, model.model.encoder
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[: 50 * seconds]
    )
    model.generation_config.language = "en"
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    tokenizer = transformers.AutoTokenizer.from_pretrained(used["from"], language="en", task="transcribe")

    _, *rows = csv.reader(Path(used["files"][0]).read_text("utf-8").splitlines())
    sounds = [Recording(path, "").whole(seconds) for path, _ in rows]
    features = extractor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    encoded = tokenizer([f" {text}" for _, text in rows], padding=True, return_tensors="pt")
    labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, IGNORE_INDEX)[:, 1:]
    size = used["batch_size"] * used["accumulate"]
    sampler = torch.utils.data.RandomSampler(rows, num_samples=steps * size)

    optimiser = torch.optim.AdamW(
        model.parameters(), used["lr"], (0.9, 0.98), weight_decay=used["weight_decay"], fused=True
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, used["warmup"], steps)
    for batch in torch.utils.data.BatchSampler(sampler, size, drop_last=False):
        model(features[batch], labels=labels[batch]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), used["clip_norm"])
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    for part in (model, extractor, tokenizer):
        part.save_pretrained(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
