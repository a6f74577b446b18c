"""The linear layer's three GEMMs: x · Wᵀ, dy · W and dyᵀ · x.

A block owns a square of the result. It streams both operands through a ring of stages in shared memory,
so that the copies for the next steps run while this one multiplies.
"""

from dataclasses import dataclass
from typing import Any

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.epilogue import RUN, Epilogue, epilogue_arguments, finish
from numbaformer.kernels.cuda.gemm.gemv import gemv
from numbaformer.kernels.cuda.gemm.microkernel import (
    await_operands,
    multiply,
    own_columns,
    own_part,
    own_rows,
    quad_sums,
)
from numbaformer.kernels.cuda.partials import add_partials
from numbaformer.kernels.cuda.runtime.jit import Fixed, branching
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import ABSENT, DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import (
    Matrix,
    Shared,
    await_copies,
    commit_copies,
    read,
    shared,
    shared_bytes,
    start_copy,
    window,
    write,
    write_if,
)
from numbaformer.kernels.cuda.simd.threads import barrier, block, block_in_rows, lane, thread, warp
from numbaformer.kernels.cuda.simd.tile import across, down, row_sums, zeros
from numbaformer.kernels.cuda.twins import operand
from numbaformer.kernels.protocol import Weight

# The side of a block's square, which has twice as many threads. Turing has no room for the largest.
TINY, SMALL, LARGE = 32, 64, 128
_STAGES = 3  # 96 KB for the large square in bfloat16, so that two blocks share a multiprocessor of Hopper
_ENOUGH_BLOCKS = 128  # about one for each multiprocessor of a large GPU
_FEW_ROWS = 8  # up to which GEMV is quicker
_SHORTEST_PART = 256  # tokens in a part of the weight gradient's sum


@dataclass(frozen=True)
class Plan(Fixed):
    """A GEMM's compile-time choices."""

    precision: str
    dtype: str
    side: int
    kc: int  # of one stage
    warp_rows: int
    warp_columns: int
    swizzled: bool
    a_transposed: bool  # whether it is stored as [depth, rows]
    b_transposed: bool


