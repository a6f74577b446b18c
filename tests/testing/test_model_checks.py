import numpy as np
import pytest

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.testing import check_export, check_gradients

CONFIG = nf.Config(vocab_size=11, width=8, heads=2, ffn_width=12, encoder_layers=1, decoder_layers=1)
IDS = [[1, 2, 3, 4], [], [5, 10]]
FEATURES = [np.random.default_rng(length).normal(size=(length, 8)) for length in (4, 0, 2)]


def gated(dx=1.0, dgain=1.0, rule="Tanh"):
    """tanh(x · gain), with its gradients multiplied as given."""

    def backward(dout, x, gain):
        inner = dout * (1 - np.tanh(x * gain) ** 2)
        return inner * gain * dx, (inner * x).sum(0) * dgain

    return nf.custom_op(
        lambda x, gain: np.tanh(x * gain), backward, lambda g, x, gain: g.node(rule, g.node("Mul", x, gain))
    )


class Gate(nf.Module):
    def __init__(self, op):
        self.op, self.gain = op, nf.Parameter(np.linspace(0.5, 1.5, 8))
        self.output = nn.Linear(8, 3, np.random.default_rng(0))

    def __call__(self, x):
        return self.output(self.op(x, self.gain))


def test_a_whole_model_with_dropout_and_relu_passes(device):
    assert 0 < check_gradients(nf.Seq2Seq(CONFIG).to(device), IDS, IDS[::-1]) < 0.01


def test_a_loss_passes():
    model = nf.LanguageModel(CONFIG)

    def loss(tokens):
        return ops.cross_entropy(model.decode(tokens), model.output, None, tokens, label_smoothing=0.1)

    assert 0 < check_gradients(loss, IDS, module=model) < 0.01


def test_a_right_backward_passes_alone_and_in_a_module():
    assert check_gradients(gated(), FEATURES, nf.Parameter(np.ones(8))) < 0.005
    assert check_gradients(Gate(gated()), FEATURES) < 0.005


def test_a_relu_on_its_corner_is_not_taken_for_a_wrong_backward():
    layer = nn.Linear(8, 3, np.random.default_rng(0))
    layer.bias.assign(-layer(nf.Run().tensor(FEATURES)).numpy()[0])
    assert check_gradients(lambda x: ops.activate(layer(x), "relu"), FEATURES, module=layer) < 0.01


def test_a_gradient_that_is_truly_zero_passes():
    shifted = nf.custom_op(lambda x, s: x + s, lambda dout, x, s: (dout, dout.sum(keepdims=True)[0]))
    norm = nn.LayerNorm(8)
    assert check_gradients(lambda x, s: norm(shifted(x, s)), FEATURES, nf.Parameter([0.3])) < 0.01


@pytest.mark.parametrize("factor", [1.05, 0.0, -1.0, np.nan, np.arange(8) != 3])
@pytest.mark.parametrize(("which", "name"), [("dx", "input 0"), ("dgain", "gain")])
def test_a_wrong_backward_is_caught_and_named(which, name, factor):
    with pytest.raises(AssertionError, match=rf"finite differences for {name} \([^,]*$"):
        check_gradients(Gate(gated(**{which: factor})), FEATURES)


def test_weights_and_gradients_are_left_as_they_were():
    module, run = Gate(gated()), nf.Training()
    run.backward(module(run.tensor(FEATURES)))
    before = [(p.numpy(), p.gradient()) for p in module.parameters().values()]
    check_gradients(module, FEATURES)
    np.testing.assert_equal([(p.numpy(), p.gradient()) for p in module.parameters().values()], before)


def test_a_check_of_nothing_is_refused():
    model = nf.LanguageModel(CONFIG)
    with pytest.raises(nf.InputError, match="no gradient to check"):
        check_gradients(lambda tokens: model(tokens), IDS)
    with pytest.raises(nf.InputError, match="a tensor or a loss, not ndarray"):
        check_gradients(lambda x: x.numpy(), FEATURES)


def test_a_right_onnx_rule_passes_and_a_wrong_one_is_caught():
    assert check_export(Gate(gated()), input_width=8) < 1e-5
    with pytest.raises(AssertionError, match="differs from the model"):
        check_export(Gate(gated(rule="Erf")), input_width=8)
