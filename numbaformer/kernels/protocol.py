"""What a back end provides: memory, and kernels that fill the caller's buffers.

Ops check every argument before it gets here; kernels check nothing. Any count of rows may be 0.
An output never overlaps an input. Gradients of weights are added to; every other output is overwritten.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Buffer: TypeAlias = Any
"""A C-contiguous array in a device's memory. Above the back end, only its `shape` may be read.
Activations are `[tokens, width]`, in the back end's precision."""

Pass: TypeAlias = Literal["forward", "backward", "decode"]

IDENTITY, RELU, GELU, GELU_TANH, TANH = range(5)
ACTIVATIONS = {None: IDENTITY, "relu": RELU, "gelu": GELU, "gelu_tanh": GELU_TANH, "tanh": TANH}
ADD, SUBTRACT, DIVIDE, MULTIPLY, SIGMOID, SIGMOID_SLOPE, SILU, SILU_SLOPE, EXP, LOG, SQRT = range(11)
UNLIMITED = 1 << 30
INT8_GROUP = 32  # in int8, `linear` gives this many neighbours in a row of x one scale, and each output one
INT8_WIDE_GROUP = 128  # the same for an encoder, whose outliers are milder, where that is quicker
INT8_LEVELS = 127  # on each side of 0
INT8_LENGTH = 179  # in levels, of a group's even pairs as one vector, and of its odd pairs
# In int4 a weight is one of these, times a signed byte for its group, times a float32 for its output. They
# lie closer together near 0, as weights do, and sixteen of the largest stay within INT8_LENGTH.
INT4_LEVELS = -44, -36, -29, -23, -17, -12, -8, -4, 0, 4, 8, 13, 18, 24, 31, 39
INT4_TARGETS = -48, -46, -44, -42, -40, -37, 41, 39, 37  # where a group's largest weight is tried
INT4_RANGE = 44 * 120  # an output's largest weight over its scale, which leaves the byte room to vary
INT16_LENGTH = 32767  # in levels, of a head's key or value in an int16 KV cache: no dot product overflows
WIDENED = "widened"  # the storage of a checkpoint's bfloat16 weight, on which the arithmetic is float32
LOSSLESS = "float32", WIDENED


class Weight(Protocol):
    """A parameter as kernels see it. Matrices are `[out, in]`."""

    data: Buffer  # float32; None if the back end has packed it, and it is only run
    storage: str  # the type of that packed form
    is_matrix: bool  # whether a GEMM reads it
    is_table: bool  # whether it has a row for each token of the vocabulary
    grad: Buffer | None  # float32, or None when no gradient is wanted
    version: int  # changes whenever the values do
    packed: dict[str, tuple[int, Any]]  # by type, the back end's packed forms, and the version of each

    @property
    def shape(self) -> tuple[int, ...]: ...

    def numpy(self) -> NDArray[np.float32]:
        """A copy of the exact values, which for a weight with no `data` is slow."""


class Dropout(NamedTuple):
    """Feature j of token i survives if `maths.keeps(maths.row_hash(keys[i], site, 0), j, threshold)`.

    In attention the head takes the place of the 0, and j is the key's place in its sequence.
    """

    keys: Buffer  # int32 [tokens]: the bits of a hash of the seed, the step, the row and the position
    site: int  # which of the step's dropouts this is
    threshold: int  # the rate, in 65536ths
    scale: float  # what survivors are multiplied by


class Epilogue(NamedTuple):
    """What happens to a result z while it is still in registers: `dropout(activation(z)) + residual`."""

    activation: int = IDENTITY
    saved: Buffer | None = None  # receives z itself, for the backward pass
    slope_at: Buffer | None = None  # backward: z times the activation's slope here replaces activation(z)
    dropout: Dropout | None = None
    residual: Buffer | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it at most adds the residual."""
        return self.activation == IDENTITY and self.saved is None and self.dropout is None


class Operand(NamedTuple):
    """Activations, or a weight that every row shares, or a number. A width of 1 stands for a whole row."""

    buffer: Buffer | None = None
    weight: Weight | None = None
    number: float = 0.0


class Norm(NamedTuple):
    weight: Weight
    bias: Weight | None
    eps: float
    centred: bool  # LayerNorm is; RMSNorm takes the mean to be 0


class Columns(NamedTuple):
    """Adjacent columns of a buffer, such as the keys within a fused projection."""

    buffer: Buffer
    start: int
    width: int

    @classmethod
    def of(cls, buffer: Buffer) -> "Columns":
        """All of them."""
        return cls(buffer, 0, buffer.shape[1])


class Spans(NamedTuple):
    """Where each sequence lies among a buffer's rows."""

    bounds: Buffer  # int32 [sequences, 2]: first row, length
    longest: int


