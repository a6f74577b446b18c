from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from numbaformer.data.batching import batch_at_random, batch_by_length


@given(
    st.lists(st.integers(0, 40), max_size=60), st.none() | st.integers(1, 99), st.none() | st.integers(1, 9)
)
def test_batches_hold_everything_once_within_their_limits(lengths, tokens, rows):
    batches = batch_by_length(lengths, tokens=tokens, rows=rows)
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    sizes = sorted([lengths[i] for i in batch] for batch in batches)
    assert all(len(batch) == 1 or sum(batch) <= (tokens or np.inf) for batch in sizes)
    assert all(len(batch) <= (rows or np.inf) for batch in sizes)
    assert all(max(shorter) <= min(longer) for shorter, longer in pairwise(sizes))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(1, 99))
def test_random_batches_hold_everything_once_and_their_count_is_the_same_for_each_seed(lengths, tokens):
    first, second = (
        batch_at_random(np.array(lengths), np.random.default_rng(s), tokens=tokens) for s in (0, 1)
    )
    assert sorted(np.concatenate(first)) == list(range(len(lengths)))
    assert len(first) == len(second)
    assert all(len(batch) and sum(lengths[i] for i in batch) <= tokens + max(lengths) for batch in first)


def test_random_batches_are_filled_mix_lengths_and_are_dealt_anew_for_each_seed():
    lengths = np.array([4, 6] * 100)
    first, second = (batch_at_random(lengths, np.random.default_rng(s), tokens=100) for s in (0, 1))
    assert all(abs(lengths[batch].sum() - 100) < 6 and len(set(lengths[batch])) == 2 for batch in first)
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
    assert [len(batch) for batch in batch_at_random(lengths, np.random.default_rng(0), rows=90)] == [
        90,
        90,
        20,
    ]
