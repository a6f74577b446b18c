import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from numbaformer.kernels.cpu.simd.target import HAS_BFLOAT16
from numbaformer.testing import check_kernel
from tests.kernels.cpu.test_targets import AVX2
from tests.testing.numpy_backend import to_bfloat16

needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="this processor has no AVX-512 BF16")
CONFIG = nf.Config(vocab_size=50, width=40, heads=4, ffn_width=72, encoder_layers=1, decoder_layers=1)


def test_a_processor_without_the_instructions_is_named_before_anything_is_written(python, tmp_path):
    code = f"""
        import pytest, numbaformer as nf
        with pytest.raises(nf.DeviceError, match="AVX-512 BF16.*haswell.*--precision float32"):
            nf.train("translate", [("a", "b")] * 9, out={str(tmp_path / "run")!r}, precision="bfloat16")
    """
    python(code, **AVX2)
    assert not (tmp_path / "run").exists()


@needs_bfloat16
@pytest.mark.parametrize(
    "name", ["linear", "linear_input_gradient", "linear_weight_gradient", "cross_entropy"]
)
def test_the_products_stay_within_the_formats_bounds(name):
    check_kernel(name, get_backend("cpu", "bfloat16"))


@needs_bfloat16
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (13, 33, 65), (801, 1543, 70), (50, 70, 1601)]
)
def test_operands_are_rounded_to_nearest_and_nothing_else_is(rows, inputs, outputs):
    rng, run = np.random.default_rng(0), nf.Training(precision="bfloat16")
    x, w, dy = (
        rng.standard_normal(s, np.float32) for s in ((rows, inputs), (outputs, inputs), (rows, outputs))
    )
    tensor, weight = run.tensor([x]), nf.Parameter(w)
    out = nf.ops.linear(tensor, weight)
    run.backward(out, dy)
    x, w, dy = (to_bfloat16(each).astype(np.float64) for each in (x, w, dy))
    for found, left, right in ((out.numpy(), x, w.T), (tensor.grad(), dy, w), (weight.gradient(), dy.T, x)):
        assert (abs(found - left @ right) <= 2**-20 * (abs(left) @ abs(right))).all()


@needs_bfloat16
def test_training_follows_float32_without_equalling_it():
    rng = np.random.default_rng(0)
    batch = [[rng.integers(50, size=n) for n in rng.integers(2, 20, 16)] for _ in range(2)]
    trainers = (
        nf.Trainer(nf.Seq2Seq(CONFIG), nf.AdamW(lr=3e-3), precision=p) for p in ("float32", "bfloat16")
    )
    exact, rounded = ([float(trainer.step(*batch)) for _ in range(20)] for trainer in trainers)
    np.testing.assert_allclose(rounded, exact, rtol=5e-3)
    assert rounded != exact
    assert rounded[-1] < 0.8 * rounded[0]


@needs_bfloat16
def test_a_weight_of_one_moves_by_a_step_that_bfloat16_could_not_hold():
    layer, run = nf.nn.Linear(2, 2, np.random.default_rng(0)), nf.Training(precision="bfloat16")
    layer.weight.assign(np.ones((2, 2)))
    run.backward(layer(run.tensor([np.ones((3, 2))])))
    nf.AdamW(lr=6e-4, weight_decay=0).step(layer)
    np.testing.assert_allclose(layer.weight.numpy(), 1 - 6e-4, rtol=1e-6)
