"""Encoders that read `[length, features]` floats in place of ids, from training to an export."""

from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.export.runner import open_engine
from numbaformer.inference.engine import NativeEngine
from numbaformer.training.examples import Examples

CONFIG = nf.Config(input_width=3, width=16, heads=2, ffn_width=32, encoder_layers=1, max_length=80)
LABELS = ["falling", "rising"]


def ramps(count, seed=0):
    """Only the order of its rows tells a sequence's label."""
    random = np.random.default_rng(seed)
    labels, lengths = random.integers(2, size=count), random.integers(4, 9, count)
    slopes = [
        np.linspace(-1, 1, n)[:, None] * (2 * label - 1) for n, label in zip(lengths, labels, strict=True)
    ]
    return [slope + random.normal(0, 0.1, (len(slope), 3)) for slope in slopes], labels


@pytest.fixture(scope="module")
def trained():
    trainer = nf.Trainer(nf.Classifier(CONFIG, LABELS), nf.AdamW(lr=1e-2))
    for step in range(60):
        trainer.step(*ramps(16, step))
    return trainer.model


@pytest.fixture(scope="module")
def engines(trained, tmp_path_factory):
    return NativeEngine(trained), open_engine(
        nf.export.to_onnx(trained, tmp_path_factory.mktemp("rows")).folder
    )


def test_a_classifier_learns_the_order_of_rows_and_its_exports_agree(trained, engines, tmp_path):
    inputs, labels = ramps(40, seed=99)
    inputs += [np.zeros((0, 3)), [], [[1, 2, 3]]]
    native, exported = (engine.logits(inputs) for engine in engines)
    np.testing.assert_allclose(exported, native, atol=1e-4)
    int8 = open_engine(nf.export.to_onnx(trained, tmp_path, int8=True).folder)
    for logits in (native, int8.logits(inputs), NativeEngine(trained, "int8").logits(inputs)):
        assert logits[:40].argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary"])
def test_every_encoder_has_the_right_gradients_and_graph(positions):
    config, inputs = replace(CONFIG, positions=positions, activation="gelu"), ramps(2)[0]
    tags = [[1] * len(rows) for rows in inputs]
    for model, targets in [(nf.Scorer(config), [0.5, -1.0]), (nf.Tagger(config, LABELS), tags)]:
        nf.testing.check_export(model)
        assert np.isfinite(float(nf.Trainer(model, nf.AdamW()).step(inputs, targets)))
    nf.testing.check_gradients(nf.Encoder(config).embedding, inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([[[0, 0, 0]], [[0, 0, 0], [0, np.nan, 0]]], "row 1 of sequence 1 of .* holds nan"),
        ([np.full((1, 3), 1e300)], "1e[+]300, which is not a finite float32"),
        ([np.ones((2, 3)), np.ones((2, 4))], "sequence 1 of .* has 4 features, not 3"),
        ([np.ones((2, 4))], "rows of 3 floats, not rows of 4"),
        ([np.ones((2, 0))], "at least one feature"),
        ([np.ones((2, 3, 1))], r"\[length, features\] numbers"),
        ([[[1, 2, 3], [4]]], "differ in length"),
        ([[["a", "b", "c"]]], "numbers, not <U1"),
        ([[1, 2, 3]], "not token ids|numbers, not int64"),
        ([np.ones((81, 3))], "81 positions, but max_length is 80"),
    ],
)
def test_bad_rows_are_refused(engines, inputs, message):
    for engine in engines:
        with pytest.raises(nf.InputError, match=message):
            engine.logits(inputs)


def test_a_model_of_tokens_refuses_rows():
    with pytest.raises(nf.InputError, match="reads token ids"):
        NativeEngine(nf.Encoder(replace(CONFIG, input_width=None, vocab_size=9))).embeddings(ramps(1)[0])
    for kind in (nf.LanguageModel, nf.Seq2Seq, nf.MaskedLanguageModel):
        with pytest.raises(nf.InputError, match="takes no input_width"):
            kind(CONFIG)


def test_a_digest_sees_every_float():
    def digest(inputs, targets):
        return Examples(inputs, targets, np.ones(1), np.ones(1)).digest()

    rows, score = np.full((2, 3), 0.25), np.float32([0.5])
    assert len({digest([rows], score), digest([rows + 0.01], score), digest([rows], score + 0.01)}) == 3
    assert digest([[7]], score) == digest([[7]], [0.5]) == digest([[7]], [score.view(np.int32)])


def test_a_graph_ignores_whatever_pads_its_rows(engines):
    native, exported = engines
    rows = np.float32([[[1, 2, 3], [np.nan, np.inf, 0]]])
    (logits,) = exported.session.run({"inputs_embeds": rows, "attention_mask": np.array([[1, 0]])})
    np.testing.assert_allclose(logits, native.logits(rows[:, :1]), atol=1e-4)
