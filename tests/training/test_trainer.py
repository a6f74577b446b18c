from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbaformer as nf

CONFIG = nf.Config(
    vocab_size=20,
    width=16,
    heads=2,
    ffn_width=24,
    encoder_layers=1,
    decoder_layers=1,
    dropout=0.2,
    attention_dropout=0.1,
    max_length=16,
)


def new_trainer(**options):
    return nf.Trainer(nf.Seq2Seq(CONFIG), nf.AdamW(lr=0.01, eps=1e-4), label_smoothing=0.1, **options)


def batch(seed, rows=32):
    rng = np.random.default_rng(seed)
    return [[rng.integers(20, size=n).tolist() for n in rng.integers(2, 16, rows)] for _ in range(2)]


def flat(trainer):
    return np.concatenate([values.ravel() for values in trainer.model.weights().values()])


def test_accumulated_batches_of_one_give_the_whole_batchs_update_dropout_included():
    whole, parts, (inputs, targets) = new_trainer(), new_trainer(), batch(0)
    loss = float(
        parts.accumulate([([source], [target]) for source, target in zip(inputs, targets, strict=True)])
    )
    assert loss == pytest.approx(float(whole.step(inputs, targets)), rel=1e-6)
    np.testing.assert_allclose(flat(parts), flat(whole), atol=1e-5)


def test_a_resumed_trainer_is_bit_equal_to_the_unbroken_one():
    unbroken, resumed = new_trainer(), new_trainer()
    unbroken.step(*batch(0))
    resumed.load_state(unbroken.state())
    for trainer in (unbroken, resumed):
        trainer.step(*batch(1))
    np.testing.assert_array_equal(flat(resumed), flat(unbroken))


def test_dropout_changes_with_the_step_and_the_seed_and_is_off_in_evaluation():
    model = nf.Seq2Seq(CONFIG)
    runs = [nf.Training(), nf.Training(), nf.Training(step=1), nf.Training(seed=1), nf.Run()]
    losses = [float(model.loss(run, *batch(0))) for run in runs]
    assert losses[0] == losses[1]
    assert len(set(losses)) == 4
    assert float(nf.Trainer(model, nf.AdamW()).evaluate(*batch(0))) == losses[-1]


def test_dropout_drops_its_share_with_no_pattern_between_rows_positions_or_calls():
    run = nf.Training()
    ones = run.tensor([np.ones((64, 64))] * 64)
    masks = np.stack([nf.ops.dropout(ones, 0.3).numpy().reshape(64, 64, 64) == 0 for _ in range(4)])
    assert masks.mean() == pytest.approx(0.3, abs=0.003)
    for axis in range(4):
        assert (masks & np.roll(masks, 1, axis)).mean() == pytest.approx(0.09, abs=0.003)


def test_lists_and_arrays_give_the_same_step():
    inputs, targets = batch(0)
    arrays = [[np.array(row, np.int16) for row in side] for side in (inputs, targets)]
    assert float(new_trainer().step(*arrays)) == float(new_trainer().step(inputs, targets))


def test_threads_may_train_their_own_models_and_write_with_a_shared_one():
    def work(shared):
        (trainer := new_trainer()).step(*batch(0))
        return flat(trainer), nf.generate(shared, [[1]] * 4, batch(1, 4)[0], max_new_tokens=5, beams=2)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, [nf.Seq2Seq(CONFIG)] * 4))
    np.testing.assert_equal(found, [work(nf.Seq2Seq(CONFIG))] * 4)


def test_a_frozen_parameter_stays_as_it_is():
    trainer = new_trainer()
    trainer.step(*batch(0))
    trainer.model.embedding.table.trainable = False
    before = trainer.model.weights()
    trainer.step(*batch(1))
    unchanged = [
        name for name, values in trainer.model.weights().items() if np.array_equal(values, before[name])
    ]
    assert unchanged == ["embedding.table"]


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (
            [[1], [2, 20]],
            [[1, 2], [1, 2]],
            r"token id 20 \(sequence 1, position 1\) is outside the vocabulary",
        ),
        ([[-1]], [[1, 2]], "token id -1"),
        ([[2**32 + 1]], [[1, 2]], "token id 4294967297"),
        ([[1]], [[1, 20]], "target 20"),
        ([[1], [1] * 17], [[1, 2]] * 2, "sequence 1 has 17 positions, but max_length is 16"),
        ([[1.5]], [[1, 2]], "inputs must be a list of sequences of integers"),
        ([np.array([1.0])], [[1, 2]], "holds float64 values"),
        ([1, 2], [[1, 2]], "inputs must be a list of sequences"),
        (["text"], [[1, 2]], "inputs must be a list of sequences"),
        ([[1]], [[1, 2]] * 2, "1 inputs need as many targets, not 2"),
        ([[1]], None, "targets must be a list"),
        ([], [], "no sequences"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(inputs, targets, message):
    trainer, untouched = new_trainer(), new_trainer()
    with pytest.raises(nf.InputError, match=message):
        trainer.accumulate([batch(1), (inputs, targets)] if inputs else [(inputs, targets)])
    for each in (trainer, untouched):
        each.step(*batch(0))
    np.testing.assert_array_equal(flat(trainer), flat(untouched))


def test_schedules_warm_up_and_then_decay():
    linear, cosine = nf.schedules.linear_decay(2, 5), nf.schedules.cosine_decay(2, 5, floor=0.1)
    assert [linear(step) for step in range(1, 8)] == [0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert [cosine(step) for step in (2, 4, 6)] == pytest.approx([1, 0.55, 0.1])
    paper = nf.schedules.inverse_square_root(4000)
    for step in (1, 4000, 100_000):
        assert (512 * 4000) ** -0.5 * paper(step) == pytest.approx(
            512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        )
