"""How a model's training answers lay out their JSON, so that a schema can let it write as it learned to."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import islice, pairwise
from typing import Any, NamedTuple

from numbaformer.files import parse_json

_SAMPLED = 2000  # answers
_FEWEST_USES = 3  # of a key. A rarer one may be somebody's data, as in a table by names


class JsonStyle(NamedTuple):
    spacings: Sequence[str] = ("spaced", "compact")  # among which the model chooses; or "indented"
    key_orders: Sequence[Sequence[str]] = ()  # one for each kind of object

    @classmethod
    def learn(cls, answers: Iterable[str]) -> "JsonStyle | None":
        """None, if no answer is JSON."""
        spacings, objects = set[str](), defaultdict[tuple[str, ...], list[list[str]]](list)
        for answer in islice(answers, _SAMPLED):
            if (value := parsed(answer)) is not None:
                spacings.update(_spacings(answer.strip()))
                for path, keys in _objects(value, ()):
                    objects[path].append(keys)
        orders = [order for order in map(_usual_order, objects.values()) if len(order) > 1]
        return cls(sorted(spacings), orders) if spacings else None

    def ordered(self, keys: Collection[str]) -> list[str]:
        """The keys that the model knows trade places, and the others stay where they are."""
        nearest = max(self.key_orders, key=lambda order: len(set(order) & set(keys)), default=())
        known = (key for key in nearest if key in keys)
        return [next(known) if key in nearest else key for key in keys]


def parsed(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or the array, if the text is one in strict JSON."""
    try:
        value = parse_json(text, "it")  # which refuses what is nested too deep to be walked
        json.dumps(value, allow_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None


def _spacings(text: str) -> list[str]:
    """Those that it shows. `{}` shows none."""
    if "\n" in text:
        return ["indented"]
    bare = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])  # without its strings
    if ": " in bare or ", " in bare:
        return ["spaced"]
    return ["compact"] if ":" in bare or "," in bare else []


def _objects(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The keys of each object, with the keys that lead to it."""
    if isinstance(value, dict):
        yield path, list(value)
        for key, part in value.items():
            yield from _objects(part, (*path, key))
    elif isinstance(value, list):
        for part in value:
            yield from _objects(part, path)


def _usual_order(objects: list[list[str]]) -> list[str]:
    """One that agrees with most of these objects on each pair of neighbours. There may be none."""
    uses = Counter(key for keys in objects for key in keys)
    pairs = Counter(
        pair for keys in objects for pair in pairwise(key for key in keys if uses[key] >= _FEWEST_USES)
    )
    sorter = TopologicalSorter[str]()
    for (first, second), count in pairs.items():
        if count > pairs[second, first]:
            sorter.add(second, first)
    try:
        return list(sorter.static_order())
    except CycleError:
        return []
