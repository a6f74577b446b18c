"""The losses on labels, scores, distributions, positions and matches, beside their references and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer import ops, reference

SEEDED = settings(max_examples=25, derandomize=True, deadline=None, database=None)
SIZES, MAGNITUDES = st.integers(1, 70), st.sampled_from([0.0, 0.1, 1.0, 60.0])


def check_pointwise(name, rows, width, magnitude, device):
    random, run = np.random.default_rng(rows), nf.Training(device)
    values, targets = (
        np.float32(random.normal(0, magnitude, (rows, width))),
        random.integers(0, 3, (rows, width)) / 2,
    )
    if name == "soft_cross_entropy":
        targets[:, 0] += 0.1
        targets /= targets.sum(1, keepdims=True)
    x = run.tensor([values])
    loss = 3 * getattr(ops, name)(x, targets, total=2 * rows)
    loss.backward()
    expected, backward = getattr(reference, name)(values, targets)
    assert float(loss) == pytest.approx(1.5 * expected.mean(), rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(x.grad(), backward(np.full(rows, 1.5 / rows))[0], rtol=1e-4, atol=1e-6)


def check_contrastive(rows, candidates, width, device):
    random, run = np.random.default_rng(rows), nf.Training(device)
    values = [np.float32(random.normal(0, width**-0.5, (count, width))) for count in (rows, candidates)]
    matches, excluded = random.integers(candidates, size=rows), random.random((rows, candidates)) < 0.3
    tensors = [run.tensor([each]) for each in values]
    loss = ops.contrastive(*tensors, matches, excluded, scale=7) / 2
    loss.backward()
    expected, backward = reference.contrastive(*values, matches, excluded, 7)
    assert float(loss) == pytest.approx(expected.mean() / 2, rel=1e-4, abs=1e-5)
    for tensor, gradient in zip(tensors, backward(np.full(rows, 0.5 / rows)), strict=True):
        np.testing.assert_allclose(tensor.grad(), gradient, rtol=1e-3, atol=1e-5)


def check_positions(lengths, columns, magnitude, share, device):
    random, run = np.random.default_rng(lengths), nf.Training(device)
    values = [np.float32(random.normal(0, magnitude, (length, columns))) for length in lengths]
    targets = [random.integers(length, size=columns) for length in lengths]
    allowed = [random.random(length) < share for length in lengths]
    for flags, positions in zip(allowed, targets, strict=True):
        flags[positions] = True
    x, count = run.tensor(values), len(lengths) * columns
    loss = 3 * ops.position_cross_entropy(x, targets, np.concatenate(allowed) if share < 1 else None)
    loss.backward()
    expected = list(map(reference.position_cross_entropy, values, targets, allowed))
    assert float(loss) == pytest.approx(3 * np.mean([each for each, _ in expected]), rel=1e-5, abs=1e-5)
    gradient = np.concatenate([backward(np.full(columns, 3 / count))[0] for _, backward in expected])
    np.testing.assert_allclose(x.grad(), gradient, rtol=1e-4, atol=1e-6)


def test_the_loss_over_positions_and_its_gradient_are_the_references(device):
    lengths, shares = st.lists(SIZES, min_size=1, max_size=5), st.sampled_from([0, 0.5, 1])
    SEEDED(given(lengths, st.integers(1, 3), MAGNITUDES, shares, st.just(device))(check_positions))()


@pytest.mark.parametrize("name", ["binary_cross_entropy", "soft_cross_entropy", "squared_error"])
def test_a_pointwise_loss_and_its_gradient_are_the_references(name, device):
    SEEDED(given(st.just(name), SIZES, SIZES, MAGNITUDES, st.just(device))(check_pointwise))()


def test_the_contrastive_loss_and_its_gradients_are_the_references(device):
    SEEDED(given(SIZES, SIZES, SIZES, st.just(device))(check_contrastive))()


def test_the_references_are_pytorchs():
    random, functional = np.random.default_rng(0), torch.nn.functional
    a, b, targets = (torch.tensor(random.random((5, 5)), requires_grad=True) for _ in "abt")
    matches, excluded = np.array([1, 0, 4, 4, 2]), np.eye(5, dtype=bool)
    x, y, t = (each.detach().numpy() for each in (a, b, targets))
    logits = (20 * a @ b.T).masked_fill(torch.tensor(excluded), -torch.inf)
    for (ours, backward), theirs in [
        (
            reference.binary_cross_entropy(x, t),
            functional.binary_cross_entropy_with_logits(a, targets, reduction="sum"),
        ),
        (
            reference.soft_cross_entropy(x, t / t.sum(1, keepdims=True)),
            functional.cross_entropy(a, targets / targets.sum(1, keepdim=True), reduction="sum"),
        ),
        (
            reference.position_cross_entropy(x, matches),
            functional.cross_entropy(a.T, torch.tensor(matches), reduction="sum"),
        ),
        (reference.squared_error(x, t), functional.mse_loss(a, targets, reduction="sum")),
        (
            reference.contrastive(x, y, matches, excluded),
            functional.cross_entropy(logits, torch.tensor(matches), reduction="sum"),
        ),
    ]:
        assert ours.sum() == pytest.approx(theirs.item())
        gradients = backward(np.ones(5))
        np.testing.assert_allclose(
            gradients, torch.autograd.grad(theirs, [a, b][: len(gradients)]), atol=1e-12
        )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: ops.binary_cross_entropy(x, np.zeros((2, 2))), r"shape \(2, 3\) need targets"),
        (lambda x: ops.binary_cross_entropy(x, [[0, 0, 0], [0, 2, 0]]), "row 1 is 2.0"),
        (lambda x: ops.squared_error(x, [[np.nan, 0, 0], [0, 2, 0]]), "row 0 is nan"),
        (lambda x: ops.soft_cross_entropy(x, [[1, 0, 0], [1, 1, 0]]), "row 1 add up to 2"),
        (lambda x: ops.soft_cross_entropy(x, [[2, -1, 0], [1, 0, 0]]), "row 0 is 2.0"),
        (lambda x: ops.position_cross_entropy(x, [0, 1, 1]), r"shape \(1, 3\)"),
        (lambda x: ops.position_cross_entropy(x, [[0, 1, 2]]), "2 tokens, so no position 2"),
        (lambda x: ops.position_cross_entropy(x, [[0, 1, -1]]), "no position -1"),
        (lambda x: ops.position_cross_entropy(x, [[0, 1, 1]], [True, False]), "1, which is not allowed"),
        (lambda x: ops.position_cross_entropy(x, [[0, 1, 1]], [True]), "2 tokens need as many booleans"),
        (lambda x: ops.contrastive(x, x, [0, 2]), "query 1 has the match 2"),
        (lambda x: ops.contrastive(x, x, [0]), "2 queries need"),
        (lambda x: ops.contrastive(x, x[..., :2], [0, 1]), "cannot be matched"),
        (lambda x: ops.contrastive(x, x, [0, 1], [True]), "excluded must have the shape"),
    ],
)
def test_nothing_unchecked_reaches_a_kernel(loss, message):
    with pytest.raises(nf.InputError, match=message):
        loss(nf.Run().tensor([np.ones((2, 3))]))
