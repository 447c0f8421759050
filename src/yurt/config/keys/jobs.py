"""The keys of a job."""

from typing import Any

from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, record, scalar
from yurt.config.document.nodes import Mapping, Node, Sequence, as_mapping
from yurt.config.keys import foreign_keys
from yurt.config.keys.commands import COMMAND_KEYS
from yurt.config.keys.matrix import MATRIX_SCHEMA
from yurt.config.keys.patterns import FOLDER, INPUTS, OUTPUTS
from yurt.config.keys.words import ARGUMENTS
from yurt.config.keys.workers import WORKER_KEYS
from yurt.config.names import variable_for
from yurt.model.jobs import EnvFile, When


def check_distinct(scope: Scope, source: str, mapping: Node) -> None:
    """Report two names that would end up as one variable."""
    taken: dict[str, str] = {}
    for name, key in as_mapping(mapping).keys.items():
        variable = variable_for(source, name)
        if (other := taken.setdefault(variable, name)) != name:
            scope.report(key, f"'{other}' and '{name}' are both ${variable}; rename one")


def _read_env_file(scope: Scope, node: Node, label: str) -> EnvFile | None:
    if not isinstance(node, Mapping):
        return EnvFile(kinds.NAME.read(scope, node, label))
    values = _ENV_FILE.read(scope, node, label)
    return EnvFile(**values) if "path" in values else None


def _read_cache(scope: Scope, node: Node, label: str) -> Any:
    if isinstance(node, Mapping | Sequence):
        raise ValueError("write 'cache: true', with 'inputs' and 'outputs' beside it")
    return kinds.FLAG.read(scope, node, label)


def _search_folder(text: str) -> str:
    if ":" in kinds.not_blank(text) or "$" in text:
        raise ValueError(f"'{text}' is not one folder; list only those to add, with no variables")
    return text


_ENV_FILE = record({"path": kinds.NAME, "required": kinds.FLAG}, required=("path",))
# Keys that may also stand at the top level, for every job.
SHARED_KEYS = {
    "env": WORKER_KEYS["env"],
    "shell": COMMAND_KEYS["shell"],
    "env_file": list_of(
        ValueKind(_read_env_file, {"anyOf": [kinds.ANY_SCALAR, _ENV_FILE.schema]})
    ).described("Files of NAME=VALUE lines. 'env' wins over them."),
    "path": list_of(scalar(_search_folder)).described("Folders to put before PATH."),
}
CONTROL_KEYS = {
    "after": list_of(kinds.TEXT).described(
        "Jobs to wait for if they are selected, however they end."
    ),
    "when": kinds.one_of(*(when.value for when in When)).described(
        "When it runs. Default: success."
    ),
    "allow_failure": kinds.FLAG.described("If it fails, its dependents run and the run succeeds."),
    "max_parallel": kinds.COUNT.described("Most jobs of its matrix at one time."),
    "lock": list_of(kinds.NAME).described("No two jobs with this lock run at once, in any run."),
    "cache": ValueKind(_read_cache, kinds.ANY_SCALAR).described(
        "Not run while its key is unchanged."
    ),
}
GATHERING_KEYS = frozenset(("needs", "after", "when", "matrix", "description"))
JOB = record(
    {
        **COMMAND_KEYS,
        **SHARED_KEYS,
        **CONTROL_KEYS,
        "description": kinds.TEXT.described("For 'yurt list'."),
        "args": ARGUMENTS.described('Its "$@", unless others follow -- on the command line.'),
        "dir": FOLDER.described("Where it starts. Default: the workspace."),
        "needs": list_of(kinds.TEXT).described("Jobs that must succeed first."),
        # Read once for the whole family, before anything that may mention it.
        "matrix": ValueKind(lambda *_: None, MATRIX_SCHEMA).described(
            "One job for each combination."
        ),
        "timeout": kinds.TIMEOUT.described("For each attempt, such as 10m."),
        "inputs": INPUTS.described("Paths or globs that it reads. '!PATTERN' leaves some out."),
        "outputs": OUTPUTS.described("Paths that it produces. '!PATTERN' leaves some out."),
        "keep_outputs": kinds.FLAG.described(
            "A retry sees the outputs that the failed attempt made, as checkpoints."
        ),
        **WORKER_KEYS,
    },
    hints=foreign_keys.IN_JOB,
)
JOB.schema["anyOf"] = [{"required": ["run"]}, {"required": ["needs"]}]
