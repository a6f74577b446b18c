"""Every CPU kernel, at sizes that make several tasks and leave ragged edges."""

import hashlib
from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

from numbaformer.kernels import QUANTISED, get_backend, training_projections
from numbaformer.kernels.cpu.simd.target import HAS_BFLOAT16
from numbaformer.kernels.protocol import (
    DIVIDE,
    EXP,
    GELU,
    AdamWStep,
    Attention,
    Columns,
    Direction,
    DistanceBias,
    Dropout,
    Epilogue,
    Indices,
    Norm,
    Operand,
    Recurrence,
    Spans,
)

PRECISIONS = ["float32", "int8", "int4", *(["bfloat16"] if HAS_BFLOAT16 else [])]


def run_every_kernel(
    allocate=None, lengths=(300, 0, 15, 70, 1, 33), head_size=24, classes=1100, precision="float32"
):
    """The arrays that the kernels wrote, by name. `allocate(shape, dtype)` makes every buffer."""
    backend, random, results = get_backend("cpu", precision), np.random.default_rng(0), {}
    allocate = allocate or backend.empty
    tokens, heads, width = sum(lengths), 4, 4 * head_size

    def hold(values, dtype=np.float32):
        buffer = allocate(np.shape(values), dtype)
        buffer[...] = values
        return buffer

    def normal(*shape):
        return hold(random.standard_normal(shape))

    def output(name, *shape, dtype=np.float32):
        results[name] = hold(np.zeros(shape), dtype)
        return results[name]

    def weight(name, *shape):
        data = hold(random.standard_normal(shape) / 8)
        return SimpleNamespace(
            data=data,
            grad=output(f"{name} gradient", *shape),
            version=0,
            packed={},
            storage="float32",
            shape=shape,
            is_matrix=True,
            is_table=False,
        )

    x, dy, wide = normal(tokens, width), normal(tokens, width), normal(tokens, classes)
    matrix, bias = weight("matrix", classes, width), weight("bias", classes)
    dropout = Dropout(hold(random.integers(0, 2**31, tokens), np.int32), 3, 6554, 1.1)
    epilogue = Epilogue(GELU, output("saved", tokens, classes), None, dropout, wide)
    backend.linear(x, matrix, bias, output("linear", tokens, classes), epilogue)
    backend.linear(x[:5], matrix, bias, output("short linear", len(x[:5]), classes), Epilogue())
    even, out = weight("even", 256, 512), output("linear for encoders", tokens, 256)
    backend.for_encoders.linear(normal(tokens, 512), even, None, out, Epilogue(GELU, None, None, dropout))
    backend.linear_input_gradient(wide, matrix, output("dx", tokens, width), Epilogue(residual=dy))
    backend.linear_weight_gradient(wide, x, matrix, bias)
    backend.elementwise(x, output("elementwise", tokens, width), Epilogue(GELU, None, dy, dropout))

    gain, shift, statistics = weight("gain", width), weight("shift", width), output("statistics", tokens, 2)
    backend.layer_norm(x, norm := Norm(gain, shift, 1e-5, True), output("norm", tokens, width), statistics)
    backend.layer_norm_backward(dy, x, norm, statistics, output("dnorm", tokens, width), dy)

    backend.layer_norm(x, Norm(gain, None, 1e-5, False), output("rms", tokens, width), statistics)
    backend.reduce_rows(x, output("row sums", tokens, 1), False)
    backend.arithmetic(DIVIDE, Operand(weight=gain), Operand(results["row sums"]), output("ratios", *x.shape))
    backend.arithmetic(EXP, Operand(x), Operand(number=2.0), output("powers", *x.shape))
    backend.add_column_sums(x, shift)
    backend.swiglu(x, output("gated", tokens, width // 2))
    backend.swiglu_backward(normal(tokens, width // 2), x, output("dgated", tokens, width))
    angles, places = weight("angles", 7, 2 * head_size), hold(random.integers(0, 7, tokens), np.int32)
    backend.rotate(x, angles, places, 2, 1.0, output("rotated", tokens, width))

    ids = hold(random.integers(0, min(classes, 20), tokens), np.int32)
    backend.embed(matrix, ids, 2.0, matrix, ids, dropout, output("embedded", tokens, width))
    backend.pack(matrix, matrix.data)
    packed_only = SimpleNamespace(**{**vars(matrix), "data": None, "storage": precision})
    backend.embed(packed_only, ids, 2.0, matrix, ids, dropout, output("embedded from panels", tokens, width))
    narrow = SimpleNamespace(**{**vars(matrix), "data": None, "packed": {}})
    narrow.storage = backend.pack(narrow, matrix.data.astype(bfloat16))
    backend.linear(x, narrow, bias, output("narrow linear", tokens, classes), Epilogue())
    backend.linear(x[:5], narrow, bias, output("short narrow linear", len(x[:5]), classes), Epilogue())
    for frozen in (packed_only, narrow) if precision not in QUANTISED else ():
        backend.linear_input_gradient(wide, frozen, output(f"dx of {frozen.storage}", *x.shape), Epilogue())
    backend.embed_backward(dy, Indices(ids, hold(np.argsort(ids, kind="stable"), np.int32)), 2.0, matrix)
    backend.cross_entropy(x, matrix, bias, ids, 0.1, 0.5, output("losses", tokens), output("dloss", *x.shape))
    if precision == "int8":
        mixed, plain = training_projections("cpu", "int8"), Epilogue(dropout=dropout, residual=wide)
        stored = SimpleNamespace(**{**vars(matrix), "data": None, "grad": None, "packed": {}})
        stored.storage = get_backend().pack(stored, matrix.data.astype(bfloat16))
        for name, each in (("trained", matrix), ("frozen", stored)):
            backward = mixed.linear(x, each, bias, output(f"mixed, {name}", *wide.shape), plain)
            backward(wide, output(f"mixed dx, {name}", *x.shape), Epilogue(residual=dy))
        results["halved"] = mixed.save(x)()
        losses, dx = output("mixed losses", tokens), output("mixed dloss", *x.shape)
        mixed.cross_entropy(x, matrix, bias, ids, 0.1, 0.5, losses, dx)
    best = output("best", tokens, 3, dtype=np.int32)
    backend.best_candidates(wide, best, output("log_probs", tokens, 3))

    def spans_of(sizes):
        return Spans(hold(np.stack([np.cumsum([0, *sizes[:-1]]), sizes], axis=1), np.int32), max(sizes))

    def split(fused):  # two key heads serve the four query heads
        half = width // 2
        return Columns(fused, 0, width), Columns(fused, width, half), Columns(fused, width + half, half)

    spans, out, logs = spans_of(lengths), output("attended", tokens, width), output("logs", tokens, heads)
    problem = Attention(*split(normal(tokens, 2 * width)), spans, spans, head_size, 0.2, ahead=1)
    backend.attention(problem._replace(dropout=dropout), out, logs)
    gradients = split(output("dfused", tokens, 2 * width))
    backend.attention_backward(problem._replace(dropout=dropout), out, logs, dy, gradients)
    by_distance = DistanceBias(weight("distances", 5, heads), hold(random.integers(0, 5, 21), np.int32))
    problem = problem._replace(distance_bias=by_distance)
    backend.attention(problem, out := output("biased", tokens, width), logs)
    backend.attention_backward(problem, out, logs, dy, split(output("dbiased", tokens, 2 * width)))
    count = len(lengths)
    step = problem._replace(
        queries=Columns(normal(count, width), 0, width), query_spans=spans_of([1] * count)
    )
    backend.attention(step, output("decoded", count, width), output("step logs", count, heads))

    units, longest_first = head_size + 3, hold(np.argsort(lengths)[::-1], np.int32)
    for cell, gates in (("lstm", 4 * units), ("rnn", units)):
        directions = []
        for way in (f"{cell} forwards", f"{cell} backwards"):
            results[way] = normal(tokens, gates)
            cells = output(f"{way} cells", tokens, units) if cell == "lstm" else None
            previous = output(f"{way} previous", tokens, units)
            directions.append(Direction(weight(way, gates, units), results[way], cells, previous))
        recurrence = Recurrence(tuple(directions), spans, longest_first)
        backend.recur(recurrence, output(cell, tokens, 2 * units))
        backend.recur_backward(recurrence, normal(tokens, 2 * units))
        firsts = normal(count, units), normal(count, units) if cell == "lstm" else None
        resumed = Recurrence((directions[0],), spans, longest_first, *firsts)
        backend.recur(resumed, output(f"resumed {cell}", tokens, units))

    backend.mean_rows(x, spans, output("means", count, width))
    backend.mean_rows_backward(results["means"], spans, output("dmeans", tokens, width))
    order = hold(random.permutation(tokens), np.int32)
    backend.copy_rows(
        Columns(x, 1, width - 1), order, Columns(output("copied", *x.shape), 1, width - 1), None
    )

    size = 64 * classes
    values, moments = weight("flat", size), (output("first", size), output("second", size))
    results["values"], values.grad[...] = values.data, random.standard_normal(size)
    update = AdamWStep(1e-3, 0.9, 0.99, 0.1, 0.01, 1e-8, 0.01, 128, 1.0)
    backend.adamw(values.data, values.grad, moments, update, output("norm of gradients", 1))
    return results


def digests(results):
    return {name: hashlib.sha256(values.tobytes()).hexdigest() for name, values in results.items()}
