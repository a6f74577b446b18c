"""What a model can do, told by its methods. Search, training and export ask this, and never for a class."""

from typing import Protocol, runtime_checkable

from numbaformer.core.tensor import Inputs, Tensor, Tokens


@runtime_checkable
class Encodes(Protocol):
    def encode(self, inputs: Inputs, /) -> Tensor:
        """`[tokens, width]`. Each token sees all the others."""


@runtime_checkable
class Predicts(Protocol):
    def logits(self, hidden: Tensor, /) -> Tensor:
        """The head, on what `encode` or `decode` gave."""


@runtime_checkable
class Decodes(Predicts, Protocol):
    """A model that predicts next tokens, and so can use a KV cache."""

    def decode(self, tokens: Tokens, /, *memory: Tensor) -> Tensor:
        """`[tokens, width]`. Each token sees only those before it."""


@runtime_checkable
class Translates(Encodes, Decodes, Protocol):
    """An encoder-decoder, whose `decode` takes the memory that `encode` gives."""


def is_decoder_only(model: object) -> bool:
    return isinstance(model, Decodes) and not isinstance(model, Translates)
