from itertools import islice

import numpy as np

from numbaformer.recipes.augmentation import Augmenter

SPECIAL = [0, 1]


def copies(rows, count, table, seed=0):
    return list(islice(Augmenter(rows, table, SPECIAL, np.random.default_rng(seed)), count))


def test_copies_are_new_texts_with_no_special_token_and_the_seed_fixes_them():
    random = np.random.default_rng(0)
    table = random.standard_normal((50, 8))
    rows = [[random.integers(2, 50, n).tolist(), [7]] for n in random.integers(1, 20, 30)]
    found = copies(rows, 500, table)
    assert all(len(row) == 2 and all(row) for row in found)
    assert min(token for row in found for text in row for token in text) >= 2
    assert len(set(map(repr, found)) - set(map(repr, rows))) > 300
    assert found == copies(rows, 500, table) != copies(rows, 500, table, seed=1)


def test_a_token_that_no_text_has_comes_in_only_as_a_neighbour():
    table = np.random.default_rng(0).normal(0, 0.01, (40, 2))
    table[:20, 0] += 1  # two clusters, and the texts use only the first
    table[20:, 1] += 1
    used = {token for [text] in copies([[[2, 3, 4]]], 500, table) for token in text}
    assert {2, 3, 4} < used <= set(range(2, 20))
