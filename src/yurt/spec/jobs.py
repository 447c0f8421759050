"""Job keys, and the jobs that one entry under `jobs` stands for."""

import itertools
import math
import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from yurt.spec import units
from yurt.spec.document import Mapping, Node, Sequence, mentions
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
from yurt.spec.model import DEFAULT_SHELL, Job, Site, WorkerSpec
from yurt.spec.workers import WORKER_KEYS, Layer, combine, named_layers

MAX_JOBS = 250_000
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


def _read_axis(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    values: tuple[str, ...] = list_of(TEXT).read(scope, node, label)
    if not values:
        raise ValueError("there are no values, so the job would never run")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice; remove one")
    return values


_MATRIX = map_of(Kind(_read_axis, list_of(TEXT).schema), value_name)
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
        "matrix": Kind(lambda *_: None, _MATRIX.schema).described("One job for each combination."),
        "timeout": scalar(units.parse_timeout).described("For each attempt, such as 10m."),
        "inputs": list_of(scalar(_parse_workspace_path)).described("Paths or globs that it reads."),
        "outputs": list_of(scalar(_parse_output)).described("Paths that it produces."),
        **WORKER_KEYS,
    },
    required=("run",),
)


def read_family(
    scope: Scope, workers: Mapping, family: str, node: Mapping, line: int
) -> Iterator[Job]:
    """The jobs of one entry. After a fault they are good only for finding more faults."""
    shared = variables("vars", scope.vars)
    axes = _read_matrix(scope, node)
    if not axes:
        # With a faulty matrix, its placeholders are not reported on top of that.
        matrix: dict[str, str] | None = None if axes is None else {}
        job = _read_job(Scope(scope.faults, scope.vars, matrix), workers, family, node, line)
        yield msgspec.structs.replace(job, env=shared)
        return
    varies = mentions(node, "matrix.") or ("worker" in node.values and mentions(workers, "matrix."))
    template = None
    for values in itertools.product(*axes.values()):
        matrix = dict(zip(axes, values, strict=True))
        if template is None or varies:
            template = _read_job(
                Scope(scope.faults, scope.vars, matrix), workers, family, node, line
            )
        label = ",".join(f"{key}={value}" for key, value in matrix.items())
        env = shared | variables("matrix", matrix)
        yield msgspec.structs.replace(template, name=f"{family}[{label}]", env=env)


def _read_matrix(scope: Scope, job: Mapping) -> dict[str, tuple[str, ...]] | None:
    """The matrix's values by key: empty if there is none, None if it has a fault."""
    if (node := job.values.get("matrix")) is None:
        return {}
    outside = Scope(scope.faults, scope.vars, {})
    axes: dict[str, tuple[str, ...]] | None = outside.read(_MATRIX, node, "matrix")
    if axes is None or len(axes) < len(as_mapping(node).values):
        return None
    check_distinct(scope, "matrix", node)
    if (count := math.prod(map(len, axes.values()))) > MAX_JOBS:
        scope.faults.add(node.line, f"matrix: {count:,} jobs are over the limit of {MAX_JOBS:,}")
        return None
    return axes


def read_worker(
    scope: Scope,
    workers: Mapping,
    owner: str,
    node: Mapping,
    values: dict[str, Any],
    **defaults: Any,
) -> tuple[WorkerSpec, dict[str, Site]]:
    """The worker of a job or a pool: the named one, with its own keys on top."""
    layers = []
    if "worker" in values:
        layers = named_layers(scope, workers, values["worker"], node.values["worker"].line)
    return combine(scope, [*layers, Layer(owner, node, values)], **defaults)


def read_command(scope: Scope, node: Mapping, values: dict[str, Any]) -> tuple[str, ...]:
    command = values.get("run", ())
    if isinstance(command, str):
        return (*(values.get("shell") or DEFAULT_SHELL), "-c", command)
    if "shell" in values and command:
        message = "shell: a list under 'run' runs with no shell; remove 'shell', or write a script"
        scope.faults.add(node.values["shell"].line, message)
    return tuple(command)


def _read_job(scope: Scope, workers: Mapping, family: str, node: Mapping, line: int) -> Job:
    values = JOB.read(scope, node, f"job {family}")
    worker, sites = read_worker(scope, workers, f"job {family}", node, values)
    return Job(
        name=family,
        family=family,
        command=read_command(scope, node, values),
        worker=worker,
        needs=tuple(dict.fromkeys(values.get("needs", ()))),
        timeout=values.get("timeout"),
        inputs=values.get("inputs"),
        outputs=values.get("outputs", ()),
        line=line,
        memory_site=sites.get("memory"),
        memory_max_site=sites.get("memory_max"),
    )
