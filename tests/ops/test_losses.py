import numpy as np
import pytest

import numbaformer as nf
from numbaformer import ops

CONFIG = nf.Config(vocab_size=20, width=16, heads=2, ffn_width=24, decoder_layers=1, dropout=0.0)
IDS = [[1, 2, 3, 4], [5, 6]]


def two_losses(model, run):
    tokens = run.tokens(IDS)
    hidden = model.decode(tokens)
    return ops.cross_entropy(hidden, model.output, None, tokens), ops.mean(hidden * hidden[..., :1])


def gradients(combine):
    model = nf.LanguageModel(CONFIG)
    combine(model)
    return np.concatenate([each.gradient().ravel() for each in model.parameters().values()])


def test_losses_add_and_so_do_their_gradients():
    first, second = (
        gradients(lambda model, i=i: two_losses(model, nf.Training())[i].backward()) for i in (0, 1)
    )

    def together(model):
        a, b = two_losses(model, nf.Training())
        values, loss = (float(a), float(b)), sum([a, a]) - (1 - 0.1 * b) / 2
        loss.backward()
        assert float(loss) == pytest.approx(2 * values[0] - 0.5 + 0.05 * values[1])

    np.testing.assert_allclose(gradients(together), 2 * first + 0.05 * second, atol=1e-6)


def test_a_second_backward_pass_through_the_same_layers_raises():
    model, run = nf.LanguageModel(CONFIG), nf.Training()
    first, second = two_losses(model, run)
    first.backward()
    with pytest.raises(nf.InputError, match="go backward once"):
        first.backward()
    with pytest.raises(nf.InputError, match="add the losses"):
        second.backward()
    run = nf.Training()
    hidden = model.decode(run.tokens(IDS))
    run.backward(hidden)
    with pytest.raises(nf.InputError, match="add the losses"):
        run.backward(hidden)


def test_separate_passes_of_one_run_each_have_their_backward_pass():
    def in_turn(model):
        run = nf.Training()
        for loss in [model.loss(run, IDS), model.loss(run, IDS)]:
            loss.backward()

    once = gradients(lambda model: model.loss(nf.Training(), IDS).backward())
    np.testing.assert_allclose(gradients(in_turn), 2 * once, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "class_weights": np.linspace(0, 2, 20)}])
def test_the_loss_of_given_logits_is_that_of_their_projection(options):
    values = []

    def either(model, projected):
        tokens = nf.Training().tokens(IDS)
        x, weight = (model(tokens), None) if projected else (model.decode(tokens), model.output)
        loss = ops.cross_entropy(x, weight, None, tokens, **options)
        values.append(float(loss))
        loss.backward()

    found, expected = (gradients(lambda model, each=each: either(model, each)) for each in (True, False))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert values[0] == pytest.approx(values[1])
