"""The axes of a matrix: listed values, the paths that match a glob, or the lines of a file."""

import re

from msgspec import Struct
from msgspec.structs import replace

from yurt.errors import InputError
from yurt.spec import units
from yurt.spec.document import Mapping, Node
from yurt.spec.faults import Note, printable
from yurt.spec.kinds import TEXT, Kind, Scope, list_of, record, scalar
from yurt.spec.patterns import FOLDER, PATTERNS
from yurt.spec.text import read_text
from yurt.workspace.globs import Globber, is_within

NEVER_RUNS = ", so the job would never run"
MOST_LINES_BYTES = 64 * units.MIB


class Axis(Struct, frozen=True):
    values: tuple[str, ...]
    patterns: tuple[str, ...] = ()  # Of the files that the values come from.
    is_glob: bool = False
    late: bool | None = None  # None leaves it to the outputs of the job's needs.
    warnings: list[Note] = []
    error: Note | None = None  # Why it has no values.
    is_broken: bool = False  # And that is not just because there are none.

    @property
    def labels(self) -> tuple[str, ...]:
        """The values as they stand in jobs' names."""
        return tuple(map(printable, self.values)) if self.patterns else self.values


_LATE = scalar(units.parse_flag).described("Read it only once the job's needs have succeeded.")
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
    patterns, globber = _FILES.read(scope, node, label), Globber(scope.workspace)
    found: dict[str, set[str]] = {"glob": set(), "exclude": set()}
    warnings, unreadable = [], {}
    for key, paths in found.items():
        for pattern in patterns.get(key, ()):
            paths |= (matched := globber.match(pattern))
            if not matched:
                problem = f"no file matches {printable(pattern)}; correct or remove it"
                warnings.append((node.values[key].line, f"{key}: {problem}"))
        if key == "glob":
            unreadable = dict(globber.errors)
    values, excluded = found["glob"], found["exclude"]
    if excluded:
        values = {path for path in values if not is_within(path, excluded)}
    errors = [
        f"cannot read {printable(path)}: {reason}"
        for path, reason in sorted(unreadable.items())
        if not is_within(path, excluded)
    ]
    axis = Axis(tuple(sorted(values)), patterns.get("glob", ()), True, patterns.get("late"))
    if values:
        warnings += [(node.line, f"glob: {each}; allow that, or exclude it") for each in errors]
        return replace(axis, warnings=warnings)
    if "glob" in patterns and not patterns["glob"] and not scope.faults:
        raise ValueError("there is no pattern, so the job would never run")
    wanted = printable(", ".join(patterns.get("glob", ())))
    cause = "'exclude' leaves out all that matches" if found["glob"] else "no file matches"
    message = "; ".join([f"{label}: {cause} {wanted}{NEVER_RUNS}", *errors[:3]])
    return replace(axis, error=(node.line, message), is_broken=bool(errors))


def _read_lines(scope: Scope, node: Mapping, label: str) -> Axis | None:
    if "lines" not in (keys := _LINES.read(scope, node, label)):
        return None
    axis = Axis((), (file := keys["lines"],), late=keys.get("late"))
    try:
        text = read_text(scope.workspace / file, limit=MOST_LINES_BYTES).text
        if "\0" in text:
            raise InputError(f"{printable(file)} is not text: it holds a NUL character")
    except InputError as error:
        return replace(axis, error=(node.line, f"{label}: {error}"), is_broken=True)
    if values := tuple(dict.fromkeys(filter(None, map(str.strip, re.split(r"[\r\n]", text))))):
        return replace(axis, values=values)
    return replace(axis, error=(node.line, f"{label}: {printable(file)} is empty{NEVER_RUNS}"))


def _read_axis(scope: Scope, node: Node, label: str) -> Axis | None:
    if isinstance(node, Mapping):
        return (_read_lines if "lines" in node.values else _read_files)(scope, node, label)
    values: tuple[str, ...] = list_of(TEXT).read(scope, node, label)
    if not values:
        raise ValueError("there are no values, so the job would never run")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice; remove one")
    return Axis(values)


AXIS = Kind(_read_axis, {"anyOf": [list_of(TEXT).schema, _FILES.schema, _LINES.schema]})
