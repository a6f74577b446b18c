"""A seeded sample of a corpus that is too large to look at whole."""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from numbaformer.data.spool import in_blocks

_PART = 10_000  # characters


def sampled(texts: Iterable[str], probability: float, seed: int) -> Iterator[str]:
    """Each text, or each part of a long one, with this probability."""
    parts = (text[at : at + _PART] for text in texts for at in range(0, len(text), _PART))
    generator = np.random.default_rng([seed, 2])
    for block in in_blocks(parts, 256):
        yield from compress(block, (generator.random(len(block)) < probability).tolist())
