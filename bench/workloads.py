"""The five training workloads, and seeded batches for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import numbaformer as nf


@dataclass(frozen=True)
class Workload:
    kind: str  # the model's class
    config: nf.Config
    rows: int
    length: int = 0  # of a language model's rows

    @property
    def label_smoothing(self) -> float:
        return 0.1 if self.kind == "Seq2Seq" else 0.0

    def model(self) -> nf.Model:
        if self.kind == "Classifier":
            return nf.Classifier(self.config, labels=["no", "yes"])
        return nf.Seq2Seq(self.config) if self.kind == "Seq2Seq" else nf.LanguageModel(self.config)

    def batch(self, rng: np.random.Generator, scale: int = 1) -> tuple[list[list[int]], Any]:
        """Inputs and targets, as Python lists."""
        rows = self.rows * scale

        def sequences(lengths: Any) -> list[list[int]]:
            return [rng.integers(self.config.vocab_size, size=round(n)).tolist() for n in lengths]

        if self.kind == "Seq2Seq":
            return sequences(rng.normal(15, 1.5, rows)), sequences([16] * rows)
        if self.kind == "Classifier":
            return sequences(rng.normal(25, 11, rows).clip(4, 66)), rng.integers(2, size=rows).tolist()
        return sequences([self.length + 1] * rows), None

    def flops(self, inputs: list[list[int]], targets: Any) -> float:
        """Three times the forward pass's work on real tokens; a causal mask halves attention."""
        c, lengths = self.config, np.array([len(row) for row in inputs], float)

        def stack(n: Any, layers: int, seen: float) -> Any:
            return layers * n * c.width * (4 * c.width + 2 * c.ffn_width + 2 * n * seen)

        if self.kind == "Classifier":
            work = stack(lengths, c.encoder_layers, 1) + 2 * c.width
        elif self.kind == "LanguageModel":
            work = stack(lengths - 1, c.decoder_layers, 0.5) + (lengths - 1) * c.width * c.vocab_size
        else:
            written = np.array([len(row) - 1 for row in targets], float)
            cross = 2 * c.width * ((lengths + written) * c.width + lengths * written)
            work = stack(lengths, c.encoder_layers, 1) + stack(written, c.decoder_layers, 0.5)
            work += c.decoder_layers * cross + written * c.width * c.vocab_size
        return 6 * float(work.sum())


def _config(
    vocabulary: int, shape: tuple[int, ...], layers: tuple[int, int], dropout: float, activation: str
) -> nf.Config:
    width, heads, ffn_width = shape
    return nf.Config(
        vocab_size=vocabulary,
        width=width,
        heads=heads,
        ffn_width=ffn_width,
        encoder_layers=layers[0],
        decoder_layers=layers[1],
        dropout=dropout,
        activation=activation,
    )


WORKLOADS = {
    "mt-tiny": Workload("Seq2Seq", _config(10000, (128, 4, 256), (4, 4), 0.3, "relu"), 270),
    "mt-base": Workload("Seq2Seq", _config(10000, (512, 8, 2048), (6, 6), 0.1, "relu"), 136),
    "finetune": Workload("Classifier", _config(30522, (384, 12, 1536), (6, 0), 0.1, "gelu"), 32),
    "lm-small": Workload("LanguageModel", _config(65, (128, 4, 512), (0, 4), 0.0, "gelu"), 12, 64),
    "lm-long": Workload("LanguageModel", _config(8192, (384, 6, 1536), (0, 6), 0.1, "gelu"), 2, 1024),
}
