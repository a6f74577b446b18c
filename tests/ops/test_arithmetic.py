"""Each formula is written once, and run on our tensors and on PyTorch's."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

import numbaformer as nf
from numbaformer import ops
from numbaformer.testing import check_export

LENGTHS, WIDTH = [3, 1, 5], 12
SHAPES = {"row": (WIDTH,), "head": (4,), "one": (1,), "scalar": (), "matrix": (1, WIDTH)}

OURS = SimpleNamespace(
    f=ops.activate,
    softmax=ops.softmax,
    unit=ops.l2_normalise,
    sum=ops.sum_features,
    join=ops.concatenate,
    pool=ops.pool,
    spread=lambda x: x,
    rms=partial(ops.rms_norm, heads=3),
    norm=partial(ops.layer_norm, heads=3),
)
THEIRS = SimpleNamespace(
    f=lambda x, name: torch.nn.functional.silu(x) if name == "silu" else getattr(torch, name)(x),
    softmax=lambda x: x.softmax(1),
    unit=torch.nn.functional.normalize,
    sum=lambda x: x.sum(1, keepdim=True),
    join=lambda *parts: torch.cat(parts, 1),
    pool=lambda x: torch.stack([part.mean(0) for part in x.split(LENGTHS)]),
    spread=lambda x: x.repeat_interleave(torch.tensor(LENGTHS), 0),
    rms=lambda x, weight: torch.nn.functional.rms_norm(x.view(-1, 3, 4), [4], weight, 1e-5).flatten(1),
    norm=lambda x, weight: torch.nn.functional.layer_norm(x.view(-1, 3, 4), [4], weight).flatten(1),
)
FORMULAS = {
    "tensors": lambda m, x, p: (x + x * x - x[..., :1]) / (2 + x * x),
    "numbers": lambda m, x, p: 1 - np.float32(2) * x / 3 + 4 / (x * x + 1) + -x,
    "parameters": lambda m, x, p: p.row * x + x / (p.matrix * p.matrix + 1) - p.one + (p.scalar - x),
    "a gate of parameters alone": lambda m, x, p: x * (1 - p.row) + -p.one * x,
    "a gate for each token": lambda m, x, p: m.f(x[..., -1:], "sigmoid") * x + x[:, 2:3] * p.row,
    "slices": lambda m, x, p: m.join(x[..., 6:] * m.f(x[..., :6], "silu"), x[..., 1:-1]),
    "functions": lambda m, x, p: m.f(x, "exp") + m.f(x * x + 1, "log") * m.f(x * x + 1, "sqrt"),
    "softmax": lambda m, x, p: m.softmax(40 * x[..., :5]) + m.softmax(x[..., 5:10]),
    "unit length": lambda m, x, p: m.unit(x) * m.sum(x),
    "norms for each head": lambda m, x, p: m.rms(x, p.head) + m.norm(x, p.head) + x,
    "pooled": lambda m, x, p: m.spread(m.pool(x)) * x - m.spread(m.pool(x * p.row)),
}


class Formula(nf.Module):
    def __init__(self, name):
        rng = np.random.default_rng(0)
        self.formula = FORMULAS[name]
        vars(self).update({key: nf.Parameter(rng.normal(size=shape)) for key, shape in SHAPES.items()})

    def __call__(self, x):
        return self.formula(OURS, x, self)


def features():
    return np.split(np.random.default_rng(1).normal(size=(sum(LENGTHS), WIDTH)), np.cumsum(LENGTHS)[:-1])


def compare_with_pytorch(name, device):
    module, run = Formula(name).to(device), nf.Training(device)
    theirs = {
        key: torch.tensor(values, dtype=torch.float64, requires_grad=True)
        for key, values in module.weights().items()
    }
    x, their_x = run.tensor(features()), torch.tensor(np.concatenate(features()), requires_grad=True)
    out, expected = module(x), module.formula(THEIRS, their_x, SimpleNamespace(**theirs))
    assert out.shape == expected.shape
    close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)
    close(out.numpy(), expected.detach())
    (ops.mean(out * out) - 0.5 * ops.total(out)).backward()
    ((expected * expected).mean() - 0.5 * expected.sum()).backward()
    close(x.grad(), their_x.grad)
    for key, parameter in module.parameters().items():
        close(parameter.gradient(), 0 if theirs[key].grad is None else theirs[key].grad)


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients_are_pytorchs(name, device):
    compare_with_pytorch(name, device)


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_exports(name, opset):
    check_export(Formula(name), input_width=WIDTH, opset=opset)


def test_what_is_undefined_at_padding_does_not_spoil_an_exports_tokens(tmp_path):
    class Dividing(nf.Module):
        def __call__(self, x):
            return ops.self_attention(1 / x + ops.activate(x * x, "log"), heads=1)

    nf.export.to_onnx(Dividing(), tmp_path, input_width=WIDTH)
    tokens, session = np.float32(features()[0]), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    padded = np.pad(tokens, ((0, 2), (0, 0)))[None]
    (found,) = session.run(None, {"inputs_embeds": padded, "attention_mask": np.array([[1, 1, 1, 0, 0]])})
    np.testing.assert_allclose(found[0, :3], Dividing()(nf.Run().tensor([tokens])).numpy(), rtol=1e-3)


def test_scatter_undoes_select_forward_and_backward(device):
    run, chosen = nf.Training(device), np.arange(sum(LENGTHS)) % 3 == 0
    x = run.tensor(features())
    out = ops.scatter(2 * ops.select(x, chosen), chosen, x)
    np.testing.assert_array_equal(out.numpy(), 2 * x.numpy() * chosen[:, None])
    run.backward(out)
    np.testing.assert_array_equal(x.grad(), 2 * np.ones(x.shape) * chosen[:, None])


def test_arithmetic_decodes_as_whole_passes_do():
    config = nf.Config(vocab_size=20, width=WIDTH, heads=2, ffn_width=8, decoder_layers=1, norm="pre")
    model = nf.LanguageModel(config)
    model.decoder.blocks += map(Formula, ["parameters", "a gate for each token", "norms for each head"])
    ids = [3, 4]
    for _ in range(15):
        ids.append(int(model(nf.Run().tokens([ids])).numpy()[-1].argmax()))
    assert nf.generate(model, [ids[:2]], max_new_tokens=15) == [ids[2:]]
    model.decoder.blocks.append(Formula("pooled"))
    with pytest.raises(nf.InputError, match="sees later tokens"):
        nf.generate(model, [ids[:2]], max_new_tokens=3)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x + x[..., :5], "equal widths, or a width of 1, not 12 and 5"),
        (lambda x: x * nf.Parameter(np.ones((2, 6))), r"shape \(2, 6\)"),
        (lambda x: x * nf.Parameter([]), r"shape \(0,\)"),
        (lambda x: x - np.ones(WIDTH), "not ndarray"),
        (lambda x: x + nf.Run().tensor(features()), "the same run"),
        (lambda x: x + x.run.tensor(features()[:2]), "a row for each token or for each sequence"),
        (lambda x: x[0], r"only \[..., a:b\]"),
        (lambda x: x[..., ::2], r"only \[..., a:b\]"),
        (lambda x: x[..., 20:], "takes none of 12 features"),
        (lambda x: ops.mean(x) + x, "reduce a tensor"),
        (lambda x: ops.rms_norm(x, nf.Parameter(np.ones(2)), heads=5), "does not divide into 5 heads"),
        (lambda x: ops.scatter(x, np.arange(9) < 2, x), "2 chosen tokens"),
    ],
)
def test_a_mistake_is_named(formula, message):
    with pytest.raises(nf.InputError, match=message):
        formula(nf.Run().tensor(features()))
