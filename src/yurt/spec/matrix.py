"""The axes of a matrix: listed values, or the paths that match a glob."""

from msgspec import Struct

from yurt.spec.document import Mapping, Node
from yurt.spec.faults import Note, printable
from yurt.spec.kinds import TEXT, Kind, Scope, list_of, record
from yurt.spec.patterns import PATTERNS
from yurt.workspace.globs import Globber, is_within


class Axis(Struct, frozen=True):
    values: tuple[str, ...]
    is_glob: bool = False
    warnings: list[Note] = []
    error: Note | None = None  # Why a glob has no values.

    @property
    def labels(self) -> tuple[str, ...]:
        """The values as they stand in jobs' names."""
        return tuple(map(printable, self.values)) if self.is_glob else self.values


_FILES = record(
    {
        "glob": PATTERNS.described("A value for each path that matches."),
        "exclude": PATTERNS.described("Patterns to leave out. A folder stands for all in it."),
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
    if values:
        warnings += [(node.line, f"glob: {each}; allow that, or exclude it") for each in errors]
        return Axis(tuple(sorted(values)), is_glob=True, warnings=warnings)
    if "glob" in patterns and not patterns["glob"] and not scope.faults:
        raise ValueError("there is no pattern, so the job would never run")
    wanted = printable(", ".join(patterns.get("glob", ())))
    cause = "'exclude' leaves out all that matches" if found["glob"] else "no file matches"
    message = "; ".join([f"{label}: {cause} {wanted}, so the job would never run", *errors[:3]])
    return Axis((), is_glob=True, error=(node.line, message))


def _read_axis(scope: Scope, node: Node, label: str) -> Axis:
    if isinstance(node, Mapping):
        return _read_files(scope, node, label)
    values: tuple[str, ...] = list_of(TEXT).read(scope, node, label)
    if not values:
        raise ValueError("there are no values, so the job would never run")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice; remove one")
    return Axis(values)


AXIS = Kind(_read_axis, {"anyOf": [list_of(TEXT).schema, _FILES.schema]})