def _plan(variant: Variant, side: int, a_transposed: bool, b_transposed: bool) -> Plan:
    # A warp group's warps each take 16 whole rows. Otherwise a warp takes a squarer piece, to read less.
    if variant.has_warp_groups:
        return Plan(variant.precision, variant.dtype, side, 64, 16, side, True, a_transposed, b_transposed)
    kc = 32 if variant.precision == "bfloat16" else 16
    return Plan(variant.precision, variant.dtype, side, kc, side // 2, 32, False, a_transposed, b_transposed)


def _operand_bytes(plan: Plan) -> int:
    return shared_bytes(plan.dtype, plan.side, plan.kc, plan.swizzled)


def stage(plan: Plan, step: Any) -> tuple[Shared, Shared]:
    """Where a step's two operands lie, each seen as [side, depth]."""

    def place(index: Any, transposed: bool) -> Shared:
        offset = index * _operand_bytes(plan)
        if transposed:
            return shared(offset, plan.dtype, plan.kc, plan.side, plan.swizzled).T
        return shared(offset, plan.dtype, plan.side, plan.kc, plan.swizzled)

    slot = step % _STAGES
    return place(2 * slot, plan.a_transposed), place(2 * slot + 1, plan.b_transposed)


def fetch(plan: Plan, a: Matrix, row: Any, b: Matrix, column: Any, step: Any) -> None:
    for target, source, first in zip(stage(plan, step), (a, b), (row, column), strict=True):
        corner = (step * plan.kc, first) if target.transposed else (first, step * plan.kc)
        start_copy(target, source, *corner, 2 * plan.side)


def block_corner(plan: Plan, as_wide: Matrix) -> tuple[Any, Any]:
    """Neighbouring blocks lie along a row, and so find their rows of `a` in the L2 cache."""
    row, column = block_in_rows((as_wide.columns + (plan.side - 1)) // plan.side)
    return row * plan.side, column * plan.side


def warp_corner(plan: Plan) -> tuple[Any, Any]:
    per_row = plan.side // plan.warp_columns
    return warp() // per_row * plan.warp_rows, warp() % per_row * plan.warp_columns


def own_elements(plan: Plan) -> tuple[Any, Any]:
    """This thread's rows and columns within the block's square."""
    row, column = warp_corner(plan)
    return own_rows(row, plan.warp_rows), own_columns(column, plan.warp_columns)


def blank(plan: Plan) -> Any:
    return zeros(plan.warp_rows // 8, plan.warp_columns // 4)


def multiply_stage(plan: Plan, total: Any, step: Any) -> Any:
    (a, b), (row, column) = stage(plan, step), warp_corner(plan)
    return multiply(total, a, row, b, column, plan.precision)


def await_stage(plan: Plan) -> None:
    await_copies(_STAGES - 2)
    await_operands(plan.swizzled)


@branching
def product(
    plan: Plan, total: Any, a: Matrix, row: Any, b: Matrix, column: Any, steps: Any, sum_a: Any
) -> Any:
    """total + this block's square of a · bᵀ; and, if `sum_a`, this thread's share of the sums of a's rows."""
    sums = zeros(2, 1)
    for step in range(_STAGES - 1):
        if step < steps:
            fetch(plan, a, row, b, column, step)
        commit_copies()
    for step in range(steps):
        await_stage(plan)  # after which the stage that the last step read is free
        if step + _STAGES - 1 < steps:
            fetch(plan, a, row, b, column, step + _STAGES - 1)
        commit_copies()
        total = multiply_stage(plan, total, step)
        if sum_a:
            sums += row_sums(own_part(stage(plan, step)[0], warp() * 16))
    return total, sums


def _kernel(function: Any, variant: Variant, plan: Plan, least_bytes: int = 0) -> Kernel:
    size = max(2 * _STAGES * _operand_bytes(plan), least_bytes)
    resident = 1 if variant.is_turing else 512 // (2 * plan.side)  # which leaves 128 registers a thread
    return Kernel(function, 2 * plan.side, size, resident, warp_groups=plan.swizzled)


def linear_kernel(variant: Variant, side: int, transposed: bool) -> Kernel:
    plan = _plan(variant, side, False, transposed)
    kc, runs = plan.kc, side // RUN

    def kernel(
        x: Activations, weight: Activations, bias: Floats, out: Activations, epilogue: Epilogue
    ) -> None:
        row, column = block_corner(plan, out)
        total, _ = product(plan, blank(plan), x, row, weight, column, (x.columns + kc - 1) // kc, False)

        # Through shared memory, so that each thread finishes and writes adjacent columns.
        square = shared(0, "float32", side, side)
        rows, columns = own_elements(plan)
        barrier()
        write(square, rows, columns, total, 2)
        barrier()
        run = across(thread() % runs * RUN, RUN)
        shift = read(bias, 0, run + column)
        for first in range(0, side, 32):
            lines = down(first + thread() // runs, 2, 16)
            finish(read(square, lines, run, RUN) + shift, lines + row, run + column, epilogue, out)

    return _kernel(kernel, variant, plan, shared_bytes("float32", side, side))


def weight_gradient_kernel(variant: Variant, side: int) -> Kernel:
    plan = _plan(variant, side, True, True)
    kc = plan.kc

    def kernel(
        dy: Activations,
        x: Activations,
        part_size: int,
        before: Floats,
        out: Floats,
        bias_before: Floats,
        bias_out: Floats,
    ) -> None:
        """Part p of the tokens gives `before` plus its sum, in the p-th copy of `out`."""
        (row, column), part = block_corner(plan, x), block()[1]
        first = part * part_size
        count = min(part_size, x.rows - first)
        dy_part, x_part = window(dy, first, count, 0, dy.columns), window(x, first, count, 0, x.columns)
        rows, columns = own_elements(plan)
        total = read(before, rows + row, columns + column, 2)
        with_bias = column == 0 and bias_out.present
        total, sums = product(plan, total, dy_part, row, x_part, column, (count + kc - 1) // kc, with_bias)
        write(window(out, part * out.rows, out.rows, 0, out.columns), rows + row, columns + column, total, 2)
        if with_bias:
            outputs = own_rows(row + warp() * 16, 16)
            write_if(
                lane() % 4 == 0,
                bias_out,
                part,
                outputs,
                quad_sums(sums + first_of_quad(bias_before, outputs)),
            )

    return _kernel(kernel, variant, plan)


def first_of_quad(vector: Matrix, places: Any) -> Any:
    """Only the lane that will overwrite an element reads it; the others get 0."""
    return read(vector, lane() & 3, places)


def _launch(
    gpu: Gpu,
    x: DeviceArray,
    weight: Weight,
    bias: Any,
    out: DeviceArray,
    epilogue: protocol.Epilogue,
    transposed: bool,
) -> None:
    rows, columns = out.shape
    arguments = *x.matrix, *operand(gpu, weight), *bias, *out.matrix, *epilogue_arguments(epilogue)
    aligned = (x.shape[1] | columns) % RUN == 0
    if rows <= _FEW_ROWS and not transposed:
        return gemv(gpu, aligned, rows, columns, arguments)
    side, squares = LARGE, ceil_div(rows, LARGE) * ceil_div(columns, LARGE)
    if squares < _ENOUGH_BLOCKS or rows <= SMALL or gpu.is_turing:
        side, squares = SMALL, ceil_div(rows, SMALL) * ceil_div(columns, SMALL)
    if squares < _ENOUGH_BLOCKS // 2 and gpu.precision != "bfloat16":
        side, squares = TINY, ceil_div(rows, TINY) * ceil_div(columns, TINY)
    gpu.launch((linear_kernel, aligned, side, transposed), (squares, 1, 1), *arguments)


def linear(
    gpu: Gpu,
    x: DeviceArray,
    weight: Weight,
    bias: Weight | None,
    out: DeviceArray,
    epilogue: protocol.Epilogue,
) -> None:
    _launch(gpu, x, weight, ABSENT if bias is None else bias.data.matrix, out, epilogue, False)


def linear_input_gradient(
    gpu: Gpu, dy: DeviceArray, weight: Weight, dx: DeviceArray, epilogue: protocol.Epilogue
) -> None:
    _launch(gpu, dy, weight, ABSENT, dx, epilogue, True)


def linear_weight_gradient(
    gpu: Gpu, dy: DeviceArray, x: DeviceArray, weight: Weight, bias: Weight | None
) -> None:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    grad, bias_grad = weight.grad, None if bias is None else bias.grad
    if not tokens or (grad is None and bias_grad is None):
        return
    # A small matrix has too few squares to fill the GPU, so it gets split-K over the tokens.
    side, squares = LARGE, ceil_div(outputs, LARGE) * ceil_div(inputs, LARGE)
    if squares * (tokens // (4 * _SHORTEST_PART)) < _ENOUGH_BLOCKS or gpu.is_turing:
        side, squares = SMALL, ceil_div(outputs, SMALL) * ceil_div(inputs, SMALL)
    parts = max(1, min(2 * _ENOUGH_BLOCKS // squares, tokens // _SHORTEST_PART))
    part_size = ceil_div(tokens, 64 * parts) * 64
    parts = ceil_div(tokens, part_size)
    kernel = weight_gradient_kernel, (dy.shape[1] | inputs) % RUN == 0, side
    operands = *dy.matrix, *x.matrix, part_size
    if parts == 1:
        gpu.launch(kernel, (squares, 1, 1), *operands, *matrix(grad) * 2, *matrix(bias_grad) * 2)
        return
    sums = gpu.memory.empty((parts, outputs * inputs), "float32")
    bias_sums = gpu.memory.empty((parts, outputs), "float32")
    out, bias_out = (sums.address, outputs, inputs, inputs), ABSENT if bias_grad is None else bias_sums.matrix
    gpu.launch(kernel, (squares, parts, 1), *operands, *ABSENT, *out, *ABSENT, *bias_out)
    add_partials(gpu, sums, grad, bias_sums, bias_grad)
