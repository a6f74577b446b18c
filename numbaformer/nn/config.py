"""The shape of a Transformer, or of a recurrent network to set beside it."""

from dataclasses import dataclass

from numbaformer.errors import InputError
from numbaformer.options import FLAG, FRACTION, POSITIVE, Options, one_of, option, whole

GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # the activation of each one's gate


@dataclass(frozen=True, kw_only=True)
class Config(Options):
    """The defaults are the base model of "Attention Is All You Need" (2017)."""

    vocab_size: int = option(whole(0), 0)
    input_width: int | None = option(whole(1))  # an encoder reads rows of so many floats, in place of ids
    width: int = option(whole(1), 512)
    heads: int = option(whole(1), 8)
    ffn_width: int = option(whole(1), 2048)
    encoder_layers: int = option(whole(0, 1000), 6)
    decoder_layers: int = option(whole(0, 1000), 6)
    dropout: float = option(FRACTION, 0.1)  # on the embeddings and on each sub-layer's output
    activation: str = option(one_of("relu", "gelu", "gelu_tanh", "silu", *GATED), "relu")
    max_length: int = option(whole(1, 1 << 20), 1024)
    norm: str = option(one_of("post", "pre"), "post")  # after each residual sum, or on each sub-layer's input
    positions: str = option(one_of("sinusoidal", "learned", "rotary", "relative", "none"), "")  # or the first
    attention_dropout: float = option(FRACTION, 0.0)
    activation_dropout: float = option(FRACTION, 0.0)  # inside the feed-forward network
    key_heads: int | None = option(whole(1))  # fewer than `heads` gives grouped-query attention
    head_width: int | None = option(whole(1))  # features a head, if not width / heads
    window: int | None = option(whole(1))  # self-attention sees tokens fewer than this many places away
    tie_embeddings: bool = option(FLAG, True)  # the embedding table is the output projection too
    output_bias: bool = option(FLAG, False)  # a fixed one, on a translator's logits
    rms_norm: bool = option(FLAG, False)  # RMSNorm in place of LayerNorm
    norm_eps: float = option(POSITIVE, 1e-5)
    rotary_base: float = option(POSITIVE, 10000.0)
    bias: bool = option(FLAG, True)  # in the blocks' linear layers
    drop_attention_output: bool = option(FLAG, True)  # whether `dropout` applies there too
    recurrence: str | None = option(one_of("lstm", "rnn"))  # layers of `ffn_width` units replace the blocks

    scale_embeddings: bool = option(FLAG, True)  # by the square root of the width
    segments: int = option(whole(0, 1000), 0)  # rows of a table that tells a pair's two texts apart
    embedding_norm: bool = option(FLAG, False)
    embedding_dropout: float | None = option(FRACTION)  # in place of `dropout`

    pooling: str = option(one_of("mean", "first", "last"), "mean")  # how a classifier sums up a sequence
    pooled_norm: bool = option(FLAG, False)  # a LayerNorm with no weights follows the pooling
    pooler: str | None = option(one_of("tanh", "relu"))  # the activation of a hidden layer after that
    head_transform: bool = option(FLAG, False)  # a masked LM's last layers precede the other heads too
    pooler_dropout: float = option(FRACTION, 0.0)  # before that layer
    classifier_dropout: float = option(FRACTION, 0.0)  # before a classifier's last layer
    tagger_dropout: float = option(FRACTION, 0.0)  # before a tagger's

    def __post_init__(self) -> None:
        if self.positions == "":
            object.__setattr__(self, "positions", "none" if self.recurrence else "sinusoidal")
        super().__post_init__()
        if not self.vocab_size and not self.input_width:
            raise InputError(
                "vocab_size must be a whole number of at least 1, unless there is an input_width"
            )
        if self.recurrence and self.positions != "none":
            raise InputError(
                f"an {self.recurrence} reads in order, so it takes no {self.positions} positions"
            )
        if self.positions == "none" and not self.recurrence:
            raise InputError("a Transformer needs positions: sinusoidal, learned or rotary")
        if self.recurrence and self.window:
            raise InputError(f"an {self.recurrence} has no self-attention for a window to limit")
        if self.width % self.heads and not self.head_width:
            raise InputError(f"width {self.width} is not divisible by {self.heads} heads")
        if self.key_heads and self.heads % self.key_heads:
            raise InputError(f"{self.heads} heads are not divisible by {self.key_heads} key_heads")
        if self.positions == "rotary" and self.head_size % 2:
            raise InputError(f"rotary positions need heads of an even size, not {self.head_size}")

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def key_width(self) -> int:
        return self.head_size * (self.key_heads or self.heads)