class Indices(NamedTuple):
    """A row of a table for each token."""

    values: Buffer  # int32 [tokens]
    order: Buffer | None  # int32 [tokens]: a stable argsort of `values`, present in training


class DistanceBias(NamedTuple):
    """A key that lies d places after a query adds `table[buckets[reach + clamp(d, -reach, reach)], head]`."""

    table: Weight  # [buckets, heads]. If it has a `grad`, the scale is not 0
    buckets: Buffer  # int32 [2 · reach + 1]


class Attention(NamedTuple):
    """softmax(scale · queries · keysᵀ + bias) · values, for each sequence and head.

    The last query of a sequence lines up with its last key. A query then sees the keys for which
    `maths.visible(query, key, behind, ahead)` holds and the bias is not -inf. If there are none, its
    output and gradients are 0. Query head h uses key head `h // (heads / key heads)`.

    The query spans cover every row of the queries. So do the key spans whenever there is a backward
    pass; otherwise they may repeat (beams of one sentence) or leave gaps of unwritten rows (a cache).
    """

    queries: Columns  # [query tokens, heads · head_size]
    keys: Columns  # [key tokens, key heads · head_size]
    values: Columns
    query_spans: Spans
    key_spans: Spans
    head_size: int
    scale: float
    behind: int = UNLIMITED
    ahead: int = UNLIMITED
    bias: Buffer | None = None  # float32, flat
    bias_strides: tuple[int, int, int, int] = (0, 0, 0, 0)  # elements per sequence, head, query and key
    dropout: Dropout | None = None  # on the attention weights, keyed by the query
    key_rows: Buffer | None = None  # int32: a KV cache's block table, flat. The key spans then count in it
    distance_bias: DistanceBias | None = None  # in place of `bias`; no sequence has more queries than keys
    # Whether an `Int16Cache` wrote the keys' buffer, whose columns then count features. There are `key_rows`,
    # and no `bias`, dropout or log-sum-exp.
    is_int16: bool = False


def with_keys_gathered(backend: "Backend", problem: Attention) -> Attention:
    """The same problem with no `key_rows`, for a kernel that reads each sequence's keys as one block."""
    if problem.key_rows is None:
        return problem
    copies = [Columns.of(backend.empty((problem.key_rows.shape[0], problem.keys.width))) for _ in "kv"]
    for source, target in zip((problem.keys, problem.values), copies, strict=True):
        backend.copy_rows(source, problem.key_rows, target, None)
    return problem._replace(keys=copies[0], values=copies[1], key_rows=None)


class Int16Cache(Protocol):
    """Keys and values in 16 bits, with a scale for each head of each token. Only `attention` reads them."""

    def width(self, key_heads: int, head_size: int) -> int:
        """Of a buffer that has a row for each token."""

    def store(self, pairs: Columns, head_size: int, cache: Buffer, slots: Buffer) -> None:
        """Round row i of `pairs`, its keys and then its values, into row `slots[i]` of the cache."""


class Direction(NamedTuple):
    """One direction of a recurrent layer. An LSTM has 4 gates, those of `maths.lstm`, and a simple RNN 1.

    `gates` is the one buffer that kernels change in place. It starts as the inputs' share of each z. `recur`
    leaves the gates' activations in it, and `recur_backward` turns those into the gradient of z.
    """

    weight: Weight  # [gates · units, units]
    gates: Buffer  # [tokens, gates · units]
    cells: Buffer | None  # [tokens, units]: receives an LSTM's cell after each token. None in a simple RNN
    previous: Buffer | None  # [tokens, units]: receives the state before each token, if that is wanted


class Recurrence(NamedTuple):
    """Token by token, z = gates + (the last state) · weightᵀ, from which come the next state and cell.

    The spans cover every row. A second direction goes through each from its end. First states and cells are 0
    unless given, and are given only for one direction, with no backward pass.
    """

    directions: tuple[Direction, ...]
    spans: Spans
    order: Buffer  # int32 [sequences]: the longest first
    first_states: Buffer | None = None  # [sequences, units]
    first_cells: Buffer | None = None


class AdamWStep(NamedTuple):
    """With g the clipped gradient: m = β1·m + (1-β1)·g, v = β2·v + (1-β2)·g², and then

    w = w·(1 - lr·weight_decay) - lr · (m / correction1) / (sqrt(v / correction2) + eps).
    """

    lr: float
    beta1: float
    beta2: float
    correction1: float
    correction2: float
    eps: float
    weight_decay: float
    decayed: int  # only this many leading elements decay; a multiple of 64
    clip_norm: float  # g = gradient · min(1, clip_norm / (norm + 1e-6)); may be inf


