"""Hyperparameters: a batch size, a learning rate, a warm-up and a dropout rate that suit the data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

FEW_ROWS = 1000  # on which fine-tuning should stay close to the base model
_TUNING_ROWS, _TUNING_TOKENS = 32, 2048  # a fine-tuning batch; more tokens take gradient accumulation
_CONTRASTED_TOKENS = 8192
_LEAN_ROWS = 8
_BATCH_BYTES, _LORA_BATCH_BYTES = 800_000_000, 250_000_000  # of activations
_FEWEST_TOKENS, _FEWEST_LORA_TOKENS = 768, 192  # fewer would not repay reading the weights
_LORA_LR = 1e-3  # up to a width of 768
_MOST_LORA_BOOST, _SHORT_RUN, _LOW_RANK = 3.0, 500, 8
_WEIGHT_DECAY = 0.01
_SAMPLED_SHARE = 3  # times the sample, which a vocabulary must be


class Preset(NamedTuple):
    """A shape, and the hyperparameters that suit it when there is plenty of data."""

    width: int
    heads: int
    ffn_width: int
    layers: int
    max_length: int
    vocab_size: int
    batch_tokens: int
    lr: float
    warmup: int
    # These learn fastest in a run of a few thousand steps.
    norm: str = "pre"
    activation: str = "gelu"
    positions: str = "rotary"
    rms_norm: bool = False
    config: Mapping[str, Any] = {}  # fields of `Config` that no option names
    decoder_layers: int | None = None  # of a translator, if not `layers`
    sampled_softmax: int = 0  # tokens that stand for the vocabulary in a step
    hold: float = 0.0
    weight_decay: float = _WEIGHT_DECAY

    def recurrent(self, heads: int, **cells: tuple[int, float]) -> dict[str, "Preset"]:
        """From each cell's units and learning rate: two recurrent layers with about as many weights."""
        shape = self._replace(heads=heads, layers=2, positions="none")
        return {
            cell: shape._replace(ffn_width=units, lr=lr, config={"recurrence": cell})
            for cell, (units, lr) in cells.items()
        }


ENCODERS = {
    "tiny": Preset(128, 4, 512, 4, 512, vocab_size=10_000, batch_tokens=2048, lr=2e-3, warmup=200),
    "small": Preset(256, 4, 1024, 4, 512, vocab_size=16_000, batch_tokens=4096, lr=1e-3, warmup=500),
    "base": Preset(768, 12, 3072, 12, 512, vocab_size=32_000, batch_tokens=8192, lr=3e-4, warmup=2000),
}
RECURRENT_ENCODERS = ENCODERS["tiny"].recurrent(1, lstm=(320, 3e-3), rnn=(640, 2e-3))


