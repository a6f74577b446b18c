import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from numbaformer import InputError, reference
from numbaformer import functional as F
from numbaformer.kernels import get_backend
from numbaformer.testing import strategies

seeded = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def awkward(array):
    """The same values, read-only, with every stride negative and in the opposite order."""
    flipped = np.flip(np.asfortranarray(np.flip(array)))
    flipped.flags.writeable = False
    return flipped


def assert_matches_reference(name, device, *arrays, **options):
    out, backward = getattr(F, name)(*map(awkward, arrays), **options, device=device)
    expected, expected_backward = getattr(reference, name)(*arrays, **options)
    dout = np.random.default_rng(1).standard_normal(expected.shape, np.float32)
    backward(2 * dout)  # an earlier call leaves no trace
    results = zip((out, *backward(awkward(dout))), (expected, *expected_backward(dout)), strict=True)
    for found, wanted in results:
        assert (found.dtype, found.shape) == (np.float32, wanted.shape)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5 * abs(wanted).max(initial=1))


@seeded
@given(st.data())
def test_attention_matches_the_reference(device, data):
    batch, (heads, key_heads) = (
        data.draw(st.integers(0, 3)),
        data.draw(st.sampled_from([(2, 2), (4, 2), (3, 1)])),
    )
    queries, keys = data.draw(strategies.sizes(0, 70)), data.draw(strategies.sizes(0, 70))
    size = data.draw(strategies.head_sizes())
    broadcastable = st.tuples(*(st.sampled_from([full, 1]) for full in (batch, heads, queries, keys)))
    shapes = st.builds(lambda shape, start: shape[start:], broadcastable, st.integers(0, 4))
    options = {
        "mask": data.draw(st.none() | shapes.map(lambda shape: normal(shape)[0] < 0.5)),
        "bias": data.draw(st.none() | shapes.map(lambda shape: normal(shape)[0])),
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.none() | st.integers(1, 40)),
        "scale": data.draw(st.sampled_from([None, 0.05, -0.1, 0])),
    }
    arrays = normal((batch, heads, queries, size), *[(batch, key_heads, keys, size)] * 2)
    assert_matches_reference("attention", device, *arrays, **options)


@pytest.mark.parametrize("shape", [(37,), (5, 64), (2, 3, 131), (0, 8), (2, 0, 8)])
def test_layer_norm_matches_the_reference(device, shape):
    assert_matches_reference("layer_norm", device, *normal(shape, shape[-1:], shape[-1:]), eps=1e-3)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("shape", [(13,), (2, 9, 13), (0, 13)])
def test_feed_forward_matches_the_reference(device, activation, shape):
    arrays = normal(shape, (70, 13), (70,), (5, 70), (5,))
    assert_matches_reference("feed_forward", device, *arrays, activation=activation)


def test_a_query_that_sees_nothing_gives_zeros_and_no_gradient(device):
    q, k, v = normal(*[(2, 2, 3, 8)] * 3)
    mask = np.ones((2, 1, 3, 3), bool)
    mask[0], mask[1, :, 1] = False, False
    out, backward = F.attention(q, k, v, mask, device=device)
    dq, dk, dv = backward(np.ones_like(out))
    assert all(np.isfinite(array).all() and not array[0].any() for array in (out, dq, dk, dv))
    assert not out[1, :, 1].any()
    assert not dq[1, :, 1].any()
    assert out[1, :, 0].all()


@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min, np.finfo(np.float64).min])
def test_a_very_low_bias_hides_a_key_as_minus_infinity_does(device, lowest):
    bias = np.where(np.arange(80) < 70, lowest, 0.0)
    assert_matches_reference("attention", device, *normal((1, 2, 5, 8), *[(1, 2, 80, 8)] * 2), bias=bias)


def test_left_padding_does_not_change_a_result(device):
    q, k, v = normal(*[(1, 2, 9, 8)] * 3)
    padded, _ = F.attention(q, k, v, mask=np.arange(9) >= 4, causal=True, device=device)
    alone, _ = F.attention(q[:, :, 4:], k[:, :, 4:], v[:, :, 4:], causal=True, device=device)
    np.testing.assert_allclose(padded[:, :, 4:], alone, atol=1e-5)


def test_the_last_causal_query_sees_every_key_so_pieces_equal_one_pass(device):
    q, k, v = normal(*[(1, 2, 5, 8)] * 3)
    whole, _ = F.attention(q, k, v, causal=True, device=device)
    piece, _ = F.attention(q[:, :, 3:], k, v, causal=True, device=device)
    np.testing.assert_allclose(piece, whole[:, :, 3:], atol=1e-5)
    np.testing.assert_allclose(piece[:, :, -1:], F.attention(q[:, :, 4:], k, v, device=device)[0], atol=1e-5)


