"""The properties pass a sound back end in every precision, and fail each planted fault."""

import numpy as np
import pytest

from numbaformer.errors import InputError
from numbaformer.kernels.protocol import GELU, GELU_TANH
from numbaformer.testing import KERNEL_PROPERTIES, check_kernel, check_kernels
from tests.testing.numpy_backend import NumpyBackend, part


def shorter_keys(problem):
    return problem._replace(
        key_spans=problem.key_spans._replace(bounds=problem.key_spans.bounds.clip(0, 128))
    )


def other_site(problem):
    return problem._replace(dropout=problem.dropout._replace(site=problem.dropout.site + 1))


def on_problem(change):
    return lambda sound, problem, *rest: sound(change(problem), *rest)


def overwrite_gradient(sound, dy, x, weight, bias):
    if weight.grad is not None:
        weight.grad[...] = 0
    sound(dy, x, weight, bias)


def skip_last_term(sound, x, *rest):
    sound(x * (np.arange(x.shape[1]) < x.shape[1] - 1), *rest)


def stale_weight(sound, x, weight, *rest):
    weight.data = weight.packed.setdefault("packed", weight.data).copy()
    weight.packed["packed"] = weight.data.copy()
    sound(x, weight, *rest)


def clobber_input(sound, x, *rest):
    sound(x, *rest)
    x[...] = 0


def overrun(sound, x, norm, out, statistics):
    sound(x, norm, out, statistics)
    statistics.base[64 + statistics.size] = 0


def higher_id_first(sound, logits, ids, log_probs):
    sound(logits[:, ::-1], ids, log_probs)
    ids[...] = logits.shape[1] - 1 - ids


def scale_gradient(which):
    def faulty(sound, *arguments):
        sound(*arguments)
        part(arguments[-1][which])[...] *= 1.05

    return faulty


def decay_everything(sound, values, gradients, moments, step, norm):
    sound(values, gradients, moments, step._replace(decayed=len(values)), norm)


def no_smoothing(sound, x, weight, bias, targets, smoothing, *rest):
    sound(x, weight, bias, targets, 0.0, *rest)


FAULTS = {
    "an unwritten row": ("mean_rows", "mean_rows", lambda sound, x, spans, out: sound(x, spans, out.copy())),
    "a missing term": ("linear", "linear", skip_last_term),
    "a stale copy": ("linear", "linear", stale_weight),
    "a changed input": ("elementwise", "elementwise", clobber_input),
    "an overwritten gradient": ("linear_weight_gradient", "linear_weight_gradient", overwrite_gradient),
    "a write past the end": ("layer_norm", "layer_norm", overrun),
    "a tie broken upwards": ("best_candidates", "best_candidates", higher_id_first),
    "decay everywhere": ("adamw", "adamw", decay_everything),
    "no smoothing": ("cross_entropy", "cross_entropy", no_smoothing),
    "a lost block of keys": ("attention_cache", "attention", on_problem(shorter_keys)),
    "a wide window": ("attention_rules", "attention", on_problem(lambda p: p._replace(behind=p.behind + 1))),
    "no bias going back": (
        "attention_bias",
        "attention_backward",
        on_problem(lambda p: p._replace(bias=None)),
    ),
    "another mask going back": ("attention_dropout", "attention_backward", on_problem(other_site)),
    "no gradient from one direction": (
        "lstm",
        "recur_backward",
        on_problem(lambda p: p._replace(directions=p.directions[:1])),
    ),
    "a forgotten first cell": ("recur_resumed", "recur", on_problem(lambda p: p._replace(first_cells=None))),
    "dq 5% high": ("attention", "attention_backward", scale_gradient(0)),
    "dk 5% high": ("attention", "attention_backward", scale_gradient(1)),
}


def plant(precision, method, fault):
    backend = NumpyBackend(precision)
    sound = getattr(backend, method)
    setattr(backend, method, lambda *arguments: fault(sound, *arguments))
    return backend


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_a_sound_back_end_passes(precision):
    reports = list(check_kernels(NumpyBackend(precision), examples=7))
    assert [report.name for report in reports if report.passed] == list(KERNEL_PROPERTIES)
    assert (max(report.error for report in reports) < 1e-5) == (precision == "float32")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_shows_within_four_examples(fault, precision):
    name, method, faulty = FAULTS[fault]
    with pytest.raises(AssertionError, match=f"over its bound .* in {name}, example"):
        check_kernel(name, plant(precision, method, faulty), examples=4)


def test_the_two_gelus_are_told_apart_and_only_their_properties_fail():
    def confuse(sound, x, out, epilogue):
        sound(x, out, epilogue._replace(activation=GELU) if epilogue.activation == GELU_TANH else epilogue)

    reports = check_kernels(plant("float32", "elementwise", confuse), examples=4)
    failed = {name for name, error, bound, passed in reports if not passed and error > bound}
    assert failed == {"linear", "linear_input_gradient", "elementwise"}


def test_generated_cases_are_the_same_every_time():
    def shapes():
        seen = []
        backend = plant("float32", "elementwise", lambda sound, *a: (seen.append(a[0].shape), sound(*a)))
        check_kernel("elementwise", backend, examples=20)
        return seen

    assert len(set(shapes())) > 10
    assert shapes() == shapes()


def test_an_unknown_property_or_no_examples_is_refused():
    with pytest.raises(InputError, match="no property 'softmax'"):
        check_kernel("softmax", NumpyBackend())
    with pytest.raises(InputError, match="at least 1"):
        check_kernel("linear", NumpyBackend(), examples=0)
