"""A block of your own trains, passes the gradient check and exports, with no backward or ONNX code.

Usage: python examples/own_module.py [FOLDER FOR THE EXPORT]
"""

import sys
from tempfile import TemporaryDirectory

import numpy as np

import numbaformer as nf
from numbaformer import nn
from numbaformer.testing import check_gradients


class ParallelBlock(nf.Module):
    """x + attention(norm(x)) + feed_forward(norm(x)): the two sub-layers side by side, not in turn."""

    def __init__(self, config: nf.Config, rng: np.random.Generator) -> None:
        self.norm = nn.LayerNorm(config.width)
        self.attention = nn.SelfAttention(config, rng, causal=True)
        self.feed_forward = nn.FeedForward(config, rng)

    def __call__(self, x: nf.Tensor) -> nf.Tensor:
        normal = self.norm(x)
        return self.feed_forward(normal, residual=self.attention(normal, residual=x))


def counting(rng: np.random.Generator) -> list[list[int]]:
    """Sequences that count modulo 20 in steps of 1 to 3. Only attention can tell which step it is."""
    starts, steps, lengths = rng.integers([[0], [1], [8]], [[20], [4], [16]], size=(3, 32))
    return [((a + b * np.arange(n)) % 20).tolist() for a, b, n in zip(starts, steps, lengths, strict=True)]


def main(out: str) -> None:
    rng = np.random.default_rng(0)
    config = nf.Config(
        vocab_size=20, width=48, heads=4, ffn_width=96, decoder_layers=0, norm="pre", dropout=0, max_length=32
    )
    model = nf.LanguageModel(config)
    model.decoder.blocks = [ParallelBlock(config, rng) for _ in range(2)]
    print(f"gradient error: {check_gradients(model, [[1, 2, 3, 4], [5, 7]]):.1e}")

    trainer = nf.Trainer(model, nf.AdamW(lr=5e-3))
    for step in range(301):
        loss = trainer.step(counting(rng))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    following = model(nf.Run().tokens([[2, 5, 8, 11]])).numpy()[-1].argmax()
    print(f"after 2 5 8 11 comes {following}")

    export = nf.export.to_onnx(model, out)
    print(f"exported {', '.join(export.files)} with error {export.error:.1e}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
