"""A linear layer and the vocabulary's loss in mixed precision: which matrix is quantised when, and how.

    forward            out = x · Wᵀ       groups along the inputs
    input's gradient   dx = dy · W        groups along the outputs
    weight's gradient  dW += dyᵀ · x      groups along the tokens

So each of x, W and dy takes part twice, with its groups in either direction, and one pass makes both forms.
The tape keeps the bytes of x and of W. A frozen W is quantised afresh, so that it is held only once.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbaformer.kernels.cpu.cross_entropy import chunks_of_logits, softmax_loss
from numbaformer.kernels.cpu.gemm.b_operand import B
from numbaformer.kernels.cpu.gemm.storage import STORAGES
from numbaformer.kernels.cpu.mixed.gemm import gemm_mixed, multiply
from numbaformer.kernels.cpu.mixed.halving import halved
from numbaformer.kernels.cpu.mixed.operand import UNWANTED, Operand, a_operand, b_operand
from numbaformer.kernels.cpu.mixed.quantise import quantise, quantise_blocks
from numbaformer.kernels.cpu.mixed.tiles import room_for_slopes
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import ceil_div, expect
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.projections import MIXED_GROUP as GROUP
from numbaformer.kernels.projections import Backward, Projections, has_gradient
from numbaformer.kernels.protocol import Backend, Buffer, Epilogue, Weight


class _QuantisedWeight(NamedTuple):
    forward: Operand
    backward: Operand


def _quantise_weight(weight: Weight, forward: bool = False, backward: bool = False) -> _QuantisedWeight:
    outputs, inputs = weight.shape
    by_output = b_operand(outputs, inputs) if forward else UNWANTED
    by_input = b_operand(inputs, outputs) if backward else UNWANTED
    if weight.data is None:
        quantise(STORAGES["float32"].transposed(weight), inputs, by_output, by_input)
    else:
        quantise(B(weight.data, inputs), outputs, by_input, by_output)
    return _QuantisedWeight(by_output, by_input)


def _quantise_inputs(x: Buffer, weight: Weight, by_token: Operand) -> Operand:
    """Fill `by_token`. Returns x as the weight's gradient will read it."""
    tokens, inputs = x.shape
    by_input = b_operand(inputs, tokens, is_stochastic=True) if has_gradient(weight) else UNWANTED
    quantise(B(x, inputs), tokens, by_input, by_token)
    return by_input


def _add_gradients(dy: Buffer, x: Operand, weight: Weight, bias: Weight | None, by_token: Operand) -> None:
    """Fill `by_token` from dy, and add to the gradients of the weight and the bias."""
    tokens, outputs = dy.shape
    by_output = UNWANTED if x is UNWANTED else a_operand(outputs, tokens, is_stochastic=True)
    sums = empty((ceil_div(tokens, GROUP), outputs)) if has_gradient(bias) and tokens else None
    quantise(B(dy, outputs), tokens, by_output, by_token, sums)
    if bias is not None and sums is not None:
        add_partials(sums, bias.grad, bias.grad)
    if x is not UNWANTED:
        multiply(by_output, x, tokens, None, weight.grad, Epilogue(residual=weight.grad))


def _forward(
    x: Buffer, weight: Weight, quantised: Operand, bias: Weight | None, out: Buffer, epilogue: Epilogue
) -> Operand:
    """Returns what the backward pass needs of x."""
    by_token = a_operand(*x.shape)
    saved = _quantise_inputs(x, weight, by_token)
    if quantised is UNWANTED:
        quantised = _quantise_weight(weight, forward=True).forward
    multiply(by_token, quantised, x.shape[1], None if bias is None else bias.data, out, epilogue)
    return saved


def _backward(
    dy: Buffer,
    saved: Operand,
    weight: Weight,
    quantised: Operand,
    bias: Weight | None,
    dx: Buffer,
    epilogue: Epilogue,
) -> None:
    tokens, outputs = dy.shape
    by_token = a_operand(tokens, outputs, is_stochastic=True)
    _add_gradients(dy, saved, weight, bias, by_token)
    if quantised is UNWANTED:
        quantised = _quantise_weight(weight, backward=True).backward
    multiply(by_token, quantised, outputs, None, dx, epilogue)


_AS_NEEDED = _QuantisedWeight(UNWANTED, UNWANTED)


class MixedProjections(Projections):
    """Those of one run. `backend` is the CPU's in float32, and does all else."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._is_frozen = False  # whether the latest wide layer was

    def compile_ahead(self) -> None:
        expect([quantise_blocks, gemm_mixed])
        super().compile_ahead()

    def suiting(self, *weights: Weight) -> Projections:
        """With a side under one group, as an adapter or a classifier's head has, float32 is as quick."""
        if all(min(weight.shape) >= GROUP for weight in weights):
            return self
        if self._is_frozen and all(weight.shape[1] >= GROUP and has_gradient(weight) for weight in weights):
            return _AdapterProjections(self.backend)
        return Projections(self.backend)

    def linear(
        self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue
    ) -> Backward:
        self._is_frozen = not has_gradient(weight)
        forward, kept = _AS_NEEDED if self._is_frozen else _quantise_weight(weight, True, True)
        saved = _forward(x, weight, forward, bias, out, epilogue)

        def backward(dy: Buffer, dx: Buffer, dx_epilogue: Epilogue) -> None:
            _backward(dy, saved, weight, kept, bias, dx, dx_epilogue)

        return backward

    def room_for_activation(self, activation: int, hidden: Buffer) -> Buffer | None:
        return room_for_slopes(*hidden.shape)

    def save(self, values: Buffer) -> Callable[[], Buffer]:
        """Beside frozen weights, which have no gradients or moments, the tape is most of the memory."""
        return halved(values) if self._is_frozen else super().save(values)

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
        chunks = list(chunks_of_logits(len(x), weight.shape[0], GROUP))
        is_read_once = len(chunks) == 1 and not has_gradient(weight)
        quantised = _AS_NEEDED if is_read_once else _quantise_weight(weight, True, dx is not None)
        for part, logits in chunks:
            saved = _forward(x[part], weight, quantised.forward, bias, logits, Epilogue())
            softmax_loss(logits, targets[part], smoothing, scale, losses[part], dx is not None)
            if dx is not None:
                _backward(logits, saved, weight, quantised.backward, bias, dx[part], Epilogue())


class _AdapterProjections(Projections):
    """For a layer of few outputs. Only its weight's gradient is in int8, so that the tape keeps bytes."""

    def linear(
        self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue
    ) -> Backward:
        self.backend.linear(x, weight, bias, out, epilogue)
        saved = _quantise_inputs(x, weight, UNWANTED)

        def backward(dy: Buffer, dx: Buffer, dx_epilogue: Epilogue) -> None:
            _add_gradients(dy, saved, weight, bias, UNWANTED)
            self.backend.linear_input_gradient(dy, weight, dx, dx_epilogue)

        return backward
