"""A linear layer and the vocabulary's loss in mixed precision: which matrix is quantised when, and how.

    forward            out = x · Wᵀ       groups along the inputs
    input's gradient   dx = dy · W        groups along the outputs
    weight's gradient  dW += dyᵀ · x      groups along the tokens

So each of x, W and dy takes part twice, with its groups in either direction, and one pass makes both forms.
The tape keeps the bytes of x and of W. A frozen W is quantised afresh, so that it is held only once.
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.cross_entropy import chunks_of_logits, softmax_loss
from numbaformer.kernels.cpu.gemm.b_operand import B
from numbaformer.kernels.cpu.gemm.storage import STORAGES
from numbaformer.kernels.cpu.mixed.gemm import multiply, room_for_slopes
from numbaformer.kernels.cpu.mixed.operand import GROUP, UNWANTED, Operand, a_operand, b_operand
from numbaformer.kernels.cpu.mixed.quantise import quantise
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.projections import Backward, Projections, has_gradient
from numbaformer.kernels.protocol import Backend, Buffer, Epilogue, Weight

_PLAIN = Epilogue()


class _QuantisedWeight(NamedTuple):
    forward: Operand
    backward: Operand


def _quantise_weight(weight: Weight, forward: bool, backward: bool) -> _QuantisedWeight:
    outputs, inputs = weight.shape
    by_output = b_operand(outputs, inputs) if forward else UNWANTED
    by_input = b_operand(inputs, outputs) if backward else UNWANTED
    if weight.data is None:
        quantise(STORAGES["float32"].transposed(weight), inputs, by_output, by_input)
    else:
        quantise(B(weight.data, inputs), outputs, by_input, by_output)
    return _QuantisedWeight(by_output, by_input)


def _forward(
    x: Buffer, weight: Weight, quantised: Operand, bias: Weight | None, out: Buffer, epilogue: Epilogue
) -> Operand:
    """Returns x as the weight's gradient will read it."""
    tokens, inputs = x.shape
    by_token = a_operand(tokens, inputs)
    by_input = b_operand(inputs, tokens, is_stochastic=True) if has_gradient(weight) else UNWANTED
    quantise(B(x, inputs), tokens, by_input, by_token)
    multiply(by_token, quantised, inputs, None if bias is None else bias.data, out, epilogue)
    return by_input


def _backward(
    dy: Buffer,
    x: Operand,
    weight: Weight,
    quantised: Operand,
    bias: Weight | None,
    dx: Buffer,
    epilogue: Epilogue,
) -> None:
    tokens, outputs = dy.shape
    by_token = a_operand(tokens, outputs, is_stochastic=True)
    by_output = UNWANTED if x is UNWANTED else a_operand(outputs, tokens, is_stochastic=True)
    sums = empty((ceil_div(tokens, GROUP), outputs)) if has_gradient(bias) else None
    quantise(B(dy, outputs), tokens, by_output, by_token, sums)
    if bias is not None and sums is not None:
        add_partials(sums, bias.grad, bias.grad)
    if x is not UNWANTED:
        multiply(by_output, x, tokens, None, weight.grad, Epilogue(residual=weight.grad))
    multiply(by_token, quantised, outputs, None, dx, epilogue)


class MixedProjections(Projections):
    """`backend` is the CPU's in float32, and does all else."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.precision = backend, "int8"

    def suiting(self, *weights: Weight) -> Projections:
        """With a side under one group, as an adapter or a classifier's head has, float32 is as quick."""
        is_narrow = any(min(weight.shape) < GROUP for weight in weights)
        return Projections(self.backend) if is_narrow else self

    def linear(
        self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue
    ) -> Backward:
        forward, kept = _quantise_weight(weight, True, has_gradient(weight))
        saved = _forward(x, weight, forward, bias, out, epilogue)

        def backward(dy: Buffer, dx: Buffer, dx_epilogue: Epilogue) -> None:
            quantised = _quantise_weight(weight, False, True).backward if kept is UNWANTED else kept
            _backward(dy, saved, weight, quantised, bias, dx, dx_epilogue)

        return backward

    def room_for_activation(self, activation: int, hidden: Buffer) -> Buffer | None:
        return room_for_slopes(*hidden.shape)

    def cross_entropy(
        self,
        x: Buffer,
        weight: Weight,
        bias: Weight | None,
        targets: Buffer,
        smoothing: float,
        scale: float,
        losses: Buffer,
        dx: Buffer | None,
    ) -> None:
        quantised = _quantise_weight(weight, True, dx is not None)
        for part, logits in chunks_of_logits(len(x), weight.shape[0], GROUP):
            saved = _forward(x[part], weight, quantised.forward, bias, logits, _PLAIN)
            softmax_loss(logits, targets[part], smoothing, scale, losses[part], dx is not None)
            if dx is not None:
                _backward(logits, saved, weight, quantised.backward, bias, dx[part], _PLAIN)
