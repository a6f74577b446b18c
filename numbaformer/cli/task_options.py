"""The options of prediction that only some task takes.

A module `inference/NAME_options.py` declares them as `OPTIONS`, a dataclass of `Options`. It imports nothing
slow, so that `--help` stays instant. What the user gives reaches the task's `predict` as keywords, and any
other task refuses it.
"""

import pkgutil
from importlib import import_module

from numbaformer import inference
from numbaformer.cli.options import declared

_NAMES = [each.name for each in pkgutil.iter_modules(inference.__path__) if each.name.endswith("_options")]
_GROUPS = [import_module(f"{inference.__name__}.{name}").OPTIONS for name in _NAMES]

TASK_OPTIONS = [option for group in _GROUPS for option in declared(group)]
