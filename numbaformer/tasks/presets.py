"""The presets of each task."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """A shape, and the recipe that suits it when there is plenty of data."""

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
    config: Mapping[str, Any] = {}  # fields of `Config` that no setting names


ENCODER = {
    "tiny": Preset(128, 4, 512, 4, 512, vocab_size=10_000, batch_tokens=2048, lr=2e-3, warmup=200),
    "small": Preset(256, 4, 1024, 4, 512, vocab_size=16_000, batch_tokens=4096, lr=1e-3, warmup=500),
    "base": Preset(768, 12, 3072, 12, 512, vocab_size=32_000, batch_tokens=8192, lr=3e-4, warmup=2000),
}
# Pre-norm learns faster in a run of a few thousand steps. `base` stays as the paper has it.
TRANSLATE = {
    "tiny": Preset(128, 4, 256, 4, 1024, 10_000, 1024, 3e-3, 400, "pre", "relu", "sinusoidal"),
    "small": Preset(256, 4, 1024, 4, 1024, 16_000, 2048, 1e-3, 800, "pre", "relu", "sinusoidal"),
    "base": Preset(512, 8, 2048, 6, 1024, 32_000, 4096, 5e-4, 4000, "post", "relu", "sinusoidal"),
}
LM = {
    "tiny": Preset(128, 4, 512, 4, 64, vocab_size=4_000, batch_tokens=1024, lr=3e-3, warmup=100),
    "small": Preset(384, 6, 1536, 6, 256, vocab_size=8_000, batch_tokens=4096, lr=1e-3, warmup=200),
    "base": Preset(768, 12, 3072, 12, 1024, vocab_size=32_000, batch_tokens=8192, lr=5e-4, warmup=2000),
}


def _recurrent(tiny: Preset, heads: int, **cells: tuple[int, float]) -> dict[str, Preset]:
    """From each cell's units and rate: two recurrent layers with about as many weights as `tiny`."""
    shape = tiny._replace(heads=heads, layers=2, positions="none")
    return {
        cell: shape._replace(ffn_width=units, lr=lr, config={"recurrence": cell})
        for cell, (units, lr) in cells.items()
    }


_READERS = ENCODER | _recurrent(ENCODER["tiny"], 1, lstm=(320, 3e-3), rnn=(640, 2e-3))
PRESETS = {
    "translate": TRANSLATE | _recurrent(TRANSLATE["tiny"], 4, lstm=(224, 6e-3), rnn=(448, 3e-3)),
    "lm": LM | _recurrent(LM["tiny"], 1, lstm=(256, 6e-3), rnn=(512, 3e-3)),
    "classify": _READERS,
    "tag": _READERS,
    "mlm": ENCODER,
}
