"""A matrix: the combinations of its axes, less `exclude`, plus `include`."""

import itertools
import math
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import suggest
from yurt.base.printing import printable
from yurt.config.document.kinds import TEXT, Scope, as_mapping, map_of, value_name
from yurt.config.document.nodes import Mapping, Node, Sequence
from yurt.config.keys.axes import AXIS, Axis

_AXES = map_of(AXIS, value_name)
_COMBINATION = map_of(TEXT, value_name)
_ADJUSTMENTS = {
    "include": "Whole combinations to add.",
    "exclude": "Combinations to leave out. One with only some keys stands for all that have them.",
}
MATRIX_SCHEMA = _AXES.schema | {
    "properties": {
        key: {"description": text, "type": "array", "items": _COMBINATION.schema}
        for key, text in _ADJUSTMENTS.items()
    }
}


class Matrix(Struct, frozen=True):
    axes: dict[str, Axis]
    include: list[dict[str, str]]
    exclude: list[dict[str, str]]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self.axes or self.include[0])

    @property
    def most_jobs(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes.values()) + len(self.include)

    def combinations(self, family: str) -> list[tuple[str, tuple[str, ...]]]:
        """Each job's name, and its values in the order of the keys."""
        keys, axes = self.keys, self.axes.values()
        labels = ([f"{key}={label}" for label in axis.labels] for key, axis in self.axes.items())
        names = [f"{family}[{','.join(pairs)}]" for pairs in itertools.product(*labels)]
        # Files' names may hold commas, and any value may look like another's escapes.
        may_clash = any(axis.patterns or axis.labels != axis.values for axis in axes)
        if may_clash and len(set(names)) < len(names):
            seen = Counter[str]()
            for index, name in enumerate(names):
                seen[name] += 1
                names[index] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        product = itertools.product(*(axis.values for axis in axes))
        found = dict(zip(product, names, strict=True)) if axes else {}
        for unwanted in self.exclude:
            places = [(keys.index(key), value) for key, value in unwanted.items()]
            found = {
                values: name
                for values, name in found.items()
                if any(values[index] != value for index, value in places)
            }
        for added in self.include:
            name = f"{family}[{','.join(f'{key}={printable(added[key])}' for key in keys)}]"
            found.setdefault(tuple(added[key] for key in keys), name)
        return [(name, values) for values, name in found.items()]


def read_matrix(scope: Scope, node: Node, label: str) -> Matrix | None:
    """The matrix, or None after a fault."""
    mapping, faults_before = as_mapping(node), len(scope.faults)
    for key, value in mapping.values.items():
        if problem := _misshapen(key, value):
            scope.report(mapping.keys[key], f"{label}.{key}: {problem}")
            return None
    lists = {
        key: listed.items
        for key in _ADJUSTMENTS
        if isinstance(listed := mapping.values.get(key), Sequence)
    }
    others = {key: value for key, value in mapping.values.items() if key not in lists}
    axes: dict[str, Axis] = _AXES.read(scope, replace(mapping, values=others), label)
    read = {
        key: [scope.read(_COMBINATION, item, f"{label}.{key}") or {} for item in items]
        for key, items in lists.items()
    }
    if len(axes) < len(others) or (lists and len(scope.faults) > faults_before):
        return None
    if not (axes or lists.get("include")):
        raise ValueError("there is nothing to exclude from; list a key's values, as in py: [3.13]")
    matrix = Matrix(axes, read.get("include", []), read.get("exclude", []))
    problems = [
        (item.line, f"{label}.{key}: {problem}")
        for key, items in lists.items()
        for item, combination in zip(items, read[key], strict=True)
        if (problem := _problem_with(combination, matrix, is_added=key == "include"))
    ]
    for line, message in problems:
        scope.faults.add(line, message)
    return None if problems else matrix


def _misshapen(key: str, node: Node) -> str | None:
    items = node.items if isinstance(node, Sequence) else []
    are_combinations = [isinstance(item, Mapping) for item in items]
    if key in _ADJUSTMENTS and not (isinstance(node, Sequence) and all(are_combinations)):
        return "write a list of combinations, as in [{py: 3.13}]; to list values, use another name"
    if key not in _ADJUSTMENTS and any(are_combinations):
        return f"only 'include' and 'exclude' take combinations; {suggest(key, _ADJUSTMENTS)}"
    return None


def _problem_with(combination: dict[str, str], matrix: Matrix, *, is_added: bool) -> str | None:
    if not combination:
        return "give a key and a value, as in {py: 3.13}"
    for key, value in combination.items():
        if key not in matrix.keys:
            return f"unknown matrix key '{key}'; {suggest(key, matrix.keys)}"
        axis = matrix.axes.get(key, Axis(()))
        if not (is_added or axis.patterns or value in axis.values):
            return f"{key} is never '{value}'; {suggest(value, axis.values)}"
    if is_added and (missing := [key for key in matrix.keys if key not in combination]):
        return f"'{missing[0]}' is missing; each entry is a whole combination"
    return None
