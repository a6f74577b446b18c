"""An op and a loss of your own, gradient-checked and then trained in your own loop.

Usage: python examples/own_op.py
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.export import Graph
from numbaformer.testing import check_export, check_gradients

Array = NDArray[Any]


def swish_forward(x: Array, beta: Array) -> Array:
    """x · sigmoid(beta · x), with a learned beta for each feature. x is [tokens, width]."""
    return x / (1 + np.exp(-beta * x))


def swish_backward(dout: Array, x: Array, beta: Array) -> tuple[Array, Array]:
    gate = 1 / (1 + np.exp(-beta * x))
    dinner = dout * x * gate * (1 - gate)
    return dout * gate + dinner * beta, (dinner * x).sum(0)


def swish_onnx(graph: Graph, x: str, beta: nf.Parameter) -> str:
    return graph.node("Mul", x, graph.node("Sigmoid", graph.node("Mul", x, beta)))


def huber_forward(predicted: Array, wanted: Array) -> Array:
    """Each row's share of the mean loss. `wanted` is a plain array, so it needs no gradient."""
    distance = abs(predicted - wanted)
    return np.where(distance < 1, distance**2 / 2, distance - 0.5) / len(wanted)


def huber_backward(dout: Array, predicted: Array, wanted: Array) -> Array:
    return dout * np.clip(predicted - wanted, -1, 1) / len(wanted)


swish = nf.custom_op(swish_forward, swish_backward, swish_onnx, name="swish", per_token=True)
huber = nf.custom_op(huber_forward, huber_backward, name="huber")


class Regressor(nf.Module):
    """One number for each sequence."""

    def __init__(self, rng: np.random.Generator) -> None:
        config = nf.Config(vocab_size=10, width=32, heads=2, ffn_width=64, dropout=0, max_length=16)
        self.embedding, self.encoder = nn.Embedding(config, rng), nn.Stack(config, 1, rng)
        self.beta, self.head = nf.Parameter(np.ones(32)), nn.Linear(32, 1, rng)

    def __call__(self, tokens: nf.Tokens) -> nf.Tensor:
        return self.head(swish(ops.pool(self.encoder(self.embedding(tokens))), self.beta))


def main() -> None:
    rng = np.random.default_rng(0)
    features, beta = [rng.normal(size=(5, 3)), rng.normal(size=(2, 3))], nf.Parameter([0.5, 1, 2])
    print(f"swish gradient error: {check_gradients(swish, features, beta):.1e}")
    print(f"huber gradient error: {check_gradients(huber, features, rng.normal(size=(7, 3))):.1e}")

    model, optimiser = Regressor(rng), nf.AdamW(lr=3e-3)
    for step in range(301):
        digits = [rng.integers(10, size=length) for length in rng.integers(2, 9, size=32)]
        largest = np.array([[sequence.max()] for sequence in digits])
        run = nf.Training(step=step)
        losses = huber(model(run.tokens(digits)), largest)
        run.backward(losses)  # of their sum
        optimiser.step(model, clip_norm=1.0)
        if step % 100 == 0:
            print(f"step {step}: loss {losses.numpy().sum():.3f}")

    print(f"the largest of 3 7 1 4 is about {model(nf.Run().tokens([[3, 7, 1, 4]])).numpy().item():.0f}")
    print(f"export error: {check_export(model):.1e}")


if __name__ == "__main__":
    main()
