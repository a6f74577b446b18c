"""What generation needs of a model, whether it runs natively or in ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.inference.scores import Scores

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    """A source that `embeddings` has encoded already, so that several searches share that work."""

    rows: NDArray[np.float32]  # [length, width]


Source: TypeAlias = Tokens | EncoderOutput


class Rows(Scores, Protocol):
    """A batch of sequences with their KV cache, and the scores of their next tokens."""

    is_ragged: bool  # whether `extend` takes chunks of unequal lengths

    def advance(self, parents: Integers, tokens: Integers) -> None:
        """Decode: make row i the old row `parents[i]` followed by `tokens[i]`.

        Old rows may be repeated, reordered or left out. At least one row remains.
        """

    def extend(self, parents: Integers, chunks: list[list[int]]) -> None:
        """`advance` by several tokens in one pass."""


class Engine(Protocol):
    """A model that generates tokens. One whose batches can be joined also has a `continuous_runner`."""

    @property
    def vocab_size(self) -> int:
        """How many ids there are."""

    @property
    def max_length(self) -> int:
        """How many positions there are."""

    def start(
        self, prefixes: Sequence[Tokens], sources: Sequence[Source] | None, steps: int, beams: int = 1
    ) -> Rows:
        """Prefill a row for each prefix. Each may grow into `beams` rows, and by fewer than `steps` tokens.

        For a translator each prefix is the start token, and `sources` goes to the encoder.
        For a language model each prefix is a prompt, and `sources` is None.
        """
