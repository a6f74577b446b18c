"""One side of the training benchmark, in a process of its own. It answers lines of JSON."""

import gc
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import numbaformer as nf
from bench.workloads import WORKLOADS, Workload
from numbaformer.kernels import get_backend

LR = 1e-4


class Ours:
    def __init__(self, device: str, precision: str, threads: int) -> None:
        self.backend: Any = get_backend(device, precision)
        self.backend.set_threads(threads)

    def build(self, workload: Workload) -> Callable[..., Any]:
        device, precision = self.backend.device, self.backend.precision
        if device == "cuda":
            self.backend.memory.pool.release()
        smoothing, optimiser = workload.label_smoothing, nf.AdamW(lr=LR)
        return nf.Trainer(
            workload.model(), optimiser, label_smoothing=smoothing, device=device, precision=precision
        ).step

    def device_bytes(self) -> int:
        """The pool never shrinks, so what is held now is the peak."""
        return int(self.backend.memory.held)


class PyTorch:
    def __init__(self, device: str, precision: str, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        self.device, self.precision, self.cuda = device, precision, torch.cuda

    def build(self, workload: Workload) -> Callable[..., Any]:
        from bench.peer import Peer

        if self.device == "cuda":
            self.cuda.empty_cache()
            self.cuda.reset_peak_memory_stats()
        return Peer(
            workload.kind, workload.config, workload.label_smoothing, self.device, self.precision, LR
        ).step

    def device_bytes(self) -> int:
        """Live tensors only, without what its allocator keeps in reserve."""
        return self.cuda.max_memory_allocated()


def main(name: str, device: str, precision: str, threads: str) -> None:
    side = (Ours if name == "numbaformer" else PyTorch)(device, precision, int(threads))
    current, step = None, None
    for line in sys.stdin:
        request = json.loads(line)
        workload, scale = WORKLOADS[request["workload"]], request["scale"]
        if step is None or current != (workload, scale):
            current, step = (workload, scale), None
            gc.collect()
            step = side.build(workload)
        rng = np.random.default_rng(request["seed"])
        batches = [workload.batch(rng, scale) for _ in range(request["steps"])]
        start = time.perf_counter()
        for batch in batches:
            loss = step(*batch)
        loss = float(loss)  # which waits for the whole of the last step, on either side
        seconds = (time.perf_counter() - start) / len(batches)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        size = side.device_bytes() if device == "cuda" else resident
        print(json.dumps({"seconds": seconds, "loss": loss, "bytes": size}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
