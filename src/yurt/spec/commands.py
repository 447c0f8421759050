"""The keys that say what a job, a pool or a service runs."""

import shlex
from typing import Any

from yurt.spec.document import Mapping, Node, Sequence
from yurt.spec.kinds import (
    ANY_SCALAR,
    NAME,
    PLACEHOLDER,
    TEXT,
    Kind,
    Scope,
    as_scalar,
    list_of,
    not_blank,
)
from yurt.spec.scripts import DEFAULT_SHELL

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's limit for one argument.


def variable_for(source: str, name: str) -> str:
    """The environment variable through which a script reads vars.NAME or matrix.NAME."""
    return f"{'VAR' if source == 'vars' else 'MATRIX'}_{name.upper().replace('-', '_')}"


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
        if name.startswith("services."):
            fix = 'read "$YURT_SERVICE_<NAME>_PORT_<PORT>" instead'
        scope.faults.add(node.line, f"run: {match[0]} is not filled in inside a script; {fix}")
    if len(script.encode()) > MAX_ARGUMENT_BYTES:
        raise ValueError("the script is over 128 KiB; put it in a file and run that")
    return script


def _read_shell(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    words = list_of(NAME).read(scope, node, label)
    return tuple(words if isinstance(node, Sequence) else shlex.split(" ".join(words)))


_WORDS = {"anyOf": [ANY_SCALAR, {"type": "array", "items": ANY_SCALAR}]}
COMMAND_KEYS = {
    "run": Kind(_read_run, _WORDS).described("A script, or a list to run with no shell."),
    "shell": Kind(_read_shell, _WORDS).described(
        "Runs the script. Default: its #! line, or /bin/sh -e."
    ),
    "worker": NAME.described("A named worker to start from."),
}


def read_command(scope: Scope, node: Mapping, values: dict[str, Any]) -> tuple[str, ...]:
    command = values.get("run", ())
    if isinstance(command, str):
        return (*(values.get("shell") or DEFAULT_SHELL), "-c", command)
    if "shell" in values and command:
        message = "shell: a list under 'run' runs with no shell; remove 'shell', or write a script"
        scope.faults.add(node.values["shell"].line, message)
    return tuple(command)
