import json
from types import SimpleNamespace

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.training.fit import Fit
from numbaformer.training.settings import Settings, read_toml

PAIRS = sentence_pairs()[::29]
SMALL = {"width": 16, "heads": 2, "ffn_width": 32, "layers": 1, "batch_size": 10, "progress": False}


def train(out, pairs=PAIRS, **options):
    return nf.train("translate", pairs, out=out, **{**SMALL, **options})


def history(folder, name="history.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text(encoding="utf-8").splitlines()]


def interrupt_at(monkeypatch, step):
    accumulate = nf.Trainer.accumulate

    def interrupted(self, *arguments):
        if self.optimiser.steps == step:
            raise KeyboardInterrupt
        return accumulate(self, *arguments)

    monkeypatch.setattr(nf.Trainer, "accumulate", interrupted)


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 10), (3, 4)])
def test_an_epoch_meets_every_pair_once(tmp_path, accumulate, steps):
    pipe = train(tmp_path, valid=PAIRS[:5], epochs=2, accumulate=accumulate)
    records = history(tmp_path)
    assert [record["step"] for record in records] == list(range(1, 2 * steps + 1))
    tokens = sum(len(pipe.tokenizer.encode(target)) for _, target in PAIRS)
    assert [sum(r["tokens"] for r in records if r["epoch"] == epoch) for epoch in (1, 2)] == [tokens] * 2


def test_a_budget_of_minutes_ends_with_the_rate_near_zero(tmp_path):
    train(tmp_path / "compiled", steps=1)
    train(tmp_path, minutes=0.02)
    rates = [record["lr"] for record in history(tmp_path)]
    assert rates[0] < max(rates) / 2 > rates[-1]
    assert "valid_loss" in history(tmp_path)[-1]


