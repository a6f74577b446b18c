"""`--precision auto`, and runs in int8."""

import json
import signal
import tomllib

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend
from tests.pretrained.checkpoints import make
from tests.training.test_fit import PAIRS
from tests.training.test_survival import before_each_step

pytestmark = pytest.mark.skipif(not get_backend().has_quick_int8, reason="int8 is slow on this processor")
TEXTS = [{"text": source} for source, _ in PAIRS]


def train(out, task="translate", data=PAIRS, **options):
    shape = {} if "from_" in options else {"layers": 1, "vocab_size": 300}
    return nf.train(task, data, out=out, progress=False, **{"steps": 6, **shape, **options})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    make(
        folder := tmp_path_factory.mktemp("llama"),
        "Llama",
        "ForCausalLM",
        hidden_size=128,
        intermediate_size=128,
    )
    pipe = nf.load(folder)
    for parameter in pipe.model.parameters().values():
        if len(parameter.shape) == 2:  # at this width the random weights would make attention all but hard
            parameter.assign(parameter.numpy() / 3)
    pipe.save(folder / "ours")
    return folder / "ours"


def recorded(folder):
    return tomllib.loads((folder / "run.toml").read_text())["precision"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "int8"),
        ({"precision": "float32"}, "float32"),
        ({"width": 64}, "float32"),
        ({"preset": "lstm"}, "float32"),
    ],
)
def test_auto_is_int8_only_for_the_kinds_of_job_that_keep_their_score(tmp_path, options, expected):
    train(tmp_path, steps=1, **options)
    assert recorded(tmp_path) == expected


def test_validation_and_the_returned_model_are_float32(tmp_path):
    pipe = train(tmp_path, "lm", TEXTS, valid=TEXTS[:9])
    last = json.loads((tmp_path / "history.jsonl").read_text().splitlines()[-1])
    scores = nf.load(tmp_path).evaluate(TEXTS[:9])
    assert recorded(tmp_path) == "int8"
    assert last["valid_loss"] == pytest.approx(scores["loss"], rel=1e-6)
    assert pipe.evaluate(TEXTS[:9]) == scores


@pytest.mark.parametrize("precision", [None, "float32"])
@pytest.mark.parametrize("on_resuming", [None, "auto"])
def test_a_run_resumes_as_it_began_to_the_bit_on_other_threads(tmp_path, precision, on_resuming):
    whole = train(tmp_path / "whole", precision=precision, threads=2).model.weights()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        before_each_step(patch, lambda _, step: step == 3 and signal.raise_signal(signal.SIGINT))
        train(tmp_path / "parts", precision=precision, threads=1)
    resumed = train(tmp_path / "parts", precision=on_resuming, resume=True, threads=2)
    np.testing.assert_equal(resumed.model.weights(), whole)
    assert recorded(tmp_path / "parts") == (precision or "int8")


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(("outlier", "expected"), [(0, "int8"), (3000, "float32")])
def test_a_model_whose_outliers_8_bits_cannot_hold_is_tuned_in_float32(
    tmp_path, llama, lora, outlier, expected
):
    """The norms make one feature huge, and the next layers ignore it, so the model's function is ordinary."""
    base = nf.load(llama)
    for name, parameter in base.model.parameters().items():
        values = parameter.numpy()
        if "norm" in name and "blocks" in name:
            values[::64] += outlier
        elif name.endswith(("query_key_value.weight", "expand.weight")):
            values[:, ::64] = 0
        parameter.assign(values)
    base.save(tmp_path / "base")
    train(tmp_path / "run", "lm", TEXTS, from_=tmp_path / "base", lora=lora, steps=2)
    assert recorded(tmp_path / "run") == expected


def test_lora_in_int8_finds_the_gradients_of_float32(tmp_path, llama):
    model = train(tmp_path / "run", "lm", TEXTS, from_=llama, lora=4, steps=3).model
    trained, found = [each for each in model.parameters().values() if each.trainable], []
    rows = np.random.default_rng(0).integers(50, size=(5, 30)).tolist()
    for precision in ("int8", "float32"):
        model.loss(nf.Training(precision=precision), rows, None).backward()
        found.append([each.gradient() for each in trained])
        for each in trained:
            each.zero_gradient()
    for rounded, exact in zip(*found, strict=True):
        assert 0 < np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact)
