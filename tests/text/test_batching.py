from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from numbaformer.text.batching import batch_by_length


@given(
    st.lists(st.integers(0, 40), max_size=60), st.none() | st.integers(1, 99), st.none() | st.integers(1, 9)
)
def test_batches_hold_everything_once_within_their_limits(lengths, tokens, rows):
    batches = batch_by_length(lengths, tokens=tokens, rows=rows, generator=np.random.default_rng(0))
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    assert len(batches) == len(batch_by_length(lengths, tokens=tokens, rows=rows))
    sizes = sorted([lengths[i] for i in batch] for batch in batches)
    assert all(len(batch) == 1 or sum(batch) <= (tokens or np.inf) for batch in sizes)
    assert all(len(batch) <= (rows or np.inf) for batch in sizes)
    assert all(max(shorter) <= min(longer) for shorter, longer in pairwise(sizes))


def test_batches_are_filled_and_dealt_anew_for_each_seed():
    first, second = (batch_by_length([5] * 40, tokens=20, generator=np.random.default_rng(s)) for s in (0, 1))
    assert [len(batch) for batch in first] == [4] * 10
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