class Update(NamedTuple):
    """How many rows a batch has, and how many batches a step."""

    batch_size: int
    accumulate: int

    def in_fewer_batches(self, most_rows: int) -> "Update":
        """The same rows, with as little gradient accumulation as batches of `most_rows` allow."""
        size, count = self
        joined = max((n for n in range(1, count + 1) if count % n == 0 and n * size <= most_rows), default=1)
        return Update(size * joined, count // joined)


def batch_tokens(train: Examples, preset: Preset) -> int:
    """Little data needs steps more than it needs large batches, so an epoch gets a hundred if it can."""
    return min(preset.batch_tokens, max(256, int(train.tokens.sum()) // 100))


def from_scratch(settings: Settings, train: Examples, preset: Preset, dropout: float) -> dict[str, Any]:
    """The preset's values, scaled down for little data and short runs. `dropout` suits a short run."""
    tokens = int(train.tokens.sum())
    steps_per_epoch = train.steps_per_epoch(settings)
    steps = settings.planned_steps(steps_per_epoch)
    # Smaller batches are noisier and wider layers more sensitive; both call for a lower learning rate.
    noise = min(1.0, tokens / steps_per_epoch / preset.batch_tokens) ** 0.5
    lr = preset.lr * max(noise, 0.33) * min(1.0, preset.width / (settings.width or preset.width))
    # Dropout slows learning, and pays for that only where the model has time to memorise its data.
    lengthy = steps / steps_per_epoch > 15 if steps else settings.minutes is None or len(train) < 10_000
    # Sampling gives up a little of each step's gain, which only a large vocabulary repays.
    samples = (settings.vocab_size or 0) >= _SAMPLED_SHARE * preset.sampled_softmax
    return {
        "sampled_softmax": preset.sampled_softmax if samples else 0,
        "hold": preset.hold,
        "weight_decay": preset.weight_decay,
        "lr": float(f"{lr:.2g}"),
        "warmup": min(preset.warmup, steps // 3 if steps else max(100, 4 * steps_per_epoch)),
        "dropout": dropout + 0.1 if lengthy and len(train) < 200_000 else dropout,
    }


def tuning_epochs(rows: int) -> int:
    """For a classifier, a scorer or an embedder: 6 up to a thousand rows, and 2 from six thousand."""
    return min(6, max(2, round(6 * (1000 / rows) ** 0.5)))


def contrasted_rows(train: Examples) -> int:
    """A batch whose rows are each other's negatives must stay whole and large."""
    return min(_TUNING_ROWS, max(8, int(_CONTRASTED_TOKENS // train.tokens.mean())))


def tuning_update(train: Examples) -> Update:
    rows, accumulate = _TUNING_ROWS, 1
    while rows > 4 and rows * 20 > len(train):  # little data needs steps
        rows //= 2
    while rows > 1 and rows * train.tokens.mean() > _TUNING_TOKENS:
        rows, accumulate = rows // 2, accumulate * 2
    return Update(rows, accumulate)


def lean_update(settings: Settings, train: Examples, token_bytes: int, answers: bool) -> Update:
    """An update has 4 or 8 rows, or more on much data, in batches whose activations take little memory."""
    least = _LEAN_ROWS // 2 if settings.lora and answers and settings.epochs == 1 else _LEAN_ROWS
    rows = min(max(least, _LEAN_ROWS * (len(train) // 2000)), _TUNING_ROWS, max(2, len(train) // 20))
    if settings.lora:
        tokens = max(_FEWEST_LORA_TOKENS, _LORA_BATCH_BYTES // token_bytes)
    else:
        tokens = max(_FEWEST_TOKENS, _BATCH_BYTES // token_bytes)
    own_tokens = train.tokens.mean() - train.shared  # of a row, beside any that all rows share
    size = min(rows, max(1, round(tokens / own_tokens)))
    return Update(size, round(rows / size))


def _lora_boost(rank: int, steps: int, steps_per_epoch: int) -> float:
    """B starts at 0, so one short pass at a low rank leaves much unlearned, unless its rate is higher.

    More passes at that rate would memorise the data.
    """
    epochs, length = max(1.0, steps / steps_per_epoch), max(1.0, steps / _SHORT_RUN)
    return max(1.0, _MOST_LORA_BOOST / epochs / math.sqrt(length * max(1.0, rank / _LOW_RANK)))


def fine_tuning(settings: Settings, train: Examples, width: int, lr: float, answers: bool) -> dict[str, Any]:
    """`lr` suits a base model of width 384."""
    steps_per_epoch = train.steps_per_epoch(settings)
    steps = settings.planned_steps(steps_per_epoch)
    lr = _LORA_LR * min(1.0, 768 / width) if settings.lora else lr * min(5.0, (384 / width) ** 1.5)
    if settings.lora and answers and steps:  # on labels or on running text, it would overfit
        lr *= _lora_boost(settings.lora, steps, steps_per_epoch)
    return {
        "lr": float(f"{lr:.2g}"),
        "sampled_softmax": 0,
        "hold": 0.0,
        "weight_decay": _WEIGHT_DECAY,
        "warmup": steps // 10 if steps else min(200, max(10, steps_per_epoch // 2)),
        "patience": None if steps or settings.minutes else 2,
    }
