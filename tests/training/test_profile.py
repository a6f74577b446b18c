import time

import numpy as np
import pytest

import numbaformer as nf
from bench.workloads import Workload
from numbaformer.text.demo_sentences import sentence_pairs

CONFIG = nf.Config(vocab_size=50, width=16, heads=2, ffn_width=24, encoder_layers=2, decoder_layers=3)
WORKLOAD = Workload("Seq2Seq", CONFIG, 5)


@pytest.fixture
def trainer():
    trainer = nf.Trainer(WORKLOAD.model(), nf.AdamW())
    trainer.step(*WORKLOAD.batch(np.random.default_rng(0)))
    return trainer


def test_each_ops_calls_and_arithmetic_are_counted_in_each_direction(trainer):
    inputs, targets = WORKLOAD.batch(np.random.default_rng(1))
    with nf.Profile() as profile:
        trainer.step(inputs, targets)
    trainer.step(inputs, targets)
    calls = {name: op.calls for name, op in profile.ops.items() if op.launches}
    assert calls["feed_forward", "forward"] == calls["feed_forward", "backward"] == 5
    assert calls["layer_norm", "backward"] == 13
    assert calls["adamw", "update"] == calls["cross_entropy", "forward and backward"] == 1
    diagonals = 3 * 5 * 15 * 6 * 16  # the workload halves causal attention; the profile counts its diagonal
    assert sum(op.flop for op in profile.ops.values()) == WORKLOAD.flops(inputs, targets) + diagonals


def test_time_between_kernels_has_a_row_of_its_own_and_time_outside_the_block_has_none(trainer):
    profile, start = nf.Profile(), time.perf_counter()
    for _ in range(2):
        with profile:
            trainer.step([[1, 2]], [[3, 4]])
            time.sleep(0.05)
        time.sleep(0.05)
    elapsed = 1000 * (time.perf_counter() - start)
    rows = {line[:34].strip(): line[44:54] for line in str(profile).splitlines()}
    outside, total = (float(rows[name].replace(",", "")) for name in ("outside kernels", "total"))
    assert 100 <= outside < total <= elapsed - 100


def test_a_profiled_run_prints_the_table_and_learns_the_same_weights(tmp_path, capsys):
    options = {"width": 16, "heads": 2, "layers": 1, "steps": 5, "progress": False}
    plain = nf.train("translate", sentence_pairs()[::29], out=tmp_path / "plain", **options)
    assert "GFLOP/s" not in capsys.readouterr().err
    timed = nf.train("translate", sentence_pairs()[::29], out=tmp_path / "timed", profile=True, **options)
    table = capsys.readouterr().err
    assert [line.split()[2] for line in table.splitlines() if line.startswith("adamw")] == ["4"]
    assert "measured peak in float32" in table
    np.testing.assert_equal(timed.model.weights(), plain.model.weights())


def test_a_gpu_run_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(nf.InputError, match="only the cpu can be profiled"):
        nf.train("translate", sentence_pairs(), out=tmp_path / "run", device="cuda", profile=True)
    assert not (tmp_path / "run").exists()
