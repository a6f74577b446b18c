"""Properties of training in int8: each product's error is within its bound, and gradients are unbiased."""

import numpy as np

from numbaformer import reference
from numbaformer.kernels import training_projections
from numbaformer.kernels.projections import MIXED_GROUP, PAIR_LEVELS, STRAND_LEVELS, Projections
from numbaformer.kernels.protocol import ACTIVATIONS, Epilogue
from numbaformer.testing.trial import FLOAT32_BOUND, Array, HeldWeight, Property, Trial

NEAREST, STOCHASTIC = 0.5, 1.0  # the most steps by which each kind of rounding moves a value
_SLOPE_ERROR = 1 / 400  # of a slope that is saved in a byte
_DEVIATIONS = 6  # a sum of independent errors exceeds this many about once in a billion


def _projections(trial: Trial) -> Projections:
    projections = training_projections(trial.backend.device, "int8")
    trial.backend = projections.backend
    return projections


def _steps(values: Array) -> Array:
    """The value of one level, for each element of a matrix whose groups run along its rows."""
    rows, columns = values.shape
    groups = -(-columns // MIXED_GROUP)
    padded = np.pad(abs(values), ((0, 0), (0, groups * MIXED_GROUP - columns)))
    by_strand = padded.reshape(rows, groups, MIXED_GROUP // 4, 2, 2)
    largest_pairs = by_strand.sum(4).max((2, 3))
    longest_strands = np.sqrt((by_strand**2).sum((2, 4)).max(2))
    steps = np.maximum(largest_pairs / PAIR_LEVELS, longest_strands / STRAND_LEVELS)
    return np.repeat(np.maximum(steps, 1e-16), MIXED_GROUP, axis=1)[:, :columns]


def _product_error(a: Array, a_rounding: float, b: Array, b_rounding: float) -> Array:
    """The most by which rounding both operands can change a · bᵀ."""
    a_error, b_error = a_rounding * _steps(a), b_rounding * _steps(b)
    return np.asarray(a_error @ abs(b).T + (abs(a) + a_error) @ b_error.T)


def _terms(a: Array, a_rounding: float, b: Array, b_rounding: float) -> Array:
    """For `Trial.expect`, which allows `FLOAT32_BOUND` of them."""
    return np.asarray(abs(a) @ abs(b).T + _product_error(a, a_rounding, b, b_rounding) / FLOAT32_BOUND)


def _matrix(trial: Trial, kind: str, rows: int, columns: int) -> Array:
    """`parallel` rows and columns give the sums that come nearest to 16 bits."""
    if kind == "parallel":
        signs = trial.random.choice([-1, 1], (rows, 1)) if rows < 8 else 1
        return trial.rounded(trial.random.uniform(0.98, 1, (rows, columns)) * signs)
    values = trial.normal(rows, columns)
    if kind == "outliers":
        values[trial.random.random(values.shape) < 0.02] *= 256
    return values


def _weight(trial: Trial, values: Array, trainable: bool) -> HeldWeight:
    weight = trial.weight(*values.shape, trainable=trainable)
    weight.values = values
    trial.backend.write(weight.data, values.astype(np.float32))
    return weight


def mixed_linear(
    trial: Trial,
    shape: tuple[int, int, int],
    values: str = "normal",
    frozen: str = "",
    loaded: str = "",
    dropout: float = 0.0,
    magnitude: float = 1.0,
) -> None:
    projections, (rows, inputs, outputs) = _projections(trial), shape
    x = trial.rounded(_matrix(trial, values, rows, inputs) * magnitude)
    dy = _matrix(trial, values, rows, outputs)
    weight = _weight(trial, _matrix(trial, values, outputs, inputs), not loaded and "weight" not in frozen)
    bias = trial.weight(outputs, trainable="bias" not in frozen)
    trial.load(weight, loaded)
    rule, (survival,) = trial.dropout(dropout, rows, outputs)
    added, earlier = trial.normal(rows, outputs), trial.normal(rows, inputs)

    out, dx = trial.output(rows, outputs), trial.output(rows, inputs)
    epilogue = Epilogue(dropout=rule, residual=trial.input(added))
    backward = projections.linear(trial.input(x), weight, bias, out, epilogue)
    backward(trial.input(dy), dx, Epilogue(residual=trial.input(earlier)))

    z, reference_backward = reference.linear(x, weight.values, bias.values)
    expected_dx, dweight, dbias = reference_backward(dy)
    terms = _terms(x, NEAREST, weight.values, NEAREST) + abs(bias.values)
    trial.expect("out", out, z * survival + added, terms=terms * survival + abs(added))
    terms = _terms(dy, STOCHASTIC, weight.values.T, NEAREST)
    trial.expect("dx", dx, expected_dx + earlier, terms=terms + abs(earlier))
    trial.expect_added("weight.grad", weight, dweight, _terms(dy.T, STOCHASTIC, x.T, STOCHASTIC))
    trial.expect_added("bias.grad", bias, dbias, abs(dy).sum(0))


def mixed_activation(trial: Trial, shape: tuple[int, int], activation: str | None) -> None:
    """Beside the same products with no activation, which leaves only the error of the saved slopes."""
    projections, (rows, width) = _projections(trial), shape
    x, dy = trial.input(trial.normal(rows, 9)), trial.input(trial.normal(rows, 7))
    first, second = trial.weight(width, 9, deviation=0.5), trial.weight(7, width)
    z, dz, hidden, dhidden = (trial.output(rows, width) for _ in range(4))
    code = ACTIVATIONS[activation]
    saved = projections.room_for_activation(code, hidden)

    projections.linear(x, first, None, z, Epilogue())
    projections.linear(x, first, None, hidden, Epilogue(code, saved))
    backward = projections.linear(hidden, second, None, trial.output(rows, 7), Epilogue())
    backward(dy, dz, Epilogue())
    backward(dy, dhidden, Epilogue(code, slope_at=saved))

    z, dz = trial.backend.download(z), trial.backend.download(dz)
    expected, reference_backward = reference.activate(z, activation)
    error = 0 if activation in (None, "relu") else _SLOPE_ERROR
    trial.expect("hidden", hidden, expected, terms=abs(z))
    trial.expect("dhidden", dhidden, reference_backward(dz)[0], terms=abs(dz) * (1 + error / FLOAT32_BOUND))


def mixed_gradients_unbiased(trial: Trial, small: float) -> None:
    """Most values are a `small` part of a step, so rounding them to the nearest level would lose them all.

    Each gradient must instead be as near as a sum of independent errors with a mean of 0 comes.
    """
    projections, rows, width = _projections(trial), 512, 1024

    def spiked(columns: int) -> Array:
        values = trial.random.uniform(0.9, 1.1, (rows, columns)) * small
        is_large = (np.arange(rows)[:, None] - np.arange(columns)) % MIXED_GROUP == 0
        return trial.rounded(values + is_large * trial.random.uniform(120, 125, values.shape))

    x, dy = spiked(MIXED_GROUP), spiked(width)
    weight = _weight(trial, np.ones((width, MIXED_GROUP)), trainable=True)
    dx = trial.output(rows, MIXED_GROUP)
    backward = projections.linear(trial.input(x), weight, None, trial.output(rows, width), Epilogue())
    backward(trial.input(dy), dx, Epilogue())

    # The variance of a stochastic rounding is at most a quarter of a step squared.
    rounded_weight = np.rint(1 / _steps(weight.values.T)) * _steps(weight.values.T)
    deviation = np.sqrt(_steps(dy) ** 2 / 4 @ (rounded_weight**2).T)
    trial.expect("dx", dx, dy @ rounded_weight.T, terms=_DEVIATIONS * deviation / FLOAT32_BOUND)
    dy_variance, x_variance = _steps(dy.T) ** 2 / 4, _steps(x.T) ** 2 / 4
    deviation = np.sqrt(dy_variance @ (x**2 + x_variance.T) + dy.T**2 @ x_variance.T)
    errors = (trial.backend.download(weight.grad) - weight.earlier_grad - dy.T @ x) / deviation
    trial.compare("weight.grad", errors, np.zeros(errors.shape), terms=_DEVIATIONS / FLOAT32_BOUND)
    # A diagonal's elements share no row of either operand, so their errors are independent too.
    pooled = np.array([errors.diagonal(-1).mean() * np.sqrt(MIXED_GROUP)])
    trial.compare("the mean error of weight.grad", pooled, [0.0], terms=_DEVIATIONS / FLOAT32_BOUND)


def mixed_cross_entropy(trial: Trial, shape: tuple[int, int, int], frozen: str = "") -> None:
    """Its logits are those of `linear`, and its gradients are bounded as that one's are."""
    projections, (rows, width, classes), scale = _projections(trial), shape, 0.37
    x, targets = trial.normal(rows, width), trial.random.integers(classes, size=rows)
    weight = trial.weight(classes, width, deviation=width**-0.5, trainable="weight" not in frozen)
    bias = trial.weight(classes, trainable="bias" not in frozen)
    logits, losses, dx = trial.output(rows, classes), trial.float_output(rows), trial.output(rows, width)
    projections.linear(trial.input(x), weight, bias, logits, Epilogue())
    projections.cross_entropy(trial.input(x), weight, bias, trial.integers(targets), 0.1, scale, losses, dx)

    logits = trial.backend.download(logits)
    expected, loss_backward = reference.cross_entropy(logits, targets, 0.1)
    (dlogits,) = loss_backward(np.full(rows, scale))
    expected_dx, dweight, dbias = reference.linear(x, weight.values)[1](dlogits)
    trial.expect("losses", losses, expected, terms=1 + abs(logits).max(1))
    trial.expect("dx", dx, expected_dx, terms=_terms(dlogits, STOCHASTIC, weight.values.T, NEAREST))
    trial.expect_added("weight.grad", weight, dweight, _terms(dlogits.T, STOCHASTIC, x.T, STOCHASTIC))
    trial.expect_added("bias.grad", bias, dbias, abs(dlogits).sum(0) + scale * rows / classes)


# A product's shape is (rows, inputs, outputs).
PROPERTIES = {
    "mixed_linear": Property(
        mixed_linear,
        [
            {"shape": (130, 72, 136), "dropout": 0.1},
            {"shape": (70, 128, 65), "values": "parallel"},
            {"shape": (67, 202, 131), "loaded": "bfloat16", "values": "outliers"},
            {"shape": (5, 129, 3), "loaded": "float32", "magnitude": 1e3},
            {"shape": (0, 8, 8), "dropout": 0.1},
            {"shape": (1, 1, 1), "frozen": "weight"},
            {"shape": (7, 64, 5), "values": "parallel", "frozen": "bias"},
            {"shape": (600, 264, 520), "values": "outliers"},
        ],
    ),
    "mixed_activation": Property(
        mixed_activation, [{"shape": (35, 70 + i), "activation": name} for i, name in enumerate(ACTIVATIONS)]
    ),
    "mixed_gradients_unbiased": Property(mixed_gradients_unbiased, [{"small": 0.3}, {"small": 0.05}]),
    "mixed_cross_entropy": Property(
        mixed_cross_entropy,
        [{"shape": (70, 32, 136)}, {"shape": (19, 13, 301), "frozen": "weight"}, {"shape": (700, 64, 5001)}],
    ),
}
