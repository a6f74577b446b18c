"""Properties of the kernels that Llama brings: RMSNorm, SwiGLU and rotary positions."""

import numpy as np

from numbaformer import reference
from numbaformer.kernels.protocol import Norm
from numbaformer.testing.trial import Property, Trial


def rms_norm(
    trial: Trial, shape: tuple[int, int], residual: bool = False, magnitude: float = 1.0, centre: float = 1.0
) -> None:
    rows, width = shape
    x, dy = trial.rounded(centre + trial.normal(*shape, deviation=magnitude)), trial.normal(*shape)
    added, weight, eps = trial.normal(*shape) * residual, trial.weight(width, trainable=True), 1e-5
    inputs, out, statistics = trial.input(x), trial.output(*shape), trial.float_output(rows, 2)
    trial.backend.layer_norm(inputs, norm := Norm(weight, None, eps, centred=False), out, statistics)
    expected, backward = reference.rms_norm(x, weight.values, eps)
    trial.expect("out", out, expected, terms=abs(expected), stored=abs(expected))

    dx, carried = trial.output(*shape), trial.input(added) if residual else None
    trial.backend.layer_norm_backward(trial.input(dy), inputs, norm, statistics, dx, carried)
    dinputs, dweight = backward(dy)
    inverse = 1 / np.sqrt((x**2).mean(1, keepdims=True) + eps)
    normal, dnormal = abs(x) * inverse, abs(dy * weight.values)
    terms = inverse * (dnormal + normal * (dnormal * normal).mean(1, keepdims=True))
    trial.expect("dx", dx, dinputs + added, terms=terms + abs(added), stored=abs(dinputs) + abs(added))
    trial.expect_added("weight.grad", weight, dweight, (abs(dy) * normal).sum(0))


def swiglu(trial: Trial, shape: tuple[int, int], magnitude: float = 1.0) -> None:
    rows, width = shape
    x, dy = trial.normal(rows, 2 * width, deviation=magnitude), trial.normal(*shape)
    inputs, out, dx = trial.input(x), trial.output(*shape), trial.output(*x.shape)
    trial.backend.swiglu(inputs, out)
    trial.backend.swiglu_backward(trial.input(dy), inputs, dx)

    expected, backward = reference.swiglu(x)
    (gradient,), (gates, values) = backward(dy), np.hsplit(abs(x), 2)
    trial.expect("out", out, expected, terms=gates * values, stored=abs(expected))
    trial.expect(
        "dx", dx, gradient, terms=np.hstack([abs(dy) * values, abs(dy) * gates]), stored=abs(gradient)
    )


def rotate(trial: Trial, rows: int, head_size: int, heads: int, unturned: int = 0, last: int = 20) -> None:
    """The table stays float32 in every precision, or far positions would blur together."""
    turned, positions = heads * head_size, trial.random.integers(last + 1, size=rows)
    positions[:1] = last
    angles = np.arange(last + 1)[:, None] * trial.random.random(head_size // 2)
    table, x = trial.weight(last + 1, head_size), trial.normal(rows, turned + unturned)
    trial.backend.write(table.data, np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))
    table.version += 1

    by_head = x[:, :turned].reshape(rows, heads, head_size)
    forward, backward = reference.rotate(by_head, angles[positions, None])
    sizes = (abs(by_head) + abs(np.roll(by_head, head_size // 2, axis=2))).reshape(rows, turned)
    terms = np.hstack([sizes, np.zeros((rows, unturned))])
    for direction, result in ((1.0, forward), (-1.0, backward(by_head)[0])):
        out, expected = trial.output(*x.shape), np.hstack([result.reshape(rows, turned), x[:, turned:]])
        trial.backend.rotate(trial.input(x), table, trial.integers(positions), heads, direction, out)
        trial.expect(f"out in direction {direction:g}", out, expected, terms=terms, stored=abs(expected))


PROPERTIES = {
    "rms_norm": Property(
        rms_norm,
        [
            {"shape": (70, 128), "residual": True},
            {"shape": (9, 131), "centre": 4000.0},
            {"shape": (3, 576), "magnitude": 1e-3, "centre": 0.0},
            {"shape": (0, 8)},
            {"shape": (3, 1), "magnitude": 1e3},
        ],
    ),
    "swiglu": Property(
        swiglu,
        [{"shape": (70, 64)}, {"shape": (9, 131), "magnitude": 30.0}, {"shape": (0, 8)}, {"shape": (3, 1)}],
    ),
    "rotate": Property(
        rotate,
        [
            {"rows": 33, "head_size": 64, "heads": 3, "unturned": 64, "last": 2048},
            {"rows": 9, "head_size": 38, "heads": 2, "unturned": 5},
            {"rows": 70, "head_size": 8, "heads": 4},
            {"rows": 0, "head_size": 2, "heads": 1},
        ],
    ),
}
