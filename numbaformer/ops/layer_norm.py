"""Layer normalisation, and its simpler relative, RMS normalisation."""

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer


@op
def layer_norm(x: Tensor, weight: Parameter, bias: Parameter, *, eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps) · weight + bias, over each token's features."""
    if bias is None:
        raise InputError("layer_norm needs a bias; rms_norm has none")
    return _normalise(x, weight, bias, eps)


@op
def rms_norm(x: Tensor, weight: Parameter, *, eps: float = 1e-5) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight, over each token's features."""
    return _normalise(x, weight, None, eps)


def _normalise(x: Tensor, weight: Parameter, bias: Parameter | None, eps: float) -> Tensor:
    backend, inputs, x_gradient = x.run.backend, x.data, x.gradient
    x.run.check(weight, "the norm's weight", (x.width,))
    x.run.check(bias, "the norm's bias", (x.width,))
    if not eps > 0:
        raise InputError(f"eps must be above 0, not {eps}")
    out, statistics = backend.empty(inputs.shape), backend.empty((x.layout.tokens, 2), np.float32)
    backend.layer_norm(inputs, weight, bias, eps, out, statistics)

    def backward(dy: Buffer) -> None:
        dx = backend.empty(inputs.shape)
        backend.layer_norm_backward(dy, inputs, weight, bias, statistics, dx, x_gradient.value)
        x_gradient.value = dx

    return x.run.record(Tensor(x.run, x.layout, out), backward, weight, bias)
