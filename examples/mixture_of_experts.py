"""A mixture of experts with an auxiliary loss, trained, loaded and exported as any built-in model is.

Usage: python examples/mixture_of_experts.py [TEXT FILE]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.testing import check_export, check_gradients

EXPERTS, BALANCE = 4, 0.01


class Experts(nf.Module):
    """Small feed-forward networks, mixed for each token by a router. Every expert sees every token."""

    def __init__(self, config: nf.Config, rng: np.random.Generator) -> None:
        self.router = nn.Linear(config.width, EXPERTS, rng)
        self.expand = nn.Linear(config.width, config.ffn_width, rng)  # all the experts, side by side
        self.contract = nn.Linear(config.ffn_width, config.width, rng)
        owners = np.arange(config.ffn_width) * EXPERTS // config.ffn_width
        self.owners = nf.Parameter(
            np.eye(EXPERTS)[owners], trainable=False
        )  # of each hidden feature, one-hot

    def __call__(self, x: nf.Tensor, residual: nf.Tensor | None = None) -> nf.Tensor:
        self.gates = ops.softmax(self.router(x))  # [tokens, EXPERTS]
        hidden = ops.activate(self.expand(x), "gelu") * ops.linear(self.gates, self.owners)
        return self.contract(hidden, residual=residual)

    def imbalance(self) -> nf.Loss:
        """0 when each sequence of the latest pass used its experts equally."""
        excess = EXPERTS * ops.pool(self.gates, "mean") - 1
        return ops.mean(excess * excess)


class MixtureOfExperts(nf.LanguageModel):
    def __init__(self, config: nf.Config, seed: int = 0) -> None:
        super().__init__(config, seed)
        rng = np.random.default_rng([seed, 1])
        for block in self.decoder.blocks:
            block.feed_forward = Experts(config, rng)

    def loss(self, run, inputs, targets=None, label_smoothing=0.0, total=None) -> nf.Loss:
        loss = super().loss(run, inputs, targets, label_smoothing, total)
        if not run.training:
            return loss
        fraction = self.count_targets(inputs) / total if total else 1.0  # of the update, if it is accumulated
        return loss + BALANCE * fraction * sum(
            block.feed_forward.imbalance() for block in self.decoder.blocks
        )


def build(config: nf.Config) -> nf.Model:
    return MixtureOfExperts(config)


def main(text: Path, folder: Path) -> None:
    small = build(nf.Config(vocab_size=20, width=16, heads=2, ffn_width=32, decoder_layers=2, dropout=0))
    error = check_gradients(
        lambda tokens: small.loss(tokens.run, [[1, 2, 3, 4], [5, 7]]), [[0]], module=small
    )
    print(f"gradient error: {error:.1e}, export error: {check_export(small):.1e}")

    nf.train("lm", text, out=folder, model=build, steps=200, layers=2, tokenizer="characters")
    pipe = nf.load(folder, model=build)
    print("it writes:", pipe.predict(["one two"], max_new_tokens=23)[0])

    ids = pipe.tokenizer.encode("one two")
    [cached] = nf.generate(pipe.model, [ids], max_new_tokens=30)
    for _ in cached:
        ids.append(int(pipe.model(nf.Run().tokens([ids])).numpy()[-1].argmax()))
    print("the KV cache gives what full passes give:", cached == ids[-len(cached) :])


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        counting = Path(scratch, "counting.txt")
        counting.write_text("one two three four five six seven eight nine ten\n" * 300)
        main(Path(sys.argv[1]) if sys.argv[1:] else counting, Path(scratch, "run"))
