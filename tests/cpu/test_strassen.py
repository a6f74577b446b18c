"""Where Strassen's method is used, and how far one row's rounding reaches."""

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import Epilogue
from numbaformer.models.engine import NativeEngine
from numbaformer.testing.trial import FLOAT32_BOUND

CONFIG = nf.Config(vocab_size=50, width=256, heads=4, ffn_width=512, encoder_layers=1, decoder_layers=1)
TEXTS = np.random.default_rng(0).integers(0, 50, (5, 40)).tolist()


def product(x, weight):
    backend = get_backend().for_encoders
    out = backend.empty((len(x), weight.shape[0]))
    backend.linear(backend.upload(x), weight, None, out, Epilogue())
    return out


def is_halved(holder):
    weights = holder.parameters().values() if isinstance(holder, nf.Module) else [holder]
    return any("cpu strassen" in each.forms for each in weights)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "halved"),
    [
        (144, 256, 128, True),
        (144, 768, 3072, True),
        (143, 256, 128, False),
        (144, 128, 128, False),
        (144, 256, 192, False),
        (144, 1024, 3072, False),
    ],
)
def test_only_the_stated_shapes_are_halved(rows, inputs, outputs, halved):
    weight = nf.Parameter(np.ones((outputs, inputs)))
    assert (product(np.ones((rows, inputs)), weight) == inputs).all()
    assert is_halved(weight) == halved


@pytest.mark.parametrize("size", [1e4, np.nan])
def test_a_wild_row_disturbs_only_one_other_and_by_its_own_rounding(size):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(200, 384)), nf.Parameter(rng.normal(size=(128, 384)))
    calm = product(x, weight)
    x[50] *= size
    moved = abs(product(x, weight) - calm)
    others = [row for row in range(len(x)) if row != 50 and moved[row].any()]
    assert len(others) == 1
    assert abs(others[0] - 50) <= 6
    assert not (moved[others] > FLOAT32_BOUND * abs(x[50]) @ abs(weight.numpy()).T).any()


def test_an_encoders_predictions_are_halved_and_agree_with_a_plain_run():
    model = nf.Classifier(CONFIG, ["no", "yes"])
    expected = model(nf.Run().tokens(TEXTS)).numpy()
    model(nf.Training().tokens(TEXTS))
    assert not is_halved(model)
    np.testing.assert_allclose(NativeEngine(model).logits(TEXTS), expected, atol=1e-5)
    assert is_halved(model)


def test_no_bit_of_a_language_models_scores_depends_on_a_later_token():
    engine = NativeEngine(nf.LanguageModel(CONFIG))
    changed = [*TEXTS[:-1], [*TEXTS[-1][:30], *TEXTS[0][30:]]]
    np.testing.assert_array_equal(engine.logits(changed)[:-10], engine.logits(TEXTS)[:-10])