class Graph(Protocol):
    """Captured launches, which can be replayed on whatever their buffers then hold."""

    def is_valid(self) -> bool:
        """False if they must be made afresh."""

    def update(self, staged: Buffer, values: NDArray[Any]) -> None:
        """Overwrite a buffer that was staged before the capture."""

    def replay(self) -> None: ...


LaunchListener: TypeAlias = Callable[[int, float, Callable[[], float]], None]
"""Is told a launch's tasks, its seconds, and how to count its floating-point operations."""


class Profiler(Protocol):
    listeners: list[LaunchListener]

    def peak(self) -> float:
        """Measure the most floating-point operations a second that the device can do in this precision."""


class Backend(Protocol):
    """One device in one precision. Back ends on one device share their memory."""

    device: str
    precision: str
    has_quick_int8: bool  # whether int8 is much faster than float32, which makes speculation worth while
    widest_group: int  # of the activations that share a scale in int8

    def __hash__(self) -> int: ...

    @property
    def int16_cache(self) -> Int16Cache | None:
        """None if the KV cache can only hold activations as they are."""

    @property
    def for_encoders(self) -> "Backend":
        """Kernels for an encoder's inference. Its outliers are mild, so int8 may share scales more widely."""

    @property
    def profiler(self) -> Profiler | None:
        """None if launches cannot be timed."""

    def asynchronous(self) -> AbstractContextManager[None]:
        """Within it a kernel may return before it has run. `download` and `write` wait for all that have."""

    def capture(self) -> AbstractContextManager[Graph | None]:
        """The block's launches as a graph, or None if this back end has none.

        `upload`, `stage`, `download` and `write` cancel it, since a replay would skip the host's part.
        """

    def for_each_batch(self, work: Callable[[Any], None], batches: Sequence[Any]) -> None:
        """Call `work` on every batch, in any order, and on several threads if that is quicker."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Buffer:
        """Unwritten activations, or float32 or int32, from the pool, which takes it back once unused."""

    def upload(self, array: NDArray[np.floating[Any]]) -> Buffer:
        """A copy of a matrix of any strides, as activations."""

    def stage(self, array: NDArray[Any]) -> Buffer:
        """A read-only copy of int32 or float32. Whatever is staged between two kernels travels together."""

    def download(self, buffer: Buffer) -> NDArray[Any]:
        """A new float32 or int32 array that the caller owns. It waits for the device."""

    def zeros(self, size: int) -> Buffer:
        """Flat float32 memory from outside the pool, for weights, gradients and moments."""

    def view(self, flat: Buffer, start: int, shape: tuple[int, ...]) -> Buffer:
        """Part of what `zeros` gave. `start` is a multiple of 64."""

    def write(self, buffer: Buffer, array: NDArray[np.float32]) -> None:
        """Overwrite what `zeros` or `view` gave with an array of the same shape."""

    def reshape(self, buffer: Buffer, shape: tuple[int, int]) -> Buffer:
        """The same activations, cut into rows of another width."""

    def pack(self, weight: Weight, values: NDArray[Any]) -> str | None:
        """If this precision's kernels can do without the weight's `data`, pack it and give its `storage`."""

    def adopt(self, weight: Weight, panels: NDArray[np.int32], scales: NDArray[np.float32]) -> str | None:
        """The same, from the quantised form that a file holds. None if that does not fit the weight."""

    def unpack(self, weight: Weight) -> NDArray[np.float32]:
        """The values that a weight's `storage` holds."""

    def trim(self) -> None:
        """Give the pool's idle blocks back to the system, if it would not ask for them itself."""

    def spare_memory(self) -> int:
        """Bytes in which a larger batch would be quicker. A processor has none: batches suit its caches."""

    def set_threads(self, count: int) -> None:
        """Use this many of the processor's threads, where that applies."""

    def compile_ahead(self, *passes: Pass) -> None:
        """A hint that these are coming. The back end may begin to compile their kernels, on other cores."""

    def linear(self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
        """out = epilogue(x · weightᵀ + bias)."""

    def linear_input_gradient(self, dy: Buffer, weight: Weight, dx: Buffer, epilogue: Epilogue) -> None:
        """dx = epilogue(dy · weight)."""

    def linear_weight_gradient(self, dy: Buffer, x: Buffer, weight: Weight, bias: Weight | None) -> None:
        """weight.grad += dyᵀ · x and bias.grad += the sum of dy's rows, for each that has a `grad`."""

    def elementwise(self, x: Buffer, out: Buffer, epilogue: Epilogue) -> None:
        """out = epilogue(x)."""

    def arithmetic(self, operator: int, a: Operand, b: Operand, out: Buffer) -> None:
        """out = a + b, a - b, a / b or a · b; or for the later operators, f(a) · b."""

    def reduce_rows(self, x: Buffer, out: Buffer, is_maximum: bool) -> None:
        """`out` is [tokens, 1]: each row's sum, or its maximum with NaN left aside."""

    def add_column_sums(self, dy: Buffer, weight: Weight) -> None:
        """weight.grad += the sum of dy's rows."""

    def layer_norm(self, x: Buffer, norm: Norm, out: Buffer, statistics: Buffer) -> None:
        """Normalise each row. `statistics` is float32 [tokens, 2]: the mean, and 1 / deviation."""

    def layer_norm_backward(
        self, dy: Buffer, x: Buffer, norm: Norm, statistics: Buffer, dx: Buffer, residual: Buffer | None
    ) -> None:
        """dx = the gradient + residual. Adds to the weight's `grad` and the bias's, for each that has one."""

    def swiglu(self, x: Buffer, out: Buffer) -> None:
        """out = silu(the left half of x) · its right half."""

    def swiglu_backward(self, dy: Buffer, x: Buffer, dx: Buffer) -> None:
        """Fill the gradients of both halves."""

    def rotate(
        self, x: Buffer, table: Weight, positions: Buffer, heads: int, direction: float, out: Buffer
    ) -> None:
        """In each of the first `heads` heads, halves (a, b) become (a·cos - b·sin, b·cos + a·sin).

        The other columns are copied. Row `positions[i]` of `table` [positions, head_size] holds token i's
        cosines and then its sines. `direction` multiplies the sines: 1 is forward, and -1 backward.
        """

    def embed(
        self,
        table: Weight,
        ids: Buffer,
        scale: float,
        position_table: Weight | None,
        positions: Buffer,
        dropout: Dropout | None,
        out: Buffer,
    ) -> None:
        """out = dropout(scale · table[ids] + position_table[positions])."""

    def embed_backward(self, dy: Buffer, indices: Indices, scale: float, table: Weight) -> None:
        """table.grad[indices.values[i]] += scale · dy[i], in an order that the indices alone fix."""

    def attention(self, problem: Attention, out: Buffer, log_sum_exp: Buffer | None) -> None:
        """`log_sum_exp` is float32 [query tokens, heads], or None if `attention_backward` will not follow."""

    def attention_backward(
        self,
        problem: Attention,
        out: Buffer,
        log_sum_exp: Buffer,
        dout: Buffer,
        gradients: tuple[Columns, Columns, Columns],
    ) -> None:
        """Fill the gradients of the queries, keys and values, and add to that of a distance bias."""

    def recur(self, problem: Recurrence, out: Buffer) -> None:
        """`out` is [tokens, directions · units]. The product with the weight is float32 in any precision."""

    def recur_backward(self, problem: Recurrence, dout: Buffer) -> None:
        """Back through time, after `recur`. The weights' gradients are left to `linear_weight_gradient`."""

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
        """Project to logits, a chunk at a time, and put each row's loss in float32 `losses` [tokens].

        A loss is `-(1 - smoothing) · log p[target] - smoothing · mean(log p)`. Given `dx`, also find the
        gradients of `scale · sum(losses)`: fill `dx`, and add to each `grad` that exists.
        """

    def softmax_loss(
        self, logits: Buffer, targets: Buffer, smoothing: float, scale: float, losses: Buffer, backward: bool
    ) -> None:
        """The same on given logits, which it overwrites: if `backward`, with their gradient."""

    def best_candidates(self, logits: Buffer, ids: Buffer, log_probs: Buffer) -> None:
        """Each row's k likeliest columns, best first and the lower id on a tie, with their log-softmax.

        `ids` is int32 and `log_probs` float32, both [rows, k], with k at most the count of columns.
        Every id is a column even when the logits hold NaN.
        """

    def mean_rows(self, x: Buffer, spans: Spans, out: Buffer) -> None:
        """out[s] = the mean of span s, or 0 if it is empty."""

    def mean_rows_backward(self, dy: Buffer, spans: Spans, dx: Buffer) -> None:
        """Every row of span s becomes dy[s] / its length. The spans cover dx."""

    def copy_rows(
        self, source: Columns, source_rows: Buffer | None, target: Columns, target_rows: Buffer | None
    ) -> None:
        """target[target_rows[i]] = source[source_rows[i]], for int32 rows; None stands for 0, 1, 2, ...

        A source row of -1 gives zeros. Target rows are distinct, and those not named are left alone.
        """

    def adamw(
        self, values: Buffer, gradients: Buffer, moments: tuple[Buffer, Buffer], step: AdamWStep, norm: Buffer
    ) -> None:
        """Clip, update, and zero the gradients, over flat buffers whose size is a multiple of 64.

        float32 `norm` [1] receives the gradients' norm. If that is not finite, they are only zeroed.
        """
