"""Which columns have which roles: those that the user names, or else the one shape that fits the table."""

from collections.abc import Mapping
from typing import NamedTuple

from numbaformer.data import names
from numbaformer.data.columns import Column
from numbaformer.data.roles import Role, Schema, Shape
from numbaformer.errors import InputError


class Merit(NamedTuple):
    """Of a shape as the reading of a table. The fields are compared in this order."""

    recalled: int = 0  # roles whose columns the model was trained on
    is_natural: bool = True  # no note was taken for a role, and no number for a text
    keeps_objects: bool = (
        True  # an object is an answer as a whole, even if a field of it has an answer's name
    )
    evident: int = 0  # roles that were told by their names or their cells
    certainty: int = 0  # less one for each role that was told only by its place


class Binding(NamedTuple):
    shape: Shape
    columns: dict[str, list[Column]]  # for each role. Several are joined, unless it takes many
    merit: Merit = Merit()

    @property
    def used(self) -> list[Column]:
        return [column for role in self.shape.roles for column in self.columns[role.name]]

    @property
    def titles(self) -> list[str]:
        """As `--columns` would give them."""
        found = []
        for role in self.shape.roles:
            titles = [column.title for column in self.columns[role.name]]
            found += titles if role.takes_many else ["+".join(titles)]
        return found


def bind_chosen(chosen: list[list[Column]], schema: Schema) -> Binding:
    """Of the shapes with this many roles, the first that the cells agree with, or else the last."""
    binding = None
    for shape in schema.shapes:
        *single, last = shape.roles
        rest = chosen[len(single) :]
        if len(rest) != 1 and not (rest and last.takes_many):
            continue
        groups = [*chosen[: len(single)], [column for group in rest for column in group]]
        found = Binding(shape, {role.name: group for role, group in zip(shape.roles, groups, strict=True)})
        finders = [(role.find, found.columns[role.name]) for role in shape.roles if role.find]
        if all(find(group) == group for find, group in finders):
            return found
        binding = binding if last.takes_many else found
    if binding is None:
        raise InputError(f"--columns takes {schema.usage} here, not {len(chosen)} column(s)")
    return binding


def bind(columns: list[Column], schema: Schema, remembered: Mapping[str, list[Column]]) -> Binding | None:
    """The shape with the most evidence. `remembered` has the columns that a model was trained on, by role."""
    parents = {column.parent for column in columns}
    inner = [column for column in columns if column.key not in parents]
    # The languages of a translation are two texts, and not one object.
    lifted = {column.parent for column in inner if column.name.casefold() in names.LANGUAGES}
    whole = [each for each in columns if each.parent in lifted or not (each.parent or each.key in lifted)]
    bindings = []
    for shape in schema.shapes:
        views = [whole, inner] if any(role.takes_objects for role in shape.roles) else [inner]
        bindings += [found for view in views if (found := _bind_shape(view, shape, remembered))]
    return max(bindings, key=lambda binding: binding.merit, default=None)


def _bind_shape(
    columns: list[Column], shape: Shape, remembered: Mapping[str, list[Column]]
) -> Binding | None:
    bound = {role.name: remembered[role.name] for role in shape.roles if role.name in remembered}
    recalled = len(bound)
    taken = {column for group in remembered.values() for column in group}
    free = [column for column in columns if column not in taken] if recalled else list(columns)

    def give(role: Role, group: list[Column]) -> None:
        bound[role.name] = group
        given = set(group)
        free[:] = [column for column in free if column not in given]

    # 1. By their names.
    for role in shape.roles:
        if role.name not in bound and (group := _named(role, free)):
            give(role, group)
    is_named = bool(bound)
    evidence = len(bound)

    # 2. By their cells.
    left = [role for role in shape.roles if role.name not in bound]
    for role in reversed(left):  # a target is the easier to tell
        useful = [column for column in free if not column.is_harmless]
        offered = useful if len(useful) >= len(left) else [column for column in free if not column.is_id]
        group = role.find(offered or free) if role.find and free else []
        if len(group) == 1 or (group and role.takes_many):
            give(role, group)
            evidence += 1

    # 3. By their places, if no other column could be meant.
    placed = [role for role in left if role.name not in bound]
    group = _what_is_left(free, len(placed), is_named) if placed else []
    if shape.takes_first and not any(column.name for column in columns):
        group = group[: len(placed)]
    if len(group) != len(placed) or not all(role.suits(c) for role, c in zip(placed, group, strict=True)):
        return None
    for role, column in zip(placed, group, strict=True):
        give(role, [column])

    is_stretched = any(bound[role.name][0].is_note for role in left)
    is_stretched |= any(column.holds_numbers for column in group)
    splits_object = shape.roles[-1].takes_objects and len({group[0].parent for group in bound.values()}) > 1
    return Binding(shape, bound, Merit(recalled, not is_stretched, not splits_object, evidence, -len(placed)))


def _named(role: Role, columns: list[Column]) -> list[Column]:
    """Nothing, if two columns have names that are as good."""
    columns = [column for column in columns if column.parent not in ("meta", "metadata")]
    for pattern in role.called:
        found = [column for column in columns if column.is_called(pattern)]
        found = [each for each in found if not each.parent] or found
        if role.find and found:
            found = role.find(found)
        if found:
            return found if len(found) == 1 or role.takes_many else []
    return []


def _what_is_left(columns: list[Column], count: int, is_named: bool) -> list[Column]:
    """Those that hold words, or if they are too few, also notes, numbers and at last ids."""
    no_ids = [column for column in columns if not column.is_id]
    worded = [column for column in no_ids if not (column.holds_numbers or column.holds_flags)]
    no_notes = [column for column in worded if not column.is_note]
    useful = [column for column in no_notes if not column.is_constant]
    for offered in (useful, no_notes, worded, no_ids):
        if len(offered) >= count:
            return offered
    return [] if is_named else list(columns)
