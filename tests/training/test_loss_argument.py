"""A trainer's `loss`, which takes the place of the model's own."""

import pickle

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import losses, ops
from numbaformer.ops.pool import Pooling

CONFIG = nf.Config(vocab_size=12, width=16, heads=2, ffn_width=32, encoder_layers=1)
INPUTS = [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
CASES = [
    (losses.weighted([0.5, 2.0]), {"class_weights": [0.5, 2.0]}, [0, 1, 1]),
    (losses.multi_label(), {"multi_label": True}, [[0, 1], [], [1]]),
    (losses.contrastive(Pooling()), {"sentence_pooling": Pooling()}, [losses.Match([i]) for i in range(3)]),
]


def build(attributes, mixins=()):
    kind, labels = (nf.Encoder, []) if "sentence_pooling" in attributes else (nf.Classifier, [["a", "b"]])
    return (type("Own", (*mixins, kind), {}) if mixins else kind)(CONFIG, *labels)


@pytest.mark.parametrize(("loss", "attributes", "targets"), CASES)
def test_a_loss_trains_as_the_models_attribute_does_and_leaves_the_model_alone(loss, attributes, targets):
    plain, changed = build(attributes), build(attributes)
    vars(changed).update(attributes)
    given = pickle.loads(pickle.dumps(nf.Trainer(plain, nf.AdamW(), loss=loss, label_smoothing=0.1)))
    own = nf.Trainer(changed, nf.AdamW(), label_smoothing=0.1)
    assert float(given.step(INPUTS, targets)) == float(own.step(INPUTS, targets))
    assert float(given.evaluate(INPUTS, targets)) == float(own.evaluate(INPUTS, targets))
    assert not attributes.keys() & vars(given.model).keys()


@pytest.mark.parametrize(("loss", "attributes", "targets"), CASES)
def test_a_users_own_loss_method_builds_on_a_tasks_loss(loss, attributes, targets):
    class Doubled:
        def loss(self, *arguments):
            return 2 * super().loss(*arguments)

    once, twice = (
        float(nf.Trainer(build(attributes, mixins), nf.AdamW(), loss=loss).step(INPUTS, targets))
        for mixins in ((), (Doubled,))
    )
    assert twice == 2 * once


class Spans:
    def __call__(self, model, run, inputs, targets, label_smoothing, total):
        return ops.position_cross_entropy(
            model(run.inputs(inputs)), [[0, end] for end in targets], total=total
        )

    def count_targets(self, inputs, targets):
        return 2 * len(targets)


def test_accumulation_counts_the_targets_as_the_loss_says():
    whole, parts = (
        nf.Trainer(nf.Tagger(CONFIG, ["start", "end"]), nf.AdamW(eps=1e-3), loss=Spans()) for _ in "ab"
    )
    expected = float(whole.step(INPUTS, [2, 1, 3]))
    assert float(parts.accumulate([(INPUTS[:1], [2]), (INPUTS[1:], [1, 3])])) == pytest.approx(expected)
    for name, values in whole.model.weights().items():
        np.testing.assert_allclose(parts.model.weights()[name], values, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "message"), [("mse", "must be a function"), (lambda *_: 1.0, "return a Loss")]
)
def test_what_is_no_loss_is_refused(loss, message):
    with pytest.raises(nf.InputError, match=message):
        nf.Trainer(nf.Encoder(CONFIG), nf.AdamW(), loss=loss).step(INPUTS)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ([[1]], [[2]], "must be a Match"),
        ([], [], "one or more inputs"),
        ([[1], [2]], [losses.Match([3]), losses.Match([4], cosine=-1.0)], "or none has"),
        ([[1], [2]], [losses.Match([3.5]), losses.Match([4])], "sequences of integers"),
    ],
)
def test_an_embedder_refuses_targets_that_it_would_misread(inputs, targets, message):
    trainer = nf.Trainer(nf.Encoder(CONFIG), nf.AdamW(), loss=losses.contrastive(Pooling()))
    with pytest.raises(nf.InputError, match=message):
        trainer.step(inputs, targets)
