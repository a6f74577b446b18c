"""The shape of a Transformer."""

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
}
_CHOICES = {
    "activation": ("relu", "gelu", "gelu_tanh"),
    "norm": ("post", "pre"),
    "positions": ("sinusoidal", "learned"),
    "pooling": ("mean", "first", "last"),
    "tie_embeddings": (True, False),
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
    positions: str = "sinusoidal"
    attention_dropout: float = 0.0
    key_heads: int | None = None  # fewer than `heads` makes groups of heads share their keys and values
    window: int | None = None  # self-attention sees tokens fewer than this many places away
    tie_embeddings: bool = True  # the embedding table is the output projection too
    pooling: str = "mean"  # how a classifier sums up a sequence

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is None and name in ("key_heads", "window"):
                continue
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
            object.__setattr__(self, name, int(value))
        for name in ("dropout", "attention_dropout"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {value!r}")
            object.__setattr__(self, name, float(value))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        if self.width % self.heads:
            raise InputError(f"width {self.width} is not divisible by {self.heads} heads")
        if self.key_heads and self.heads % self.key_heads:
            raise InputError(f"{self.heads} heads are not divisible by {self.key_heads} key_heads")

    @property
    def key_width(self) -> int:
        return self.width // self.heads * (self.key_heads or self.heads)
