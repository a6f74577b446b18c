"""Locks across `os.fork`. A child has only the thread that forked, so a lock of another would stay held."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def hold_during_fork(lock: Any) -> None:
    """For a lock whose state must not be copied half changed. The latest to be registered is taken first."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def free_in_child(lock: Any) -> None:
    """For a lock whose work a child can begin again. A fork does not wait for it."""
    at_fork(after_in_child=lambda: lock._at_fork_reinit())  # as `logging` does


def _free_cached_properties() -> None:
    """On Python 3.11 a `cached_property` holds a lock, which all instances share, while it computes."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("numbaformer.")]
    classes = {
        value
        for module in filter(None, modules)
        for value in vars(module).values()
        if isinstance(value, type)
    }
    for owner in classes:
        for attribute in vars(owner).values():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    at_fork(after_in_child=_free_cached_properties)