def test_a_broadcast_mask_is_not_expanded(device, monkeypatch):
    backend, sizes = get_backend(device, "float32"), []
    attention = backend.attention

    def spy(problem, *outputs):
        sizes.append(problem.bias.shape)
        attention(problem, *outputs)

    monkeypatch.setattr(backend, "attention", spy)
    mask = np.broadcast_to(normal((3, 1, 1, 7))[0] < 1, (3, 2, 7, 7))
    assert_matches_reference("attention", device, *normal(*[(3, 2, 7, 8)] * 3), mask=mask, bias=np.ones(7))
    assert sizes == [(21,)]


def test_layer_norm_keeps_small_differences_between_large_values(device):
    out, _ = F.layer_norm([40000, 40001, 40002, 40003], np.ones(4), np.zeros(4), device=device)
    np.testing.assert_allclose(out, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)


def test_layer_norm_of_equal_values_is_the_bias(device):
    weight, bias = normal(256, 256)
    np.testing.assert_array_equal(F.layer_norm(np.full(256, 1234), weight, bias, device=device)[0], bias)


def test_results_do_not_change_when_their_inputs_or_later_calls_do(device):
    x, weight, bias, dout = normal((4, 8), 8, 8, (4, 8))
    out, backward = F.layer_norm(x, weight, bias, device=device)
    before = [array.copy() for array in (out, *backward(dout))]
    x[...], weight[...] = 0, 0
    F.layer_norm(x, weight, bias, device=device)
    for found, wanted in zip((out, *backward(dout)), before, strict=True):
        np.testing.assert_array_equal(found, wanted)


Q, X = np.ones((1, 4, 3, 8)), np.ones((3, 8))
REFUSED = {
    r"mask must be boolean.*float64.*as bias": lambda: F.attention(Q, Q, Q, mask=np.ones((3, 3))),
    r"mask must be boolean.*int": lambda: F.attention(Q, Q, Q, mask=np.ones((3, 3), int)),
    r"pass booleans as mask": lambda: F.attention(Q, Q, Q, bias=np.ones((3, 3), bool)),
    r"mask has shape \(2, 3\)": lambda: F.attention(Q, Q, Q, mask=np.ones((2, 3), bool)),
    r"bias has shape \(1, 1, 1, 1, 3\)": lambda: F.attention(Q, Q, Q, bias=np.ones((1, 1, 1, 1, 3))),
    r"not \+inf or NaN": lambda: F.attention(Q, Q, Q, bias=[0, np.nan, 0]),
    r"q must be \[batch, heads": lambda: F.attention(X, Q, Q),
    r"k and v must have the same shape": lambda: F.attention(Q, Q, Q[:, :2]),
    r"agree in batch and head_size": lambda: F.attention(Q[..., :4], Q, Q),
    r"4 heads of q cannot share the 3": lambda: F.attention(Q, Q[:, :3], Q[:, :3]),
    r"window must be at least 1": lambda: F.attention(Q, Q, Q, window=0),
    r"window must be a whole number": lambda: F.attention(Q, Q, Q, window=2.5),
    r"scale must be a finite number": lambda: F.attention(Q, Q, Q, scale=np.inf),
    r"v must hold real numbers": lambda: F.attention(Q, Q, Q * 1j),
    r"device must be one of": lambda: F.attention(Q, Q, Q, device="tpu"),
    r"dout must have shape \(1, 4, 3, 8\)": lambda: F.attention(Q, Q, Q)[1](X),
    r"x is not an array": lambda: F.layer_norm([[1, 2], [3]], X[0], X[0]),
    r"x must be \[\.\.\., width\]": lambda: F.layer_norm(1.0, X[0], X[0]),
    r"weight must have shape \(8,\)": lambda: F.layer_norm(X, X[0, :7], X[0]),
    r"eps must be above 0": lambda: F.layer_norm(X, X[0], X[0], eps=0),
    r"dout must have shape \(3, 8\)": lambda: F.layer_norm(X, X[0], X[0])[1](X.T),
    r"w1 must be \[out, in\] with in = 8": lambda: F.feed_forward(X, X.T, X[0], X, X[0]),
    r"b2 must have shape \(8,\)": lambda: F.feed_forward(X, X, X[:, 0], X.T, X[:, 0]),
    r"activation must be one of": lambda: F.feed_forward(X, X, X[:, 0], X.T, X[0], "swish"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(InputError, match=message):
        REFUSED[message]()
