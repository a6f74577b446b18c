import numpy as np
import pytest

from numbaformer import reference
from numbaformer.kernels import maths

random = np.random.default_rng(0)
QKV = [(2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 5)]
MASK = random.random((2, 1, 3, 6)) < 0.6
MASK[0, 0, 1] = False
BIAS = np.where(random.random((4, 3, 6)) < 0.2, -np.inf, random.normal(size=(4, 3, 6)))
SURVIVAL = 2.0 * (random.random((2, 4, 3, 6)) < 0.5)
FEED_FORWARD = [(2, 3, 4), (5, 4), (5,), (3, 5), (3,)]

CASES = {
    "linear": (reference.linear, [(2, 3, 4), (5, 4), (5,)], {}),
    "layer_norm": (reference.layer_norm, [(2, 3, 5), (5,), (5,)], {"eps": 0.01}),
    "rms_norm": (reference.rms_norm, [(2, 3, 5), (5,)], {"eps": 0.01}),
    "swiglu": (reference.swiglu, [(3, 6)], {}),
    "rotate": (reference.rotate, [(2, 4)], {"angles": [[0.3, 2.0], [-1.0, 5.0]]}),
    "tanh": (reference.activate, [(3, 4)], {"activation": "tanh"}),
    "relu": (reference.feed_forward, FEED_FORWARD, {"activation": "relu"}),
    "gelu": (reference.feed_forward, FEED_FORWARD, {"activation": "gelu"}),
    "gelu_tanh": (reference.feed_forward, FEED_FORWARD, {"activation": "gelu_tanh"}),
    "attention": (reference.attention, QKV, {}),
    "masked attention": (reference.attention, QKV, {"mask": MASK, "bias": BIAS, "scale": 0.7}),
    "causal attention": (reference.attention, QKV, {"causal": True, "window": 3, "dropout": SURVIVAL}),
    "embedding": (reference.embedding, [(4, 3)], {"ids": [3, 0, 3, 1], "scale": 1.5}),
    "cross_entropy": (reference.cross_entropy, [(3, 5)], {"targets": [4, 0, 2], "smoothing": 0.1}),
    "unfold": (reference.unfold, [(5, 2)], {"size": 3, "stride": 2}),
    "mean_rows": (reference.mean_rows, [(5, 2)], {"lengths": [2, 0, 3]}),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    function, shapes, options = CASES[name]
    random = np.random.default_rng(1)
    inputs = [random.normal(size=shape) for shape in shapes]
    out, backward = function(*inputs, **options)
    dout = random.normal(size=out.shape)
    for array, gradient in zip(inputs, backward(dout), strict=True):
        measured = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                original, array[index] = array[index], array[index] + step
                measured[index] += (function(*inputs, **options)[0] * dout).sum() / (2 * step)
                array[index] = original
        np.testing.assert_allclose(gradient, measured, atol=1e-7)


def test_activations_have_their_published_values():
    x = [-1.0, 0.0, 2.0]
    np.testing.assert_allclose(reference.activate(x, "gelu")[0], [-0.15865525, 0, 1.95449974], atol=1e-8)
    np.testing.assert_allclose(reference.activate(x, "gelu_tanh")[0], [-0.15880801, 0, 1.95459769], atol=1e-8)


def test_the_last_causal_query_lines_up_with_the_last_key():
    weights = reference.attention_weights(np.ones((1, 1, 2, 1)), np.ones((1, 1, 5, 1)), causal=True, window=4)
    np.testing.assert_array_equal(4 * weights[0, 0], [[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])


def test_the_dropout_mask_is_the_kernels_own_and_has_its_rate():
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, 300, np.int32)
    mask = reference.dropout_mask(keys, 2**31 - 1, 333, 65536 // 4, head=3)
    rows = maths.row_hash(keys.view(np.uint32), 2**31 - 1, 3)[:, None]
    np.testing.assert_array_equal(mask, maths.keeps(rows, np.arange(333, dtype=np.uint32), 65536 // 4))
    assert mask.mean() == pytest.approx(0.75, abs=0.005)
