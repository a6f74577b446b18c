"""An output projection with features that are huge in every hidden row, and nearly equal for every token."""

import pickle

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.gemm.storage import STORAGES

TOKENS, WIDTH = 1100, 70


def values_and_hidden(rows):
    rng = np.random.default_rng(0)
    values, hidden = rng.normal(0, 0.1, (TOKENS, WIDTH)), rng.normal(0, 0.4, (rows, WIDTH))
    values[:, [3, 68]] = rng.normal([-0.2, 0.3], 0.002, (TOKENS, 2))
    hidden[:, [3, 68]] += 130, 50
    return values.astype(np.float32), hidden


def table_of(values, backend=None):
    table = nf.Parameter.zeros(*values.shape)
    table.is_table = table.is_matrix = True
    table.load(lambda: values, backend)
    return table


def logits(hidden, table, precision="int8"):
    return nf.ops.linear(nf.Run(precision=precision).tensor([hidden]), table).numpy()


@pytest.mark.parametrize(("rows", "precision"), [(1, "int8"), (20, "int8"), (20, "int4")])
def test_its_logits_lose_as_little_as_any_other_product(rows, precision):
    values, hidden = values_and_hidden(rows)
    table = table_of(values, get_backend("cpu", precision))
    # Plain rounding is off by more than 0.5.
    np.testing.assert_allclose(logits(hidden, table, precision), hidden @ values.T, rtol=0, atol=0.06)


def test_its_rows_are_read_back_within_a_step_of_each_features_own_spread():
    values, _ = values_and_hidden(1)
    table = table_of(values, get_backend("cpu", "int8"))
    found = nf.ops.embed(nf.Run(precision="int8").tokens([list(range(TOKENS))]), table).numpy()
    assert (abs(found - values) < 0.03 * values.std(0)).all()


def test_it_has_the_same_bits_unloaded_pickled_and_from_a_processor_with_other_panels():
    values, hidden = values_and_hidden(8)
    backend = get_backend("cpu", "int8")
    table = table_of(values, backend)
    panels, scales = STORAGES["int8"].packed(table)
    rows = panels.view(np.int32).transpose(0, 2, 1).reshape(-1, panels.shape[1], 1)
    adopted = table_of(values)
    assert not adopted.adopt(backend, rows[:TOKENS], scales[: TOKENS + WIDTH])
    assert adopted.adopt(backend, rows[:TOKENS], np.append(scales[:TOKENS], scales[len(rows) :]))
    table._source = None  # which a pickle would want to carry
    for other in (table_of(values), pickle.loads(pickle.dumps(table)), adopted):
        np.testing.assert_array_equal(logits(hidden, other), logits(hidden, table))
