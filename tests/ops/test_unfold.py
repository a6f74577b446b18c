"""`unfold`, beside its reference, PyTorch's convolution and its ONNX rule."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer import nn, ops, reference
from numbaformer.export import to_onnx


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=4).filter(any),
    width=st.integers(1, 40),
    size=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 4),
)
def test_it_and_its_gradient_are_the_references(request, lengths, width, size, stride):
    random, run = np.random.default_rng(width), nf.Training(request.config.getoption("--device"))
    sequences = [np.float32(random.normal(size=(length, width))) for length in lengths]
    x = run.tensor(sequences)
    out = ops.unfold(x, size, stride)
    expected = [reference.unfold(each, size, stride) for each in sequences]
    np.testing.assert_array_equal(out.numpy(), np.concatenate([values for values, _ in expected]))

    douts = [random.normal(size=values.shape) for values, _ in expected]
    run.backward(out, np.concatenate(douts))
    gradients = [backward(dout)[0] for (_, backward), dout in zip(expected, douts, strict=True)]
    np.testing.assert_allclose(x.grad(), np.concatenate(gradients), atol=1e-5)


def test_a_linear_layer_after_it_is_a_convolution():
    x, weight = torch.randn(9, 4), torch.randn(5, 4, 3)
    unfolded = ops.unfold(nf.Run().tensor([x.numpy()]), 3, stride=2).numpy()
    expected = torch.nn.functional.conv1d(x.T, weight, stride=2, padding=1).T
    np.testing.assert_allclose(unfolded @ weight.transpose(1, 2).flatten(1).T.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (0, 1), (3, 0)])
def test_a_size_with_no_centre_or_a_stride_of_nothing_is_refused(size, stride):
    with pytest.raises(nf.InputError, match="an odd size"):
        ops.unfold(nf.Run().tensor([np.ones((4, 2))]), size, stride)


class Convolutions(nf.Module):
    def __init__(self):
        random = np.random.default_rng(0)
        self.first, self.second = nn.Linear(5 * 4, 6, random), nn.Linear(3 * 6, 2, random)

    def __call__(self, x):
        return ops.pool(self.second(ops.unfold(self.first(ops.unfold(x, 5)), 3, stride=2)))


def test_its_graph_agrees_wherever_the_padding_lies(tmp_path):
    assert to_onnx(Convolutions(), tmp_path / "out", input_width=4).error < 1e-5
