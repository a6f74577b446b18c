"""The shape of a Transformer, or of a recurrent network to set beside it."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from numbaformer.errors import InputError

_LEAST = {
    "vocab_size": 1,
    "width": 1,
    "heads": 1,
    "ffn_width": 1,
    "encoder_layers": 0,
    "decoder_layers": 0,
    "max_length": 1,
    "key_heads": 1,
    "window": 1,
    "segments": 0,
}
_MOST = {"encoder_layers": 1000, "decoder_layers": 1000, "max_length": 1 << 20, "segments": 1000}
_FLAGS = "tie_embeddings", "rms_norm", "bias", "scale_embeddings", "embedding_norm", "drop_attention_output"
_RATES = (
    "dropout",
    "attention_dropout",
    "embedding_dropout",
    "pooler_dropout",
    "classifier_dropout",
    "tagger_dropout",
)
_CHOICES = {
    "activation": ("relu", "gelu", "gelu_tanh", "swiglu"),
    "norm": ("post", "pre"),
    "positions": ("sinusoidal", "learned", "rotary", "none"),
    "recurrence": (None, "lstm", "rnn"),
    "pooling": ("mean", "first", "last"),
    "pooler": (None, "tanh", "relu"),
    **dict.fromkeys(_FLAGS, (True, False)),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the base model of "Attention Is All You Need" (2017)."""

    vocab_size: int
    width: int = 512
    heads: int = 8
    ffn_width: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1  # on the embeddings and on each sub-layer's output
    activation: str = "relu"
    max_length: int = 1024
    norm: str = "post"  # after each residual sum, or "pre": on each sub-layer's input
    positions: str = ""  # by default "sinusoidal", or "none" with recurrence
    attention_dropout: float = 0.0
    key_heads: int | None = None  # fewer than `heads` makes groups of heads share their keys and values
    window: int | None = None  # self-attention sees tokens fewer than this many places away
    tie_embeddings: bool = True  # the embedding table is the output projection too
    rms_norm: bool = False  # RMSNorm in place of LayerNorm
    norm_eps: float = 1e-5
    rotary_base: float = 10000.0
    bias: bool = True  # in the blocks' linear layers
    drop_attention_output: bool = True  # whether `dropout` applies there too
    recurrence: str | None = None  # "lstm" or "rnn": layers of `ffn_width` units replace the blocks

    scale_embeddings: bool = True  # by the square root of the width
    segments: int = 0  # rows of a table that tells a pair's two texts apart
    embedding_norm: bool = False
    embedding_dropout: float | None = None  # in place of `dropout`

    pooling: str = "mean"  # how a classifier sums up a sequence
    pooler: str | None = None  # the activation of a hidden layer after that, if there is one
    pooler_dropout: float = 0.0  # before that layer
    classifier_dropout: float = 0.0  # before a classifier's last layer
    tagger_dropout: float = 0.0  # before a tagger's

    def __post_init__(self) -> None:
        if self.positions == "":
            object.__setattr__(self, "positions", "none" if self.recurrence else "sinusoidal")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is None and name in ("key_heads", "window"):
                continue
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
            if int(value) > _MOST.get(name, math.inf):
                raise InputError(f"{name} must be at most {_MOST[name]:,}, not {value:,}")
            object.__setattr__(self, name, int(value))
        for name in ("norm_eps", "rotary_base"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) < math.inf:
                raise InputError(f"{name} must be a number above 0, not {value!r}")
        for name in _RATES:
            if (value := getattr(self, name)) is None and name == "embedding_dropout":
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {value!r}")
            object.__setattr__(self, name, float(value))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        if self.recurrence and self.positions != "none":
            raise InputError(
                f"an {self.recurrence} reads in order, so it takes no {self.positions} positions"
            )
        if self.positions == "none" and not self.recurrence:
            raise InputError("a Transformer needs positions: sinusoidal, learned or rotary")
        if self.recurrence and self.window:
            raise InputError(f"an {self.recurrence} has no self-attention for a window to limit")
        if self.width % self.heads:
            raise InputError(f"width {self.width} is not divisible by {self.heads} heads")
        if self.key_heads and self.heads % self.key_heads:
            raise InputError(f"{self.heads} heads are not divisible by {self.key_heads} key_heads")
        if self.positions == "rotary" and self.head_size % 2:
            raise InputError(f"rotary positions need heads of an even size, not {self.head_size}")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def key_width(self) -> int:
        return self.head_size * (self.key_heads or self.heads)
