"""Job keys."""

import shlex
from typing import Any

from yurt.spec import foreign_keys, units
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
    not_blank,
    one_of,
    record,
    scalar,
)
from yurt.spec.matrix import MATRIX_SCHEMA
from yurt.spec.model import EnvFile, When
from yurt.spec.patterns import FOLDER, OUTPUTS, PATTERNS
from yurt.spec.scripts import DEFAULT_SHELL
from yurt.spec.workers import WORKER_KEYS, Layer, named_layers

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's limit for one argument.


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


def _read_env_file(scope: Scope, node: Node, label: str) -> EnvFile | None:
    if not isinstance(node, Mapping):
        return EnvFile(NAME.read(scope, node, label))
    values = _ENV_FILE.read(scope, node, label)
    return EnvFile(**values) if "path" in values else None


def _read_cache(scope: Scope, node: Node, label: str) -> Any:
    if isinstance(node, Mapping | Sequence):
        raise ValueError("write 'cache: true', with 'inputs' and 'outputs' beside it")
    return _FLAG.read(scope, node, label)


def _search_folder(text: str) -> str:
    if ":" in not_blank(text) or "$" in text:
        raise ValueError(f"'{text}' is not one folder; list only those to add, with no variables")
    return text


_FLAG = scalar(units.parse_flag)
_ENV_FILE = record({"path": NAME, "required": _FLAG}, required=("path",))
_WORDS = {"anyOf": [ANY_SCALAR, {"type": "array", "items": ANY_SCALAR}]}
COMMAND_KEYS = {
    "run": Kind(_read_run, _WORDS).described("A script, or a list to run with no shell."),
    "shell": Kind(_read_shell, _WORDS).described(
        "Runs the script. Default: its #! line, or /bin/sh -e."
    ),
    "worker": NAME.described("A named worker to start from."),
}
# These may also stand at the top level, for every job.
SHARED_KEYS = {
    "env": WORKER_KEYS["env"],
    "shell": COMMAND_KEYS["shell"],
    "env_file": list_of(Kind(_read_env_file, {"anyOf": [ANY_SCALAR, _ENV_FILE.schema]})).described(
        "Files of NAME=VALUE lines. 'env' wins over them."
    ),
    "path": list_of(scalar(_search_folder)).described("Folders to put before PATH."),
}
CONTROL_KEYS = {
    "after": list_of(TEXT).described("Jobs to wait for if they are selected, however they end."),
    "when": one_of(*(each.value for each in When)).described("When it runs. Default: success."),
    "allow_failure": _FLAG.described("If it fails, its dependents run and the run succeeds."),
    "max_parallel": scalar(units.parse_count).described("Most jobs of its matrix at one time."),
    "lock": list_of(NAME).described("No two jobs with this lock run at once, in any run."),
    "cache": Kind(_read_cache, ANY_SCALAR).described("Not run while its key is unchanged."),
}
GATHERING_KEYS = frozenset(("needs", "after", "when", "matrix", "description"))
JOB = record(
    {
        **COMMAND_KEYS,
        **SHARED_KEYS,
        **CONTROL_KEYS,
        "description": TEXT.described("For 'yurt list'."),
        "args": list_of(TEXT).described('Its "$@", unless others follow -- on the command line.'),
        "dir": FOLDER.described("Where it starts. Default: the workspace."),
        "needs": list_of(TEXT).described("Jobs that must succeed first."),
        # Read once for the whole family, before anything that may mention it.
        "matrix": Kind(lambda *_: None, MATRIX_SCHEMA).described("One job for each combination."),
        "timeout": scalar(units.parse_timeout).described("For each attempt, such as 10m."),
        "inputs": PATTERNS.described("Paths or globs that it reads."),
        "outputs": OUTPUTS.described("Paths that it produces."),
        "keep_outputs": _FLAG.described(
            "A retry sees the outputs that the failed attempt made, as checkpoints."
        ),
        **WORKER_KEYS,
    },
    hints=foreign_keys.IN_JOB,
)
JOB.schema["anyOf"] = [{"required": ["run"]}, {"required": ["needs"]}]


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
