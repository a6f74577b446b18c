"""Hypothesis strategies that favour the sizes at which tiled code goes wrong."""

from typing import Any

from hypothesis import strategies as st

__all__ = ["activations", "dropout_rates", "head_sizes", "lengths", "magnitudes", "sizes", "token_batches"]

_TILES = (8, 16, 32, 64, 128)


def sizes(smallest: int = 1, largest: int = 200) -> st.SearchStrategy[int]:
    """Multiples of a tile, sizes one either side of a tile, and anything else in the range."""
    aligned = list(range(0, largest + 1, 8))
    edges = [tile + step for tile in _TILES for step in (-1, 0, 1)]
    groups = [[size for size in group if smallest <= size <= largest] for group in (aligned, edges)]
    return st.one_of(st.integers(smallest, largest), *(st.sampled_from(group) for group in groups if group))


def head_sizes() -> st.SearchStrategy[int]:
    """The usual head sizes, and any other up to 128."""
    return st.sampled_from([16, 32, 64, 128]) | sizes(1, 128)


def lengths(longest: int = 150, sequences: int = 4) -> st.SearchStrategy[list[int]]:
    """The lengths of a batch: all short or mixed, and some of them 0."""
    short = st.lists(st.integers(0, min(longest, 31)), min_size=1, max_size=sequences)
    return short | st.lists(sizes(0, longest), min_size=1, max_size=sequences)


def magnitudes() -> st.SearchStrategy[float]:
    """Standard deviations for inputs, from tiny to large enough to overflow a naive exponential."""
    return st.sampled_from([1.0, 1.0, 1e-3, 30.0, 1e3])


def dropout_rates() -> st.SearchStrategy[float]:
    """Rates of dropout, 0 among them."""
    return st.sampled_from([0.0, 0.0, 0.1, 0.5, 0.9])


def activations() -> st.SearchStrategy[str]:
    """The name of an activation."""
    return st.sampled_from(["relu", "gelu", "gelu_tanh"])


def token_batches(vocab_size: int, longest: int = 20, sequences: int = 4) -> st.SearchStrategy[Any]:
    """Lists of non-empty lists of ids, as a model takes them."""
    sequence = st.lists(st.integers(0, vocab_size - 1), min_size=1, max_size=longest)
    return st.lists(sequence, min_size=1, max_size=sequences)
