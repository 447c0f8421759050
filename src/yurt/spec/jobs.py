"""Job keys."""

import posixpath
import re
import shlex
from typing import Any

from yurt.spec import units
from yurt.spec.document import Mapping, Node, Sequence
from yurt.spec.kinds import (
    ANY_SCALAR,
    NAME,
    PLACEHOLDER,
    TEXT,
    Kind,
    Scope,
    as_mapping,
    as_scalar,
    list_of,
    map_of,
    not_blank,
    record,
    scalar,
)
from yurt.spec.model import DEFAULT_SHELL
from yurt.spec.paths import matches
from yurt.spec.workers import WORKER_KEYS, Layer, named_layers

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's limit for one argument.


def value_name(text: str) -> str:
    """The name of a var or a matrix key."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", text):
        raise ValueError(
            f"'{text}' cannot be part of a variable's name; use letters, digits, _ and -"
        )
    return text


def variable_for(source: str, name: str) -> str:
    """The environment variable through which a script reads vars.NAME or matrix.NAME."""
    return f"{'VAR' if source == 'vars' else 'MATRIX'}_{name.upper().replace('-', '_')}"


def variables(source: str, values: dict[str, str]) -> dict[str, str]:
    return {variable_for(source, name): value for name, value in values.items()}


def check_distinct(scope: Scope, source: str, mapping: Node) -> None:
    """Two names must not end up as one variable."""
    taken: dict[str, str] = {}
    for name, key in as_mapping(mapping).keys.items():
        variable = variable_for(source, name)
        if (other := taken.setdefault(variable, name)) != name:
            scope.faults.add(key.line, f"'{other}' and '{name}' are both ${variable}; rename one")


def _read_run(scope: Scope, node: Node, label: str) -> str | tuple[str, ...]:
    if isinstance(node, Sequence):
        if not node.items:
            raise ValueError("the list is empty; name a program")
        return tuple(scope.read(TEXT, item, label) or "" for item in node.items)
    if isinstance(node, Mapping):
        raise ValueError("expected a script or a list; quote a script that contains ': '")
    script = not_blank(as_scalar(node).text)
    for match in PLACEHOLDER.finditer(script):
        source, _, name = match[1].strip().partition(".")
        known = source in ("vars", "matrix")
        fix = f'read "${variable_for(source, name)}" instead' if known else "use a variable"
        scope.faults.add(node.line, f"run: {match[0]} is not filled in inside a script; {fix}")
    if len(script.encode()) > MAX_ARGUMENT_BYTES:
        raise ValueError("the script is over 128 KiB; put it in a file and run that")
    return script


def _read_shell(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    words = list_of(NAME).read(scope, node, label)
    return tuple(words if isinstance(node, Sequence) else shlex.split(" ".join(words)))


def _parse_workspace_path(text: str) -> str:
    path = posixpath.normpath(not_blank(text))
    if path.startswith("/") or path.split("/")[0] == "..":
        raise ValueError(f"'{text}' is outside the workspace; give a path below the file's folder")
    return path


def _parse_output(text: str) -> str:
    if (path := _parse_workspace_path(text)) == "." or "**" in path:
        raise ValueError(f"'{text}' is too wide; name a file or folder, with * for parts of a name")
    return path


_PATHS = list_of(scalar(_parse_workspace_path))
_FILES = record(
    {
        "glob": _PATHS.described("A value for each path that matches."),
        "exclude": _PATHS.described("Patterns to leave out."),
    },
    required=("glob",),
)


def _read_files(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    patterns = _FILES.read(scope, node, label)
    found = matches(scope.workspace, patterns.get("glob", ()))
    found -= matches(scope.workspace, patterns.get("exclude", ()))
    if "glob" in patterns and not found:
        wanted = ", ".join(patterns["glob"])
        raise ValueError(f"no file matches {wanted}, so the job would never run")
    if odd := [path for path in found if not path.isprintable()]:
        raise ValueError(f"{odd[0]!r} cannot name a job; rename or exclude it")
    return tuple(sorted(found))


def _read_axis(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    if isinstance(node, Mapping):
        return _read_files(scope, node, label)
    values: tuple[str, ...] = list_of(TEXT).read(scope, node, label)
    if not values:
        raise ValueError("there are no values, so the job would never run")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice; remove one")
    return values


MATRIX = map_of(Kind(_read_axis, {"anyOf": [list_of(TEXT).schema, _FILES.schema]}), value_name)
_WORDS = {"anyOf": [ANY_SCALAR, {"type": "array", "items": ANY_SCALAR}]}
COMMAND_KEYS = {
    "run": Kind(_read_run, _WORDS).described("A script, or a list to run with no shell."),
    "shell": Kind(_read_shell, _WORDS).described("Runs the script. Default: /bin/sh -e."),
    "worker": NAME.described("A named worker to start from."),
}
JOB = record(
    {
        **COMMAND_KEYS,
        "needs": list_of(NAME).described("Jobs that must succeed first."),
        # Read once for the whole family, before anything that may mention it.
        "matrix": Kind(lambda *_: None, MATRIX.schema).described("One job for each combination."),
        "timeout": scalar(units.parse_timeout).described("For each attempt, such as 10m."),
        "inputs": _PATHS.described("Paths or globs that it reads."),
        "outputs": list_of(scalar(_parse_output)).described("Paths that it produces."),
        "keep_outputs": scalar(units.parse_flag).described(
            "A retry sees the outputs that the failed attempt made, as checkpoints."
        ),
        **WORKER_KEYS,
    },
    required=("run",),
)


def base_layers(
    scope: Scope, workers: Mapping, node: Mapping, values: dict[str, Any]
) -> list[Layer]:
    """Of the named worker that a job or a pool starts from."""
    if "worker" not in values:
        return []
    return named_layers(scope, workers, values["worker"], node.values["worker"].line)


def read_command(scope: Scope, node: Mapping, values: dict[str, Any]) -> tuple[str, ...]:
    command = values.get("run", ())
    if isinstance(command, str):
        return (*(values.get("shell") or DEFAULT_SHELL), "-c", command)
    if "shell" in values and command:
        message = "shell: a list under 'run' runs with no shell; remove 'shell', or write a script"
        scope.faults.add(node.values["shell"].line, message)
    return tuple(command)
