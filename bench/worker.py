"""One side of a benchmark, in a process of its own. It answers lines of JSON."""

import gc
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import numbaformer as nf
from bench import single_ops
from bench.workloads import WORKLOADS, Workload
from numbaformer.kernels import training_projections

LR = 1e-4


class Ours:
    def __init__(self, device: str, precision: str, threads: int) -> None:
        self.precision = precision
        self.backend: Any = training_projections(device, precision).backend
        self.set_threads = self.backend.set_threads
        self.set_threads(threads)

    def build(self, workload: Workload) -> Callable[..., Any]:
        device, precision = self.backend.device, self.precision
        if device == "cuda":
            self.backend.memory.pool.release()
        smoothing, optimiser = workload.label_smoothing, nf.AdamW(lr=LR)
        return nf.Trainer(
            workload.model(), optimiser, label_smoothing=smoothing, device=device, precision=precision
        ).step

    def single_op(self, case: single_ops.Case) -> single_ops.Pass:
        return single_ops.ours(case, self.precision)

    def device_bytes(self) -> int:
        """The pool never shrinks, so what is held now is the peak."""
        return int(self.backend.memory.held)


class PyTorch:
    def __init__(self, device: str, precision: str, threads: int) -> None:
        import torch

        self.set_threads = torch.set_num_threads
        self.set_threads(threads)
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        self.device, self.precision, self.cuda = device, precision, torch.cuda

    def build(self, workload: Workload) -> Callable[..., Any]:
        from bench.peers.pytorch import Peer

        if self.device == "cuda":
            self.cuda.empty_cache()
            self.cuda.reset_peak_memory_stats()
        peer = Peer(workload.kind, workload.config, workload.label_smoothing, self.device, self.precision, LR)
        if os.environ.get("COMPILE_PEER"):
            peer.compile_parts()
        return peer.step

    single_op = staticmethod(single_ops.pytorch)

    def device_bytes(self) -> int:
        """Live tensors only, without what its allocator keeps in reserve."""
        return self.cuda.max_memory_allocated()


def peak_resident() -> int:
    """This process's largest size so far, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Worker:
    """Keeps what it built for as long as the requests stay with one workload or op."""

    def __init__(self, library: str, device: str, precision: str, threads: str) -> None:
        self.side = (Ours if library == "numbaformer" else PyTorch)(device, precision, int(threads))
        self.device, self._key, self._built = device, None, None

    def built(self, key: Any, build: Callable[[], Any]) -> Any:
        if key != self._key:
            self._key, self._built = key, None
            gc.collect()
            self._built = build()
        return self._built

    def train(self, workload: str, scale: int, seed: int, steps: int) -> dict[str, Any]:
        step = self.built((workload, scale), lambda: self.side.build(WORKLOADS[workload]))
        rng = np.random.default_rng(seed)
        batches = [WORKLOADS[workload].batch(rng, scale) for _ in range(steps)]
        start = time.perf_counter()
        for batch in batches:
            loss = step(*batch)
        loss = float(loss)  # which waits for the whole of the last step, on either side
        seconds = (time.perf_counter() - start) / steps
        size = self.side.device_bytes() if self.device == "cuda" else peak_resident()
        return {"seconds": seconds, "loss": loss, "bytes": size}

    def run_op(self, op: str, steps: int) -> dict[str, float]:
        forward, seconds = self.built(op, lambda: self.side.single_op(single_ops.CASES[op])), np.zeros(2)
        for _ in range(steps):
            start = time.perf_counter()
            backward = forward()
            middle = time.perf_counter()
            backward()
            seconds += middle - start, time.perf_counter() - middle
        return {"forward": seconds[0] / steps, "backward": seconds[1] / steps}

    def answer(self, request: dict[str, Any]) -> Any:
        if "threads" in request:
            return self.side.set_threads(request["threads"])
        if "peak" in request:
            return self.side.backend.peak()
        return self.run_op(**request) if "op" in request else self.train(**request)


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps(worker.answer(json.loads(line))), flush=True)
