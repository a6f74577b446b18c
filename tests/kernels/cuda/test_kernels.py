"""The CPU's kernel properties, on the compiled PTX."""

from itertools import product

import numpy as np
import pytest

from numbaformer import DeviceError, InputError, functional
from numbaformer.kernels import PRECISIONS, get_backend
from numbaformer.kernels.cuda import adamw, cross_entropy, layer_norm, partials
from numbaformer.kernels.cuda.gemm import linear
from numbaformer.kernels.pool import Pool
from numbaformer.kernels.protocol import Epilogue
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


@pytest.mark.parametrize("name", [*PRODUCTS, "attention"])
def test_products_without_hoppers_instructions_match_the_reference(gpu, name, cases, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (8, 0))
    check_kernel(name, get_backend("cuda", "bfloat16"), cases)


@pytest.mark.parametrize(
    ("name", "precision"),
    [*product(KERNEL_PROPERTIES, ["bfloat16"]), *product([*PRODUCTS, "attention"], ["float32", "tf32"])],
)
def test_turings_kernels_match_the_reference(gpu, name, precision, cases, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (7, 5))
    check_kernel(name, get_backend("cuda", precision), cases)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_turings_float16_products_keep_float32s_range(gpu, precision, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (7, 5))
    trial = Trial(get_backend("cuda", precision), seed=0)
    x = trial.normal(24, 40) * np.exp2(np.arange(-60, 60, 5.0))[:, None]
    weight, out = trial.weight(16, 40, deviation=1e-6), trial.output(24, 16)
    trial.backend.linear(trial.input(x), weight, None, out, Epilogue())
    expected, sizes = x @ weight.values.T, abs(x) @ abs(weight.values.T)
    assert (abs(trial.backend.download(out) - expected) <= sizes * trial.format.operand_bound).all()


@pytest.mark.parametrize(
    ("precision", "hopper"), [("bfloat16", True), ("bfloat16", False), ("float32", False)]
)
@pytest.mark.parametrize("name", PRODUCTS[:3])
def test_large_squares_match_the_reference(gpu, name, precision, hopper, cases, monkeypatch):
    monkeypatch.setattr(linear, "_ENOUGH_BLOCKS", 0)
    if not hopper:
        monkeypatch.setattr(gpu, "capability", (8, 0))
    check_kernel(name, get_backend("cuda", precision), cases)


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("name", PRODUCTS[:2])
def test_middling_squares_match_the_reference(gpu, name, precision, cases, monkeypatch):
    monkeypatch.setattr(linear, "TINY", linear.SMALL)
    check_kernel(name, get_backend("cuda", precision), cases)


@pytest.mark.parametrize("name", ["linear_weight_gradient", "cross_entropy", "layer_norm", "adamw"])
def test_work_cut_into_many_parts_matches_the_reference(gpu, name, cases, monkeypatch):
    monkeypatch.setattr(linear, "_SHORTEST_PART", 16)
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(layer_norm, "_MOST_PARTS", 2)
    monkeypatch.setattr(partials, "_FEW", 1)
    monkeypatch.setattr(adamw, "_MOST_BLOCKS", 2)
    check_kernel(name, get_backend("cuda", "bfloat16"), cases)


@pytest.mark.parametrize("precision", PRECISIONS["cuda"])
@pytest.mark.parametrize("name", PRODUCTS[:3])
@pytest.mark.parametrize("shape", [(4099, 520, 776), (3001, 259, 1027)])
def test_products_that_fill_the_gpu_match_the_reference(real_gpu, name, shape, precision):
    trial = Trial(get_backend("cuda", precision), seed=0)
    KERNEL_PROPERTIES[name].run(trial, shape)
    assert trial.finish().severity <= 1, trial.worst


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize(("head_size", "reach"), [(64, None), (64, 20), (128, None)])
def test_long_sequences_with_dropout_match_the_reference(gpu, head_size, reach, capability, monkeypatch):
    monkeypatch.setattr(gpu, "capability", min(capability, gpu.capability))
    trial, case = Trial(get_backend("cuda", "bfloat16"), seed=0), {"heads": (2, 1), "dropout": 0.1}
    KERNEL_PROPERTIES["attention"].run(trial, [150, 3], head_size, causal=True, reach=reach, **case)
    assert trial.finish().severity <= 1, trial.worst


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", [{"head_size": 256}, {"head_size": 64, "bias": "shqk", "window": 200}])
def test_one_query_on_many_keys_matches_the_reference(gpu, precision, case):
    trial = Trial(get_backend("cuda", precision), seed=0)
    KERNEL_PROPERTIES["attention"].run(trial, [1, 0, 1], keys=[300, 5, 2], heads=(2, 1), **case)
    assert trial.finish().severity <= 1, trial.worst


def test_the_widest_head_works_and_a_wider_one_is_refused(gpu):
    trial = Trial(get_backend("cuda", "bfloat16"), seed=0)
    KERNEL_PROPERTIES["attention"].run(trial, queries=[35, 2], head_size=256, heads=(1, 1))
    assert trial.finish().severity <= 1, trial.worst
    q = trial.normal(1, 1, 2, 257)
    with pytest.raises(InputError, match="at most 256 features, not 257"):
        functional.attention(q, q, q, device="cuda")


def test_turing_takes_heads_of_128_in_float32_and_of_256_in_bfloat16(gpu, monkeypatch):
    def attend(precision, head_size):
        trial = Trial(get_backend("cuda", precision), seed=0)
        KERNEL_PROPERTIES["attention"].run(trial, queries=[35], head_size=head_size, heads=(1, 1))
        assert trial.finish().severity <= 1, trial.worst

    monkeypatch.setattr(gpu, "capability", (7, 5))
    attend("float32", 128)
    attend("bfloat16", 256)
    with pytest.raises(DeviceError, match="over 128 features in float32: use --precision bfloat16"):
        attend("float32", 136)
