"""The CPU's kernel properties, on the compiled PTX."""

import pytest

from numbaformer import InputError, functional
from numbaformer.kernels import PRECISIONS, get_backend
from numbaformer.kernels.cuda import adamw, cross_entropy, layer_norm
from numbaformer.kernels.cuda.gemm import linear
from numbaformer.kernels.pool import Pool
from numbaformer.testing import KERNEL_PROPERTIES, check_kernel
from numbaformer.testing.trial import Trial

PRODUCTS = ["linear", "linear_input_gradient", "linear_weight_gradient", "cross_entropy"]


@pytest.fixture(autouse=True)
def _exact_allocations(device, monkeypatch):
    """The interpreter knows only the driver's bounds, so the pool's slack would hide an overrun."""
    if device != "cuda":
        monkeypatch.setattr(Pool, "take", lambda pool, size: (pool._allocate(max(size, 1)), []))


@pytest.fixture
def cases(device, examples):
    return examples if device == "cuda" else 4


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", KERNEL_PROPERTIES)
def test_kernel_matches_the_reference(gpu, name, precision, cases):
    check_kernel(name, get_backend("cuda", precision), cases)


@pytest.mark.parametrize("name", [*PRODUCTS, "attention"])
def test_tf32_matches_the_reference(gpu, name, cases):
    check_kernel(name, get_backend("cuda", "tf32"), cases)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_without_hoppers_instructions_match_the_reference(gpu, name, cases, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (8, 0))
    check_kernel(name, get_backend("cuda", "bfloat16"), cases)


@pytest.mark.parametrize(
    ("precision", "hopper"), [("bfloat16", True), ("bfloat16", False), ("float32", False)]
)
@pytest.mark.parametrize("name", PRODUCTS[:3])
def test_large_squares_match_the_reference(gpu, name, precision, hopper, cases, monkeypatch):
    monkeypatch.setattr(linear, "_ENOUGH_BLOCKS", 0)
    if not hopper:
        monkeypatch.setattr(gpu, "capability", (8, 0))
    check_kernel(name, get_backend("cuda", precision), cases)


@pytest.mark.parametrize("name", ["linear_weight_gradient", "cross_entropy", "layer_norm", "adamw"])
def test_work_cut_into_many_parts_matches_the_reference(gpu, name, cases, monkeypatch):
    monkeypatch.setattr(linear, "_SHORTEST_PART", 16)
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(layer_norm, "_MOST_PARTS", 2)
    monkeypatch.setattr(adamw, "_MOST_BLOCKS", 2)
    check_kernel(name, get_backend("cuda", "bfloat16"), cases)


@pytest.mark.parametrize("precision", PRECISIONS["cuda"])
@pytest.mark.parametrize("name", PRODUCTS[:3])
@pytest.mark.parametrize("shape", [(4099, 520, 776), (3001, 259, 1027)])
def test_products_that_fill_the_gpu_match_the_reference(real_gpu, name, shape, precision):
    trial = Trial(get_backend("cuda", precision), seed=0)
    KERNEL_PROPERTIES[name].run(trial, shape)
    assert trial.finish().severity <= 1, trial.worst


def test_the_widest_head_works_and_a_wider_one_is_refused(gpu):
    trial = Trial(get_backend("cuda", "bfloat16"), seed=0)
    KERNEL_PROPERTIES["attention"].run(trial, queries=[35, 2], head_size=256, heads=(1, 1))
    assert trial.finish().severity <= 1, trial.worst
    q = trial.normal(1, 1, 2, 257)
    with pytest.raises(InputError, match="at most 256 features, not 257"):
        functional.attention(q, q, q, device="cuda")
