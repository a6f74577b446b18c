import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer.core.candidates import Candidates
from numbaformer.training.settings import read_toml
from tests.tasks.test_chat import CHATS, base
from tests.training.test_fit import history, interrupt_at, train


def test_the_corrected_sum_over_the_candidates_is_unbiased_and_holds_every_target():
    rng, targets = np.random.default_rng(0), np.array([3, 3, 150, 199])
    weights, values = 1 / np.arange(1, 201) ** 0.75, rng.random(200)
    draws = [Candidates.draw(weights, 40, targets, rng) for _ in range(3000)]
    assert all(len(ids) == 40 and np.isin(targets, ids).all() for ids, _ in draws)
    sums = [(values[ids] / probabilities).sum() for ids, probabilities in draws]
    assert np.mean(sums) == pytest.approx(values.sum(), rel=0.01)
    assert Candidates.draw(weights, 200, targets, rng) is None


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(90, 300), st.sampled_from([0.0, 0.1]))
def test_the_loss_and_its_gradient_are_the_references_over_the_candidates(rows, width, classes, smoothing):
    rng, run = np.random.default_rng(rows), nf.Training()
    table, weight = (nf.Parameter(rng.normal(size=(count, width)) / 3) for count in (rows, classes))
    targets = rng.integers(classes, size=rows)
    ids, probabilities = drawn = Candidates.draw(rng.random(classes), 30, targets, rng)
    x = nf.ops.embed(run.tokens([range(rows)]), table)
    loss = nf.ops.sampled_cross_entropy(x, weight, run.tokens([targets]), drawn, label_smoothing=smoothing)
    loss.backward()
    logits, backward = nf.reference.linear(table.numpy(), weight.numpy()[ids], -np.log(probabilities))
    wanted = (1 - smoothing) * (ids == targets[:, None]) + smoothing / len(ids)
    log_probs, gradient = nf.reference.log_softmax(logits), np.zeros(weight.shape)
    dx, gradient[ids], _ = backward((np.exp(log_probs) - wanted) / rows)
    assert float(loss) == pytest.approx(-(wanted * log_probs).sum() / rows, rel=1e-5)
    np.testing.assert_allclose(table.gradient(), dx, atol=1e-5)
    np.testing.assert_allclose(weight.gradient(), gradient, atol=1e-5)


@pytest.mark.parametrize("ids", [[0, 2], [1, 9], [1, 1], [-1, 1]])
def test_candidates_that_lack_a_target_or_are_no_rows_are_refused(ids):
    run, weight = nf.Training(), nf.Parameter(np.ones((5, 4)))
    x, drawn = run.tensor([np.ones((1, 4))]), Candidates(np.array(ids), np.ones(2))
    with pytest.raises(nf.InputError, match="candidate"):
        nf.ops.sampled_cross_entropy(x, weight, run.tokens([[1]]), drawn)


def test_a_sampled_run_learns_is_validated_on_the_whole_vocabulary_and_resumes_exactly(tmp_path, monkeypatch):
    options = {"steps": 200, "save_every": 7, "resume": True, "lr": 0.01}
    train(tmp_path / "exact", **options)
    train(tmp_path / "whole", sampled_softmax=100, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        interrupt_at(patch, 17)
        train(tmp_path / "broken", sampled_softmax=100, **options)
    train(tmp_path / "broken", **options)
    exact, whole, broken = (history(tmp_path / name) for name in ("exact", "whole", "broken"))
    assert whole == broken != exact
    assert whole[-1]["valid_loss"] == pytest.approx(exact[-1]["valid_loss"], abs=0.1)


def test_by_default_only_a_large_vocabulary_is_sampled_and_the_decoder_is_shallow(tmp_path):
    words = [chr(0x4E00 + i) * 2 for i in range(3200)]
    for name, count, sampled in (("few", 50, 0), ("many", 3200, 1024)):
        pairs = [(word, word[0]) for word in words[:count]]
        config = nf.train("translate", pairs, out=tmp_path / name, steps=1, progress=False).model.config
        assert read_toml(tmp_path / name / "run.toml")["sampled_softmax"] == sampled
        assert config.decoder_layers < config.encoder_layers


@pytest.mark.parametrize("option", ["sampled_softmax", "decoder_layers"])
def test_a_task_that_has_no_use_for_an_option_refuses_it(option, tmp_path):
    with pytest.raises(nf.InputError, match=f"{option} does not apply"):
        nf.train("classify", [("a", "x"), ("b", "y")], out=tmp_path, **{option: 2})


def test_a_chat_learns_its_answers_from_a_sample_of_the_vocabulary(tmp_path):
    base(tmp_path / "base")
    rows = [{"messages": each} for each in CHATS]
    options = {"from_": tmp_path / "base", "steps": 30, "lr": 1e-2, "progress": False}
    nf.train("chat", rows * 8, out=tmp_path / "run", sampled_softmax=40, **options)
    losses = [record["loss"] for record in history(tmp_path / "run")]
    assert losses[-1] < losses[0] / 2
