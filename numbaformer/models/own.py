"""Whether a model is all the library's. A user's code may keep state, so it gets no shortcuts."""

from collections.abc import Callable

from numbaformer.core.module import Module


def made_of(part: object, allowed: Callable[[type], bool]) -> bool:
    """Whether all that can be called in a model is a module of an allowed class."""
    if isinstance(part, Module):
        return allowed(type(part)) and made_of(list(vars(part).values()), allowed)
    return (
        all(made_of(each, allowed) for each in part) if isinstance(part, list | tuple) else not callable(part)
    )


def is_own(model: Module) -> bool:
    return made_of(model, lambda kind: kind.__module__.startswith("numbaformer."))
