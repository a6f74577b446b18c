"""What builds a model again, and how `config.json` records it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

from numpy.random import Generator

from numbaformer.core.module import UNFILLED, Module, Parameter
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.models.base import TRANSFORMER
from numbaformer.nn import Config
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.family import Family
from numbaformer.pretrained.loader import read_shape
from numbaformer.tasks.base import Task

Builder = Callable[..., Model]


class Blueprint(NamedTuple):
    config: Config
    origin: dict[str, Any] | None = None  # the settings files of a checkpoint that the model stems from
    builder: Builder | None = None  # the user's own, which gets `labels` and `seed` too if it names them

    @classmethod
    def described(cls, description: dict[str, Any], builder: Builder | None) -> "Blueprint":
        if (is_own := description.get("own_model")) and builder is None:
            raise InputError(
                "its model was built by your own code, so it needs that function again: model=build in "
                "nf.load or nf.train. An ONNX export of it needs none"
            )
        return cls(read_shape(description), description.get("origin"), builder if is_own else None)

    def describe(self, task: Task, model: Model) -> dict[str, Any]:
        # Not "architecture": optimum takes a config.json with that key for an image model.
        config = self.config if self.builder else model.config
        entries: dict[str, Any] = {
            "model_class": type(model).__name__,
            "config": asdict(config),
            "labels": task.label_names,
            "origin": self.origin,
            "own_model": self.builder is not None,
        }
        return {name: value for name, value in entries.items() if value}

    @property
    def family(self) -> Family | None:
        return family_of(self.origin["config.json"]) if self.origin else None

    def build(self, task: Task, seed: int | Generator = UNFILLED) -> Model:
        labels: dict[str, Any] = {"labels": task.label_names} if task.label_names else {}
        if self.builder is None:
            kind: Builder = task.model_class
            return kind(self.config, seed=seed, backbone=self.family or TRANSFORMER, **labels)
        if not callable(self.builder) or isinstance(self.builder, Module):
            raise InputError(f"model must be a function from a Config to a model, not {self.builder!r:.60}")
        offered = {**labels, "seed": seed if isinstance(seed, int) else 0}
        named = offered.keys() & inspect.signature(self.builder).parameters
        model = self.builder(self.config, **{name: offered[name] for name in named})
        self._check_own(task, model)
        return model

    def check_builds(self, task: Task, model: Model) -> None:
        """Refuse a model that `build` would not give back, such as one with a block replaced."""
        if self.builder:
            rebuilt, differences = self.build(task), []
        else:
            rebuilt = self._replace(config=model.config).build(task)
            name = "model" if type(model) is type(rebuilt) else type(model).__name__
            differences = list(_differences(model, rebuilt, name))
        differences += sorted(name for name, _ in _shapes(model) ^ _shapes(rebuilt))
        if differences:
            raise InputError(
                f"{differences[0]} is not what the model's configuration builds, so a saved folder could "
                "not be loaded. Keep its weights with nf.save_weights, or export it with nf.export.to_onnx"
            )

    def _check_own(self, task: Task, model: Any) -> None:
        wanted = task.model_class.__name__
        if not isinstance(model, Model) or not isinstance(getattr(model, "config", None), Config):
            raise InputError(
                f"model= must give an nf.Model with a config, such as an nf.{wanted}, not {model!r:.60}"
            )
        for name in ("encode", "decode", "logits"):
            if hasattr(model, name) != hasattr(task.model_class, name):
                raise InputError(
                    f"model= gave a {type(model).__name__}, but {task.name} needs the methods of a {wanted}"
                )
        if model.config.vocab_size < self.config.vocab_size or model.config.max_length < task.max_length:
            raise InputError(
                "model= must keep the vocab_size and the max_length of the Config that it is given"
            )
        if (count := len(getattr(model, "labels", task.label_names))) != len(task.label_names):
            raise InputError(
                f"model= gave a model of {count} labels, but the data has {task.label_names!r:.200}: "
                "build(config, labels) is given them"
            )


def _shapes(model: Model) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, parameter.shape) for name, parameter in model.parameters().items()}


def _differences(own: Any, usual: Any, name: str) -> Iterator[str]:
    """The names of the parts that differ in more than their weights' values or their dropout."""
    if type(own) is not type(usual) and not (isinstance(own, Real) and isinstance(usual, Real)):
        yield name
    elif isinstance(own, Module | Config):
        added = [key for key, part in vars(own).items() if callable(part)]
        for key in dict.fromkeys([*vars(usual), *added]):
            if "dropout" not in key:
                yield from _differences(vars(own).get(key), vars(usual).get(key), f"{name}.{key}")
    elif isinstance(own, list | tuple):
        for index, parts in enumerate(zip_longest(own, usual)):
            yield from _differences(parts[0], parts[1], f"{name}.{index}")
    elif isinstance(own, Parameter):
        if own.shape != usual.shape:
            yield name
    elif own != usual:
        yield name
