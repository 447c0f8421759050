"""A matrix: the combinations of its axes, less `exclude`, plus `include`.

An axis has listed values, the paths that match a glob, or the lines of a file.
"""

import itertools
import math
import os
import re
from collections import Counter
from itertools import takewhile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base import units
from yurt.base.errors import InputError, suggest
from yurt.base.faults import Note, place
from yurt.base.printing import printable
from yurt.base.text import read_text
from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, map_of, record
from yurt.config.document.nodes import MAX_JOBS, Mapping, Node, Sequence, as_mapping
from yurt.config.keys.patterns import ADD_REQUIRED_FALSE, FOLDER, PATTERNS, optional_in
from yurt.files.globs import WILDCARD, Globber, is_within

NEVER_RUNS = ", so the job would never run"
MOST_LINES_BYTES = 64 * units.MIB


class Gap(Struct, frozen=True):
    """Why an axis has no values, or not all of them."""

    line: int
    message: str  # The wording for a matrix that is read with the file.
    late_message: str  # The wording for a late matrix, which may be empty.
    is_fault: bool = True  # False if there is merely nothing to do.


def _nothing_to_do(line: int, cause: str) -> Gap:
    return Gap(line, cause + NEVER_RUNS, cause, is_fault=False)


class Axis(Struct, frozen=True):
    values: tuple[str, ...]
    patterns: tuple[str, ...] = ()  # The files that the values come from.
    is_glob: bool = False
    late: bool | None = None  # Unless it is set, the outputs of the job's needs decide.
    warnings: list[Note] = []
    gap: Gap | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The values as they stand in jobs' names."""
        return tuple(map(printable, self.values))


_LATE = kinds.FLAG.described("Read it only once the job's needs have succeeded.")
_LINES = record({"lines": FOLDER.described("A file with a value on each line."), "late": _LATE})
_FILES = record(
    {
        "glob": PATTERNS.described("A value for each path that matches."),
        "exclude": PATTERNS.described("Patterns to leave out. A folder stands for all in it."),
        "late": _LATE,
    },
    required=("glob",),
)


def _read_files(scope: Scope, node: Mapping, label: str) -> Axis:
    keys, globber = _FILES.read(scope, node, label), Globber(scope.workspace)
    if "glob" in keys and not keys["glob"] and not scope.faults:
        raise ValueError("there is no pattern, so the job would never run")
    optional = optional_in(scope, node, "glob", "exclude")
    wanted = {pattern: globber.match(pattern) for pattern in keys.get("glob", ())}
    unreadable = dict(globber.errors)
    unwanted = {pattern: globber.match(pattern) for pattern in keys.get("exclude", ())}
    matched, excluded = set[str]().union(*wanted.values()), set[str]().union(*unwanted.values())
    values = {path for path in matched if not is_within(path, excluded)} if excluded else matched
    warnings = [
        (node.values["exclude"].line, f"exclude: no file matches {printable(pattern)}")
        for pattern, paths in unwanted.items()
        if not (paths or pattern in optional)
    ]
    axis = Axis(tuple(sorted(values)), tuple(wanted), True, keys.get("late"), warnings)
    errors = [
        f"cannot read {printable(path)}: {reason}; allow that, or exclude it"
        for path, reason in sorted(unreadable.items())
        if not is_within(path, excluded)
    ]
    unmatched = [
        pattern
        for pattern, paths in wanted.items()
        if not (paths or pattern in optional or _is_in_empty_folder(scope.workspace, pattern))
    ]

    def message(ending: str) -> str:
        first = [f"no file matches {printable(', '.join(unmatched))}{ending}"] if unmatched else []
        return f"{label}: {'; '.join([*first, *errors][:4])}"

    if unmatched or errors:
        fixed = message(f"; correct it, {ADD_REQUIRED_FALSE}")
        return replace(axis, gap=Gap(node.line, fixed if values else message(NEVER_RUNS), fixed))
    if values:
        return axis
    cause = "'exclude' leaves out all that matches" if matched else "no file matches"
    cause = f"{label}: {cause} {printable(', '.join(wanted))}"
    return replace(axis, gap=_nothing_to_do(node.line, cause))


def _is_in_empty_folder(workspace: Path, pattern: str) -> bool:
    """Whether the pattern looks in an empty folder: no work to do, but no fault either."""
    folder = takewhile(lambda part: not WILDCARD.search(part), pattern.split("/")[:-1])
    try:
        return not os.listdir(workspace.joinpath(*folder))
    except OSError:
        return False


def _read_lines(scope: Scope, node: Mapping, label: str) -> Axis | None:
    if "lines" not in (keys := _LINES.read(scope, node, label)):
        return None
    file = keys["lines"]
    axis = Axis((), (file,), late=keys.get("late"))
    try:
        text = read_text(scope.workspace / file, limit=MOST_LINES_BYTES)
        if "\0" in text:
            raise InputError(f"{printable(file)} is not text: it holds a NUL character")
    except InputError as error:
        return replace(axis, gap=Gap(node.line, f"{label}: {error}", f"{label}: {error}"))
    values: dict[str, None] = {}
    for line in re.finditer(r"\S[^\r\n]*", text):
        values[line[0].rstrip()] = None
        if len(values) > MAX_JOBS:
            where = place(scope.workspace / file, text.count("\n", 0, line.start()) + 1)
            raise ValueError(f"{where}: more values than the limit of {MAX_JOBS:,} jobs")
    if values:
        return replace(axis, values=tuple(values))
    return replace(axis, gap=_nothing_to_do(node.line, f"{label}: {printable(file)} is empty"))


def _read_axis(scope: Scope, node: Node, label: str) -> Axis | None:
    if isinstance(node, Mapping):
        return (_read_lines if "lines" in node.values else _read_files)(scope, node, label)
    values: tuple[str, ...] = list_of(kinds.TEXT).read(scope, node, label)
    if not values:
        raise ValueError("there are no values, so the job would never run")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice; remove one")
    return Axis(values)


_AXIS = ValueKind(_read_axis, {"anyOf": [list_of(kinds.TEXT).schema, _FILES.schema, _LINES.schema]})
_AXES = map_of(_AXIS, kinds.value_name)
_COMBINATION = map_of(kinds.TEXT, kinds.value_name)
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
