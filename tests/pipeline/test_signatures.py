"""What a type checker makes of them is in tests/typed_options.py."""

import inspect

import pytest

import numbaformer as nf
from numbaformer.pipeline.signatures import DistilArguments, TrainArguments


@pytest.mark.parametrize(("function", "declared"), [(nf.train, TrainArguments), (nf.distil, DistilArguments)])
def test_the_declared_signature_has_the_functions_own_arguments(function, declared):
    *own, _ = inspect.signature(function).parameters.values()
    assert own == [
        inspect.signature(declared).parameters[name] for name in declared.__annotations__ if name != "_"
    ]
