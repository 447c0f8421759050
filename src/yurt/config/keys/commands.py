"""The keys that say what is run, and the scripts that would not do what their authors meant."""

import os
import re
import shlex
from itertools import pairwise, takewhile
from typing import Any

from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of
from yurt.config.document.nodes import Mapping, Node, Scalar, Sequence, as_scalar
from yurt.config.keys.words import ARGUMENTS, WORD_SCHEMA, check_one_command
from yurt.config.names import variable_for
from yurt.model.scripts import DEFAULT_SHELL, SHEBANG, interpreter_in, with_errexit

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's limit for one argument.
_ANCHOR_OR_TAG = r"\A(?:[&!]\S*\s+|#.*\s+)*"
_NOT_CODE = r"""(?sx)
    \\. | '[^']*' | "(?:\\.|\$\([^()]*\)|[^"\\])*+" | (?<![^\s;])\#[^\n]*
    | <<-?[ \t]*['"\\]?([^\s'";|&<>()]+) .*? (?:\n\t*\1(?=\n)|\Z)
"""
_BASHISM = r"""(?mx)
    (?:^|[;&|({!]|\b(?:if|elif|while|until|then|else|do))[ \t]*(\[\[)\s | (?<![&<>])(&>)
"""


def _read_run(scope: Scope, node: Node, label: str) -> str | tuple[str, ...]:
    if isinstance(node, Sequence):
        if not node.items:
            raise ValueError("the list is empty; name a program")
        words: tuple[str, ...] = ARGUMENTS.read(scope, node, label)
        check_one_command(scope, node, label, scope.workspace)
        return words
    if isinstance(node, Mapping):
        raise ValueError("expected a script or a list; quote a script that contains ': '")
    script = kinds.not_blank(as_scalar(node).text)
    _check_line_breaks(as_scalar(node))
    for match in kinds.PLACEHOLDER.finditer(script):
        source, _, name = match[1].strip().partition(".")
        known = source in ("vars", "matrix")
        fix = f'read "${variable_for(source, name)}" instead' if known else "use a variable"
        if name.startswith("services."):
            fix = 'read "$YURT_SERVICE_<NAME>_PORT_<PORT>" instead'
        scope.report(node, f"run: {match[0]} is not filled in inside a script; {fix}")
    if len(script.encode()) > MAX_ARGUMENT_BYTES:
        raise ValueError("the script is over 128 KiB; put it in a file and run that")
    if "#" in script:
        _check_comments(script)
    return script


def _check_comments(script: str) -> None:
    lines = (line.strip() for line in script.split("\n"))
    heading = list(takewhile(lambda line: line[:1] in ("", "#"), lines))
    if len(heading) == script.count("\n") + 1:
        raise ValueError(
            "the script has only comments; keep its lines apart with 'run: |', "
            "or write 'true' if it is to do nothing"
        )
    if not SHEBANG.match(script) and any(re.match(r"#! ?/", line) for line in heading):
        raise ValueError(
            "a #! line counts only at the very start; move it there, "
            "or write '# !' if it is a comment"
        )


def _read_shell(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    words = list_of(kinds.NAME).read(scope, node, label)
    return with_errexit(words if isinstance(node, Sequence) else shlex.split(" ".join(words)))


_RUN = {"anyOf": [kinds.ANY_SCALAR, {"type": "array", "items": WORD_SCHEMA}]}
_WORDS = {"anyOf": [kinds.ANY_SCALAR, {"type": "array", "items": kinds.ANY_SCALAR}]}
COMMAND_KEYS = {
    "run": ValueKind(_read_run, _RUN).described("A script, or a list to run with no shell."),
    "shell": ValueKind(_read_shell, _WORDS).described(
        "Runs the script. Default: its #! line, or /bin/sh -e."
    ),
    "worker": kinds.NAME.described("A named worker to start from."),
}


def read_command(scope: Scope, node: Mapping, values: dict[str, Any]) -> tuple[str, ...]:
    command = values.get("run", ())
    if isinstance(command, str):
        if (shell := values.get("shell")) and _overrides_shebang(shell, command):
            problem = f"'{shlex.join(shell)}' would run the script, and not its #! line"
            scope.report(node.values["shell"], f"shell: {problem}; remove one of them")
        if "shell" not in node.values and not shell and (bashism := bashism_in(command)):
            fix = "add 'shell: bash', or 'shell: sh' if you mean it"
            scope.report(node.values.get("run", node), f"run: {bashism}; {fix}")
        return (*(shell or DEFAULT_SHELL), "-c", command)
    if "shell" in values and command:
        message = "shell: a list under 'run' runs with no shell; remove 'shell', or write a script"
        scope.report(node.values["shell"], message)
    if "dir" in values and command and isinstance(listed := node.values["run"], Sequence):
        check_one_command(scope, listed, "run", scope.workspace / values["dir"])
    return tuple(command)


def _overrides_shebang(shell: tuple[str, ...], script: str) -> bool:
    if not (line := SHEBANG.match(script)):
        return False
    named = {os.path.basename(word) for word in interpreter_in(line[1])} - {"env"}
    return not named <= {os.path.basename(word) for word in shell}


def _check_line_breaks(node: Scalar) -> None:
    """Refuses lines that YAML has joined unasked, unless they plainly continue one command."""
    if not node.source:
        return
    source = re.sub(_ANCHOR_OR_TAG, "", node.source)
    has_escapes = source.startswith('"')
    lines = (source if node.plain else source[1:-1]).strip().splitlines()
    for line, following in pairwise(map(str.strip, lines)):
        if not (line and following) or (has_escapes and line.endswith(("\\", "\\n"))):
            continue
        continues = line.endswith(("&&", "|", ";")) or following.startswith(("-", "&&", "|"))
        if line.endswith("\\") or not continues:  # A backslash would escape the joining space.
            raise ValueError(
                "YAML joins these lines into one command; write 'run: |' to keep them apart, "
                "or 'run: >' if you mean to join them"
            )


def bashism_in(script: str) -> str | None:
    """dash takes `[[` for a missing program, and `&>` for `&` and then `>`, and goes on."""
    if ("[[" not in script and "&>" not in script) or SHEBANG.match(script):
        return None
    found = re.search(_BASHISM, re.sub(_NOT_CODE, "_", script))
    return found and f"'{found[1] or found[2]}' is bash's, and /bin/sh may do something else"
