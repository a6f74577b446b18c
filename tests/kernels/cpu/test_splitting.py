"""Work cut for more threads than the machine has, which its own threads then run."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import numbaformer as nf
from numbaformer import functional
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.gemm.linear import plan_blocks
from numbaformer.kernels.cpu.runtime.launch import THREADS
from numbaformer.testing import check_kernel
from tests.kernels.cpu.workload import PRECISIONS, digests, run_every_kernel


@pytest.fixture
def tasks(monkeypatch):
    """How many tasks each launch had."""
    found = []
    monkeypatch.setattr(THREADS, "listeners", [lambda count, *_: found.append(count)])
    return found


@pytest.mark.parametrize("precision", PRECISIONS)
def test_cutting_for_64_threads_changes_no_bit(monkeypatch, precision):
    found = []
    for threads in (1, 64):
        monkeypatch.setattr(THREADS.shared, "size", threads)
        found.append(digests(run_every_kernel(lengths=(700, 0, 15, 300), precision=precision)))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "name",
    ["linear", "linear_for_encoders", "linear_input_gradient", "linear_weight_gradient", "cross_entropy"],
)
def test_the_properties_hold_when_cut_for_64_threads(monkeypatch, name):
    monkeypatch.setattr(THREADS.shared, "size", 64)
    check_kernel(name, get_backend())


@pytest.mark.parametrize("rule", [{}, {"causal": True}, {"window": 70}, {"causal": True, "window": 300}])
@pytest.mark.parametrize(("queries", "keys"), [(600, 600), (300, 900), (900, 257)])
def test_one_long_sequences_gradients_are_shared_out_with_the_same_bits(
    monkeypatch, tasks, rule, queries, keys
):
    rng, found = np.random.default_rng(0), []
    q, dout, k, v = (rng.normal(size=(1, *shape, 20)) for shape in [(2, queries)] * 2 + [(1, keys)] * 2)
    backward = functional.attention(q, k, v, **rule)[1]
    for threads in (1, 64):
        monkeypatch.setattr(THREADS.shared, "size", threads)
        found.append(backward(dout))
    np.testing.assert_equal(found[1], found[0])
    assert tasks[-2:] == [1, 6]


@pytest.mark.parametrize("threads", [2, 3, 16, 64])
@pytest.mark.parametrize("shape", [(4050, 384, 128), (128, 128, 4050), (204, 128, 10_000), (2048, 512, 2040)])
def test_a_large_product_keeps_nine_threads_in_ten_busy(shape, threads):
    blocks = plan_blocks(*shape, False, True, threads)
    count = blocks.total * blocks.splits
    assert count / (-(-count // threads) * threads) >= 0.9


def test_a_vocabulary_is_not_split_into_partial_sums():
    blocks = plan_blocks(96, 576, 49_152, False, True, 2)
    assert (blocks.total, blocks.splits) == (2, 1)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (33, 65), (768, 300), (1601, 1543)])
def test_a_few_rows_alone_get_the_bits_that_they_get_in_a_batch(precision, inputs, outputs):
    rng, run = np.random.default_rng(0), nf.Run(precision=precision)
    x, residual = rng.normal(size=(25, inputs)), rng.normal(size=(25, outputs))
    weight, bias = (nf.Parameter(rng.normal(size=shape)) for shape in ((outputs, inputs), outputs))

    def first(rows):
        tensor, added = run.tensor([x[:rows]]), run.tensor([residual[:rows]])
        return np.stack(
            [nf.ops.linear(tensor, weight, bias, **how).numpy() for how in ({}, {"residual": added})]
        )

    for rows in (1, 2, 3, 5, 7, 10):
        np.testing.assert_array_equal(first(rows), first(25)[:, :rows])


@pytest.mark.parametrize("rows", [1, 5, 10, 25, 300])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 1), (34, 65), (802, 403)])
def test_a_weight_kept_in_bfloat16_gives_the_bits_of_float32_in_half_the_room(rows, inputs, outputs):
    rng, found, sizes = np.random.default_rng(0), [], []
    values = (rng.normal(size=(outputs, inputs)) * rng.integers(2, size=(outputs, inputs))).astype(bfloat16)
    x, dy = rng.normal(size=(rows, inputs)), rng.normal(size=(rows, outputs))
    for stored, backend in (
        (values, None),
        (values.astype(np.float32), get_backend()),
        (values, get_backend()),
    ):
        weight, run = nf.Parameter.zeros(outputs, inputs), nf.Training()
        weight.is_matrix, weight.trainable = True, False
        weight.load(stored.copy, backend)
        run.backward(out := nf.ops.linear(tensor := run.tensor([x]), weight), dy)
        found.append((out.numpy(), tensor.grad(), weight.numpy()))
        sizes.append(sum(form.panels.nbytes for _, form in weight.packed.values()))
        assert (weight.data is None) == bool(backend)
    np.testing.assert_equal(found[1:], [found[0]] * 2)
    assert sizes[1] == 2 * sizes[2]