def test_the_rate_warms_up_holds_and_falls(tmp_path):
    train(tmp_path, steps=9, warmup=2, hold=0.6, lr=0.01)
    assert [100 * each["lr"] for each in history(tmp_path)] == pytest.approx(
        [0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    )


def tick(monkeypatch, seconds):
    """Each step takes this long by the run's clock."""
    accumulate, now = nf.Trainer.accumulate, [1.0]

    def timed(self, *arguments):
        now[0] += seconds(self.optimiser.steps)
        return accumulate(self, *arguments)

    monkeypatch.setattr(nf.Trainer, "accumulate", timed)
    monkeypatch.setattr("numbaformer.training.fit.time", SimpleNamespace(monotonic=lambda: now[0]))


@pytest.mark.parametrize("later", [1, 3])
def test_minutes_are_kept_even_if_the_machine_slows_down(tmp_path, monkeypatch, later):
    tick(monkeypatch, lambda step: 1 if step < 30 else later)
    train(tmp_path, minutes=1)
    assert 55 < history(tmp_path, "times.jsonl")[-1]["seconds"] < 70
    assert history(tmp_path)[-1]["lr"] < max(record["lr"] for record in history(tmp_path)) / 10


def test_a_run_in_minutes_resumes_exactly_from_its_recorded_schedule_at_any_pace(tmp_path, monkeypatch):
    options = {"minutes": 1, "save_every": 5, "resume": True}
    with monkeypatch.context() as patch:
        tick(patch, lambda _: 1)
        train(tmp_path / "whole", **options)
        interrupt_at(patch, 27)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", **options)
    tick(monkeypatch, lambda _: 5)
    train(tmp_path / "broken", **options)
    for name in ("model.safetensors", "history.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_without_a_budget_training_stops_on_a_plateau_and_keeps_the_best_model(tmp_path):
    unrelated = [("Qq zz.", "xjxj kvkv")]
    pipe = train(tmp_path, valid=unrelated, patience=2, warmup=1, lr=1e-2)
    losses = [record["valid_loss"] for record in history(tmp_path) if "valid_loss" in record]
    assert np.argmin(losses) == len(losses) - 3
    encode = pipe.tokenizer.encode
    batch = [encode(unrelated[0][0])], [[pipe.tokenizer.start_id, *encode(unrelated[0][1])]]
    for model in (pipe.model, nf.load(tmp_path).model):
        assert float(model.loss(nf.Run(), *batch)) == pytest.approx(min(losses), rel=1e-5)


def test_a_resumed_run_is_bit_equal_to_an_unbroken_one(tmp_path, monkeypatch):
    options = {"steps": 25, "dropout": 0.3, "save_every": 7, "accumulate": 2, "resume": True}
    train(tmp_path / "whole", **options)
    for step in (10, 23):
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            patch.setattr("numbaformer.training.fit._SECONDS_BETWEEN_READS", 0)
            with pytest.raises(KeyboardInterrupt):
                train(tmp_path / "broken", **options)
        assert len(history(tmp_path / "broken")) == step
    train(tmp_path / "broken", **options)
    for name in ("model.safetensors", "history.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_the_times_go_on_from_the_checkpoint_past_lost_steps_and_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr("numbaformer.training.fit._SECONDS_BETWEEN_READS", -1)
    for step, torn in ((3, '{"step": 4, "sec'), (8, "")):
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            with pytest.raises(KeyboardInterrupt):
                train(tmp_path, steps=10, save_every=3, resume=True)
        with (tmp_path / "times.jsonl").open("a") as file:
            file.write(torn)
    train(tmp_path, resume=True)
    times = history(tmp_path, "times.jsonl")
    assert [record["step"] for record in times] == list(range(1, 11))
    seconds = [record["seconds"] for record in times]
    assert seconds == sorted(seconds)
    assert seconds[-1] > 0


def test_resuming_may_extend_the_budget_but_not_change_the_data_or_the_hyperparameters(tmp_path):
    train(tmp_path, steps=3)
    with pytest.raises(nf.InputError, match="other data"):
        train(tmp_path, PAIRS[1:], resume=True)
    with pytest.raises(nf.InputError, match="has seed = 0"):
        train(tmp_path, resume=True, seed=1)
    train(tmp_path, resume=True, epochs=1)
    assert len(history(tmp_path)) == 10


def test_a_run_that_stops_before_saving_anything_does_not_block_the_next(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, steps=5)
    train(tmp_path, steps=3)
    assert len(history(tmp_path)) == 3


def test_a_diverging_run_stops_and_names_the_rate(tmp_path):
    with pytest.raises(nf.InputError, match="--lr"):
        train(tmp_path, steps=30, lr=1e30)
    assert not (tmp_path / "model.safetensors").exists()


def test_losses_are_read_together_and_not_after_each_step(tmp_path, monkeypatch):
    reads, record = [], Fit._record
    monkeypatch.setattr("numbaformer.training.fit._SECONDS_BETWEEN_READS", 3600)
    monkeypatch.setattr(Fit, "_record", lambda fit, *rest: reads.append(fit.state.step) or record(fit, *rest))
    train(tmp_path, steps=25)
    assert reads == [20, 25]


def test_run_toml_repeats_the_run_and_options_override_it(tmp_path):
    table = tmp_path / "句 子.tsv"
    table.write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS), encoding="utf-8")
    train(tmp_path / "first", table, steps=4, seed=3)
    nf.train("translate", out=tmp_path / "again", config=tmp_path / "first" / "run.toml")
    assert history(tmp_path / "again") == history(tmp_path / "first")
    nf.train("translate", out=tmp_path / "longer", config=tmp_path / "first" / "run.toml", epochs=1)
    saved = read_toml(tmp_path / "longer" / "run.toml")
    assert (saved["epochs"], saved["seed"], "steps" in saved) == (1, 3, False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epoch": 3}, "did you mean epochs"),
        ({"epochs": 1, "minutes": 2}, "one of epochs and minutes"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"lr": "fast"}, "lr must be a number"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_a_bad_setting_is_named(options, cause):
    with pytest.raises(nf.InputError, match=cause):
        Settings().updated(options)
