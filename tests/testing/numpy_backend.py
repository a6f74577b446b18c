"""The protocol in float32 NumPy, rounding as a real back end does. It tests the properties themselves."""

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.protocol import with_keys_gathered

FUNCTIONS = [lambda x: x, maths.relu, maths.gelu, maths.gelu_tanh, maths.tanh]
SLOPES = [np.ones_like, maths.relu_slope, maths.gelu_slope, maths.gelu_tanh_slope, maths.tanh_slope]
OPERATORS = [np.add, np.subtract, np.divide, np.multiply]
SCALED = [maths.sigmoid, maths.sigmoid_slope, maths.silu, maths.silu_slope, maths.exp, np.log, np.sqrt]


def to_bfloat16(x):
    bits = np.array(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def to_tf32(x):
    return (np.array(x, np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)


def part(columns):
    return columns.buffer[:, columns.start : columns.start + columns.width]


def add_to(weight, gradient):
    if weight is not None and weight.grad is not None:
        weight.grad += gradient


def bucket_rows(problem, queries, keys):
    buckets, distances = (
        problem.distance_bias.buckets,
        np.arange(keys) - np.arange(keys - queries, keys)[:, None],
    )
    return buckets.take(distances + len(buckets) // 2, mode="clip")


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class NumpyBackend:
    int16_cache = None
    device = "cpu"

    def __init__(self, precision="float32"):
        self.precision, self.for_encoders = precision, self
        self.store = to_bfloat16 if precision == "bfloat16" else np.float32
        self.operand = to_tf32 if precision == "tf32" else self.store

    def multiply(self, a, b):
        return self.operand(a) @ self.operand(b)

    def survival(self, dropout, rows, features, head=0):
        if dropout is None:
            return np.float32(1)
        start = maths.row_hash(dropout.keys[rows].view(np.uint32), dropout.site, head)[:, None]
        kept = maths.keeps(start, np.arange(features, dtype=np.uint32), dropout.threshold)
        return kept * np.float32(dropout.scale)

    def empty(self, shape, dtype=None):
        return np.empty(shape, dtype or np.float32)

    def upload(self, array):
        return np.array(self.store(array), order="C")

    def stage(self, array):
        return array.copy()

    download = stage

    def zeros(self, size):
        return np.zeros(size, np.float32)

    def view(self, flat, start, shape):
        return flat[start : start + np.prod(shape)].reshape(shape)

    def write(self, buffer, array):
        buffer[...] = array

    def elementwise(self, x, out, epilogue):
        if epilogue.saved is not None:
            epilogue.saved[...] = self.store(x)
        if epilogue.slope_at is None:
            x = FUNCTIONS[epilogue.activation](x)
        else:
            x = x * SLOPES[epilogue.activation](epilogue.slope_at)
        x = x * self.survival(epilogue.dropout, slice(None), x.shape[1])
        out[...] = self.store(x if epilogue.residual is None else x + epilogue.residual)

    def linear(self, x, weight, bias, out, epilogue):
        self.elementwise(self.multiply(x, weight.data.T) + (0 if bias is None else bias.data), out, epilogue)

    def linear_input_gradient(self, dy, weight, dx, epilogue):
        self.elementwise(self.multiply(dy, weight.data), dx, epilogue)

    def linear_weight_gradient(self, dy, x, weight, bias):
        add_to(weight, self.multiply(dy.T, x))
        add_to(bias, dy.sum(0))

    def reshape(self, buffer, shape):
        return buffer.reshape(shape)

    def arithmetic(self, operator, a, b, out):
        a, b = (
            x.buffer if x.buffer is not None else x.weight.data if x.weight else np.float32(x.number)
            for x in (a, b)
        )
        with np.errstate(divide="ignore", over="ignore"):
            out[...] = self.store(OPERATORS[operator](a, b) if operator < 4 else SCALED[operator - 4](a) * b)

    def reduce_rows(self, x, out, is_maximum):
        out[:, 0] = self.store(x.max(1) if is_maximum else x.sum(1))

    def add_column_sums(self, dy, weight):
        add_to(weight, dy.sum(0))

    def layer_norm(self, x, norm, out, statistics):
        weight, bias, eps, centred = norm
        mean, squares = (x.mean(1), x.var(1)) if centred else (0, (x * x).mean(1))
        statistics[:, 0], statistics[:, 1], shift = mean, 1 / np.sqrt(squares + eps), bias.data if bias else 0
        out[...] = self.store((x - statistics[:, :1]) * statistics[:, 1:] * weight.data + shift)

    def layer_norm_backward(self, dy, x, norm, statistics, dx, residual):
        normal, g = (x - statistics[:, :1]) * statistics[:, 1:], dy * norm.weight.data
        g = g - g.mean(1, keepdims=True) * norm.centred - normal * (g * normal).mean(1, keepdims=True)
        dx[...] = self.store(g * statistics[:, 1:] + (0 if residual is None else residual))
        add_to(norm.weight, (dy * normal).sum(0))
        add_to(norm.bias, dy.sum(0))

    def swiglu(self, x, out):
        gates, values = np.hsplit(x, 2)
        out[...] = self.store(maths.silu(gates) * values)

    def swiglu_backward(self, dy, x, dx):
        gates, values = np.hsplit(x, 2)
        dx[...] = self.store(np.hstack([dy * values * maths.silu_slope(gates), dy * maths.silu(gates)]))

    def rotate(self, x, table, positions, heads, direction, out):
        (cosines, sines), size = np.hsplit(table.data[positions], 2), table.data.shape[1]
        out[...], sines = x, sines * np.float32(direction)
        for head in range(0, heads * size, size):
            a, b = np.hsplit(x[:, head : head + size], 2)
            out[:, head : head + size] = self.store(
                np.hstack([a * cosines - b * sines, b * cosines + a * sines])
            )

    def embed(self, table, ids, scale, position_table, positions, dropout, out):
        rows = scale * table.data[ids] + (0 if position_table is None else position_table.data[positions])
        out[...] = self.store(rows * self.survival(dropout, slice(None), out.shape[1]))

    def embed_backward(self, dy, indices, scale, table):
        np.add.at(table.grad, indices.values[indices.order], scale * dy[indices.order])

    def heads(self, problem):
        """For each sequence and head: where its queries and its keys lie, its weights and its dropout."""
        size, group = problem.head_size, problem.queries.width // problem.keys.width
        for i, (first, count) in enumerate(problem.query_spans.bounds):
            first_key, keys = problem.key_spans.bounds[i]
            query, key = np.arange(count)[:, None], np.arange(keys)
            for head in range(problem.queries.width // size):
                own = np.s_[first : first + count, head * size : (head + 1) * size]
                seen = np.s_[first_key : first_key + keys, head // group * size : (head // group + 1) * size]
                scores = self.multiply(part(problem.queries)[own], part(problem.keys)[seen].T) * problem.scale
                if problem.bias is not None:
                    s = problem.bias_strides
                    scores += problem.bias[i * s[0] + head * s[1] + query * s[2] + key * s[3]]
                if problem.distance_bias:
                    scores += problem.distance_bias.table.data[bucket_rows(problem, count, keys), head]
                scores[~maths.visible(query + keys - count, key, problem.behind, problem.ahead)] = -np.inf
                weights = np.exp(scores - scores.max(1, keepdims=True, initial=-1e30))
                weights /= weights.sum(1, keepdims=True).clip(1e-30)
                yield own, seen, weights, self.survival(problem.dropout, own[0], keys, head)

    def attention(self, problem, out, log_sum_exp):
        problem = with_keys_gathered(self, problem)
        for own, seen, weights, survival in self.heads(problem):
            out[own] = self.store(self.multiply(weights * survival, part(problem.values)[seen]))

    def attention_backward(self, problem, out, log_sum_exp, dout, gradients):
        q, k, v = part(problem.queries), part(problem.keys), part(problem.values)
        dq, dk, dv = totals = [np.zeros_like(x) for x in (q, k, v)]
        for own, seen, weights, survival in self.heads(problem):
            dweights = self.multiply(dout[own], v[seen].T) * survival
            dscores = weights * (dweights - (dout[own] * out[own]).sum(1, keepdims=True))
            if problem.distance_bias:
                places = bucket_rows(problem, *dscores.shape), own[1].start // problem.head_size
                np.add.at(problem.distance_bias.table.grad, places, dscores)
            dq[own] = self.multiply(dscores, k[seen]) * problem.scale
            dk[seen] += self.multiply(dscores.T, q[own]) * problem.scale
            dv[seen] += self.multiply((weights * survival).T, dout[own])
        for columns, total in zip(gradients, totals, strict=True):
            part(columns)[...] = self.store(total)

    def walks(self, problem):
        """For each direction and sequence: its buffers, its columns of the output, and its rows in turn."""
        for way, direction in enumerate(problem.directions):
            units = direction.weight.data.shape[1]
            for i, (first, count) in enumerate(problem.spans.bounds.tolist()):
                rows = range(first, first + count)
                yield direction, slice(way * units, (way + 1) * units), i, rows[::-1] if way else rows

    def recur(self, problem, out):
        for (weight, gates, cells, previous), columns, i, rows in self.walks(problem):
            state, cell = (np.zeros_like(weight.data[0]) if x is None else x[i] for x in problem[3:])
            for row in rows:
                if previous is not None:
                    previous[row] = state
                z = gates[row] + weight.data @ state
                if cells is None:
                    state = gates[row] = self.store(maths.tanh(z))
                else:
                    opened, cell, state = maths.lstm(np.split(z, 4), cell)
                    gates[row], cells[row] = self.store(np.concatenate(opened)), self.store(cell)
                state = out[row, columns] = self.store(state)

    def recur_backward(self, problem, dout):
        for (weight, gates, cells, _), columns, _, rows in self.walks(problem):
            dstate = dcell = 0
            for step, row in reversed(list(enumerate(rows))):
                dstate = dstate + dout[row, columns]
                if cells is None:
                    dz = [dstate * (1 - gates[row] ** 2)]
                else:
                    before = cells[rows[step - 1]] if step else 0
                    dz, dcell = maths.lstm_backward(
                        np.split(gates[row], 4), before, cells[row], dstate, dcell
                    )
                gates[row] = self.store(np.concatenate(dz))
                dstate = gates[row] @ weight.data

    def softmax_loss(self, logits, targets, smoothing, scale, losses, backward):
        log_probs, classes = log_softmax(logits), logits.shape[1]
        wanted = np.float32((targets[:, None] == np.arange(classes)) * (1 - smoothing) + smoothing / classes)
        losses[...] = -(wanted * log_probs).sum(1)
        logits[...] = self.store((np.exp(log_probs) - wanted) * scale)

    def cross_entropy(self, x, weight, bias, targets, smoothing, scale, losses, dx):
        dlogits = self.store(self.multiply(x, weight.data.T) + (0 if bias is None else bias.data))
        self.softmax_loss(dlogits, targets, smoothing, scale, losses, True)
        if dx is not None:
            dx[...] = self.store(self.multiply(dlogits, weight.data))
            self.linear_weight_gradient(dlogits, x, weight, bias)

    def best_candidates(self, logits, ids, log_probs):
        ids[...] = np.argsort(-logits, kind="stable")[:, : ids.shape[1]]
        log_probs[...] = np.take_along_axis(log_softmax(logits), ids, 1)

    def mean_rows(self, x, spans, out):
        for i, (first, count) in enumerate(spans.bounds.tolist()):
            out[i] = self.store(x[first : first + count].sum(0) / max(count, 1))

    def mean_rows_backward(self, dy, spans, dx):
        for i, (first, count) in enumerate(spans.bounds.tolist()):
            dx[first : first + count] = self.store(dy[i] / max(count, 1))

    def copy_rows(self, source, source_rows, target, target_rows):
        rows = part(source)
        if source_rows is not None:
            rows = np.where(source_rows[:, None] < 0, 0, rows[source_rows])
        part(target)[slice(None) if target_rows is None else target_rows] = rows

    def adamw(self, values, gradients, moments, step, norm):
        norm[0] = np.sqrt((gradients**2).sum())
        if np.isfinite(norm[0]):
            g, (m, v) = gradients * min(1, step.clip_norm / (norm[0] + 1e-6)), moments
            m[...], v[...] = step.beta1 * m + (1 - step.beta1) * g, step.beta2 * v + (1 - step.beta2) * g**2
            values[: step.decayed] *= 1 - step.lr * step.weight_decay
            values -= step.lr * (m / step.correction1) / (np.sqrt(v / step.correction2) + step.eps)
        gradients[...] = 0
