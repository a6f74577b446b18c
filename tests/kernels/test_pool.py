import itertools

import numpy as np

from numbaformer.kernels.pool import Pool


def test_varying_batches_settle_on_little_more_than_the_largest_one_needs():
    numbers, sizes = itertools.count(), {}

    def allocate(size):
        sizes[block := next(numbers)] = size
        return block

    pool, shape = Pool(allocate, sizes.pop), [128, 128, 384, 512] * 5

    def step(tokens):
        lent = [pool.take(tokens * width) for width in shape]
        assert len({block for block, _ in lent}) == len(shape)
        assert all(sizes[block] >= tokens * width for (block, _), width in zip(lent, shape, strict=True))
        for block, shelf in lent:
            shelf.append(block)

    for tokens in range(500, 2001, 20):  # rising sizes are the worst order
        step(tokens)
    settled = dict(sizes)
    for tokens in np.random.default_rng(0).integers(1000, 2001, 200):
        step(int(tokens))
    assert sizes == settled
    assert pool.reserved == sum(sizes.values()) <= 1.3 * 2000 * sum(shape)
    assert pool.release()
    assert not sizes


def test_activations_that_are_kept_do_not_each_take_a_larger_buffers_block():
    pool, kept, passing, layers = Pool(lambda size: size), 1_000_000, 2_800_000, 30
    for _ in range(layers):
        block, shelf = pool.take(passing)
        shelf.append(block)
        pool.take(kept)
    assert pool.reserved < 1.3 * (layers * kept + passing)
