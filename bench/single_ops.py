"""The single ops that are timed on each side. A pass is a forward that returns its backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbaformer as nf

Pass = Callable[[], Callable[[], Any]]


class Case(NamedTuple):
    op: str
    sequences: int
    length: int
    width: int
    inner: int = 0  # the outputs of a linear layer or SwiGLU, the feed-forward width, heads or units
    option: Any = None  # the activation, or whether attention is causal or an LSTM bidirectional

    @property
    def name(self) -> str:
        if self.op == "attention":
            shape = f"{self.sequences} × {self.length}, {self.inner} heads of {self.width // self.inner}"
            return f"attention {shape}" + (", causal" if self.option else "")
        if self.op == "lstm":
            shape = f"{self.sequences} × {self.length}, {self.width} to {self.inner} units"
            return f"lstm {shape}" + (", bidirectional" if self.option else "")
        sizes = " × ".join(str(size) for size in (self.length, self.width, self.inner) if size)
        return f"{self.op} {sizes}" + (f", {self.option}" if self.option else "")

    def arrays(self) -> tuple[Any, list[Any], Any]:
        """The input, the parameters and the output's gradient."""
        rng, rows, width, inner = (
            np.random.default_rng(0),
            self.sequences * self.length,
            self.width,
            self.inner,
        )
        directions = 2 if self.option else 1
        outputs = {"linear": inner, "swiglu": inner, "lstm": directions * inner}.get(self.op, width)
        shapes = {
            "lstm": [(4 * inner, width), (4 * inner, inner), (4 * inner,)] * directions,
            "linear": [(inner, width), (inner,)],
            "feed_forward": [(inner, width), (inner,), (width, inner), (width,)],
            "layer_norm": [(width,), (width,)],
            "rms_norm": [(width,)],
        }.get(self.op, [])
        x = rng.standard_normal((rows, 3 * width if self.op == "attention" else width), np.float32)
        dy = rng.standard_normal((rows, outputs), np.float32)
        return x, [rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for shape in shapes], dy


CASES = {
    case.name: case
    for case in (
        *(
            Case("linear", 1, *shape)
            for shape in ((64, 512, 512), (4096, 128, 384), (2048, 512, 1536), (777, 300, 1001))
        ),
        Case("feed_forward", 1, 4096, 128, 256, "relu"),
        Case("feed_forward", 1, 768, 384, 1536, "gelu"),
        Case("feed_forward", 1, 2048, 512, 2048, "relu"),
        *(Case("layer_norm", 1, *shape) for shape in ((768, 128), (4096, 128), (2048, 512), (1024, 1000))),
        Case("rms_norm", 1, 2048, 576),
        Case("swiglu", 1, 2048, 3072, 1536),
        Case("rotate", 1, 2048, 768, 12),
        Case("lstm", 64, 16, 128, 112, True),
        Case("lstm", 64, 16, 128, 224),
        Case("lstm", 16, 64, 128, 256),
        Case("lstm", 64, 32, 512, 512),
        *(Case("attention", 4096 // length, length, 128, 4) for length in (16, 64)),
        *(
            Case("attention", 4096 // length, length, 512, 8, causal)
            for length in (16, 64, 256, 1024, 4096)
            for causal in (False, True)
        ),
    )
}


def ours(case: Case, precision: str) -> Pass:
    values, weights, dy = case.arrays()
    run, parameters = nf.Training(precision=precision), [nf.Parameter(each) for each in weights]
    x, dy = run.tensor(np.split(values, case.sequences)), run.backend.upload(dy)
    table = nf.nn.rotations(case.length, case.width // case.inner) if case.op == "rotate" else None
    op = {
        "linear": lambda: nf.ops.linear(x, *parameters),
        "feed_forward": lambda: nf.ops.feed_forward(x, *parameters, activation=case.option),
        "layer_norm": lambda: nf.ops.layer_norm(x, *parameters),
        "rms_norm": lambda: nf.ops.rms_norm(x, *parameters),
        "swiglu": lambda: nf.ops.swiglu(x),
        "rotate": lambda: nf.ops.rotate(x, table, heads=case.inner),
        "lstm": lambda: nf.ops.recur(
            x, [nf.ops.RecurrentWeights(*parameters[i : i + 3]) for i in range(0, len(parameters), 3)]
        ),
        "attention": lambda: nf.ops.self_attention(x, heads=case.inner, causal=bool(case.option)),
    }[case.op]

    def forward() -> Callable[[], Any]:
        for parameter in parameters:
            parameter.version += 1  # as after an update, so that packing is inside the time
        x.gradient.value = None
        op().gradient.value = dy
        return run.unwind

    return forward


def pytorch(case: Case) -> Pass:
    import torch
    import torch.nn.functional as F

    values, weights, dy = case.arrays()
    inputs, dy = [torch.from_numpy(each) for each in (values, *weights)], torch.from_numpy(dy)
    if case.op == "attention":
        shape = case.sequences, case.length, case.inner, -1
        *inputs, dy = (
            part.reshape(shape).transpose(1, 2).contiguous() for part in (*inputs[0].chunk(3, -1), dy)
        )
    if case.op == "swiglu":
        inputs = [half.contiguous() for half in inputs[0].chunk(2, -1)]
    if case.op == "lstm":  # unpacked, with time first and its own weights, which is its fastest form
        lstm = torch.nn.LSTM(case.width, case.inner, bidirectional=bool(case.option))
        x, dy = (
            a.view(case.sequences, case.length, -1).transpose(0, 1).contiguous() for a in (inputs[0], dy)
        )
        inputs = [x, *lstm.parameters()]
    if case.op == "rotate":
        table = torch.from_numpy(nf.nn.rotations(case.length, case.width // case.inner).numpy())
        cosines, sines = table[:, None].chunk(2, -1)

    def rotate(x: Any) -> Any:
        a, b = x.view(case.length, case.inner, -1).chunk(2, -1)
        return torch.cat([a * cosines - b * sines, b * cosines + a * sines], -1).flatten(1)

    activate = F.relu_ if case.option == "relu" else F.gelu
    op = {
        "linear": F.linear,
        "feed_forward": lambda x, w1, b1, w2, b2: F.linear(activate(F.linear(x, w1, b1)), w2, b2),
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, (case.width,), weight, bias),
        "rms_norm": lambda x, weight: F.rms_norm(x, (case.width,), weight, 1e-5),
        "swiglu": lambda gates, values: F.silu(gates) * values,
        "rotate": rotate,
        "lstm": lambda x, *_: lstm(x)[0],
        "attention": lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=bool(case.option)),
    }[case.op]
    inputs = [each.requires_grad_() for each in inputs]

    def forward() -> Callable[[], Any]:
        out = op(*inputs)
        return lambda: torch.autograd.grad(out, inputs, dy)

    return forward
