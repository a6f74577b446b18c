import itertools

import pytest

from numbaformer.kernels import get_backend
from numbaformer.testing import KERNEL_PROPERTIES, check_kernel, mixed_properties
from numbaformer.testing.trial import Trial


@pytest.mark.parametrize("name", KERNEL_PROPERTIES)
def test_kernel_matches_the_reference(name, backend, examples):
    check_kernel(name, backend, examples)


@pytest.mark.parametrize("name", mixed_properties.PROPERTIES)
def test_training_in_int8_is_within_its_bounds(name, device, examples):
    if device != "cpu":
        pytest.skip("only the CPU has int8")
    check_kernel(name, get_backend("cpu", "int8"), examples)


@pytest.mark.parametrize("name", ["linear", "linear_input_gradient", "elementwise"])
def test_every_epilogue_matches_the_reference(name, backend, examples):
    options = {
        "activation": [None, "relu", "gelu", "gelu_tanh"],
        "saved": [False, True],
        "slope": [False, True],
        "dropout": [0.0, 0.5],
        "residual": [False, True],
    }
    combinations = list(itertools.product(*options.values()))
    # 27 is coprime to 64, so a slow device's few examples still vary every option.
    for number in range(len(combinations) if examples >= 16 else examples):
        epilogue = dict(zip(options, combinations[number * 27 % 64], strict=True))
        shape = (7, 19, 19) if number % 3 else (7, 16, 16)
        trial = Trial(backend, seed=number)
        KERNEL_PROPERTIES[name].run(trial, shape[:2] if name == "elementwise" else shape, **epilogue)
        finding = trial.finish()
        assert finding.severity <= 1, (epilogue, finding)
