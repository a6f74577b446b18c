"""PyTorch's side of `bench.races.minutes`: `python -m bench.peers.minutes OUT MINUTES THREADS FILE...`.

It has our tokens and first weights, batches of similar lengths, and a learning rate that follows the clock.
It spends no time on validation. Its weights are saved as a model of ours, and it prints its seconds.
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import numbaformer as nf
from bench.peers.pytorch import Peer
from numbaformer.data.batching import batch_by_length
from numbaformer.inference.engine import NativeEngine
from numbaformer.pipeline.plan import plan as make_plan
from numbaformer.tasks import get_task
from numbaformer.training.settings import Settings


def batches(train: Any, tokens: int) -> Iterator[tuple[list[Any], list[Any]]]:
    rng, sources = np.random.default_rng(0), np.array([len(ids) for ids in train.inputs])
    while True:
        order = np.argsort(sources + 4 * rng.random(len(sources)))
        groups = batch_by_length(train.tokens[order], tokens=tokens)
        for rows in (order[groups[i]].tolist() for i in rng.permutation(len(groups))):
            yield [train.inputs[i].tolist() for i in rows], [train.targets[i].tolist() for i in rows]


def main(out: str, minutes: str, threads: str, *files: str) -> None:
    torch.set_num_threads(int(threads))
    half, settings = len(files) // 2, Settings(layers=4, lr=3e-3, warmup=400, minutes=float(minutes))
    plan = make_plan(get_task("translate"), list(files[:half]), list(files[half:]), settings)
    model, settings = plan.model, plan.settings
    peer = Peer("Seq2Seq", model.config, settings.label_smoothing, "cpu", "float32", settings.lr)
    peer.load_state_dict({name: torch.from_numpy(values) for name, values in model.weights().items()})
    start = time.perf_counter()
    for step, batch in enumerate(batches(plan.dataset.train, settings.batch_tokens), 1):
        if (share := (time.perf_counter() - start) / 60 / float(minutes)) >= 1:
            break
        rate = settings.lr * min(1.0, max(step / settings.warmup, 3 * share), 1.5 * (1 - share))
        for group in peer.optimiser.param_groups:
            group.update(lr=rate, betas=(0.9, 0.98))
        peer.step(*batch)
    print(time.perf_counter() - start)
    model.load_weights({name: values.numpy() for name, values in peer.state_dict().items()})
    nf.Pipeline(plan.task, NativeEngine(model), model).save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
