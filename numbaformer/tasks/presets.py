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
PRESETS = {"translate": TRANSLATE, "lm": LM, "classify": ENCODER, "tag": ENCODER, "mlm": ENCODER}
