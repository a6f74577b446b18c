"""What a loss function is."""

import copy
from collections.abc import Callable, Sized
from typing import Any, TypeAlias

from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.errors import InputError

LossFunction: TypeAlias = Callable[[Any, Run, Any, Any, float, int | None], Loss]
"""`f(model, run, inputs, targets, label_smoothing, total)`, which are the arguments of `Model.loss`."""


class UnlessOverridden:
    """A loss that gives way to a `loss` method that the user has written.

    That method usually adds to `super().loss`, which finds the same choices in the model's `attributes`.
    """

    def __init__(self, function: Callable[..., Loss], **attributes: Any) -> None:
        self.function, self.attributes = function, attributes

    def __call__(self, model: Any, *arguments: Any) -> Loss:
        function = self.function
        if not type(model).loss.__module__.startswith("numbaformer."):
            function = type(model).loss
            model = copy.copy(model)
            vars(model).update(self.attributes)
        return function(model, *arguments)


def check_paired(inputs: Sized, targets: Any) -> None:
    if not hasattr(targets, "__len__") or len(targets) != len(inputs):
        found = len(targets) if hasattr(targets, "__len__") else repr(targets)
        raise InputError(f"{len(inputs)} inputs need as many targets, not {found}")
