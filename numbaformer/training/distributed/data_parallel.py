"""Data parallelism: every rank holds the whole model and sees the whole batch, and computes some rows."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.inference.engine import NativeEngine
from numbaformer.models import Model
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.optimiser import AdamW
from numbaformer.training.trainer import Batches, Trainer


def row_tokens(inputs: Sequences, targets: Any) -> list[int]:
    """Of each input and its target. A label counts as none."""
    if targets is None:
        return [len(ids) for ids in inputs]
    return [len(ids) + length_hint(target) for ids, target in zip(inputs, targets, strict=True)]


def own_rows(tokens: Sequence[int], ranks: Ranks) -> tuple[int, int]:
    """Where this rank's rows start and end. They hold about its share of the tokens, and may be none."""
    counts = np.asarray(tokens) + 1  # an empty row needs an owner too
    middles = counts.cumsum() - counts / 2
    start, end = np.searchsorted(middles, counts.sum() * (ranks.rank + np.arange(2)) / ranks.size)
    return int(start), int(end)


class ParallelTrainer(Trainer):
    """Each rank passes the same batches, and gets the update and the loss that one process would."""

    def __init__(self, ranks: Ranks, model: Model, optimiser: AdamW, **options: Any) -> None:
        super().__init__(model, optimiser, **options)
        self.ranks = ranks

    def _find_gradients(self, batches: Batches, candidates: Candidates | None) -> Loss:
        tokens = [count for batch in batches for count in row_tokens(*batch)]
        (start, end), own, passed = own_rows(tokens, self.ranks), [], 0
        for inputs, targets in batches:
            rows = slice(max(0, start - passed), max(0, end - passed))
            if len(inputs[rows]):
                own.append((inputs[rows], None if targets is None else targets[rows]))
            passed += len(inputs)
        return self._add_up(float(self._backward(own, start, self._count_targets(batches), candidates)))

    def _add_up(self, loss: float) -> Loss:
        """Sum the ranks' gradients and losses. A GPU's gradients go by way of the host."""
        backend, gradients = self.backend, self.optimiser.gradients
        on_host = gradients if backend.device == "cpu" else backend.download(gradients)
        loss = self.ranks.add(on_host, loss)
        if on_host is not gradients:
            backend.write(gradients, on_host)
        return Loss({}, loss)


class ParallelEngine(NativeEngine):
    """Each rank asks for the same logits, and gets them all."""

    def __init__(self, ranks: Ranks, model: Model, precision: str) -> None:
        super().__init__(model, precision)
        self.ranks = ranks

    def batch_scale(self, tokens: int) -> int:
        """Ranks must cut the same batches, whatever memory each has free."""
        return super().batch_scale(tokens) if self.ranks.size == 1 else 1

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        lengths = [len(ids) for ids in sequences]
        start, end = own_rows(lengths, self.ranks)
        if chosen is not None:
            chosen = chosen[sum(lengths[:start]) : sum(lengths[:end])]
        own = [super().logits(sequences[start:end], chosen)] if start < end else []
        return np.concatenate([part for parts in self.ranks.gathered(own) for part in parts])
