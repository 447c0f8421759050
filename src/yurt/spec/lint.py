"""What is valid, and would pass without doing what its author meant. Each gets a warning."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from yurt.spec.document import Mapping, Node, Scalar, Sequence
from yurt.spec.faults import Note
from yurt.spec.kinds import PLACEHOLDER
from yurt.spec.scripts import DEFAULT_SHELL, SHEBANG, interpreter_in, sets_errexit, shell_in

_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".pl", ".rb", ".js")
# Commands that take no other command as an argument.
_TOOLS = frozenset(
    {"make", "cmake", "ctest", "ninja", "cargo", "go", "mvn", "gradle", "dotnet", "npm", "yarn"}
    | {"pnpm", "pip", "uv", "pytest", "tox", "ruff", "mypy", "flake8", "black", "eslint", "tsc"}
    | {"git", "cd", "ls", "pwd", "date", "env", "true", "mkdir", "rm", "cp"}
)
_COMMANDS = _TOOLS | {"echo", "export", "python", "python3", "node", "npx", "bash", "sh", "docker"}
_OPERATORS = frozenset({"&&", "||", "|", ">", ">>", "2>&1"})
# These give a meaning of their own to operators or variables.
_INTERPRETING = frozenset(
    {"ssh", "parallel", "watch", "expr", "test", "[", "tr", "envsubst", "grep", "rg", "jq", "sed"}
)

# A word with a space, a variable or an operator; or a path as the program, or after it.
_SUSPECT_LIST = re.compile(r"[ $&|>]|^[^\0]*(/|\0\./)")

# Patterns, compiled on first use: most files need none of them.
_READS_ARGUMENTS = rb"\$\{?[1@*]|getopt|argv|argparse|click|typer"
_VARIABLE = (
    r"(?<![$\\])\$(?:\{[A-Za-z_]\w*(?::?[-=?+][^}]*)?\}|[A-Z_][A-Z0-9_]*\b|\([a-z][^)]*\))"
    r"|^\$[a-z_]+(?=[/:]|$)|^~(?=/)"
)
_MEANT_LITERALLY = r"\$\{?ORIGIN\b|^\$(\d\w?|y|apr1|argon2\w+|scrypt|pbkdf2[\w-]*)\$"
_PROMPT = r"PS\d|PROMPT_COMMAND|BASH_ENV|ENV"
_NOT_CODE = (
    r"""(?s)<<-?\s*['"]?(\w+)['"]?.*?\n\s*\1(?=\n|$)|\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*"""
)
_HANDLES_ERRORS = r"\b(set|setopt)\s[^\n;]*([-+][a-zA-Z]*e|err_?exit)|\btrap\s.*\bERR\b|\$\?"
_CANNOT_FAIL = (
    r"(if|elif|while|until|for|case|set|shopt|export|echo|printf|trap)\b.*|\w+=[^\s(`]*|.*\|\|.*"
    r"|fi|esac|then|do|[{}()]|"
)


def needs_lint(values: dict[str, Any]) -> bool:
    """Quickly rules out most commands, since a file may have very many."""
    if isinstance(run := values.get("run", ""), str):
        return "shell" in values or "#!" in run
    return _SUSPECT_LIST.search("\0".join(run)) is not None


def lint_command(workspace: Path, node: Mapping, values: dict[str, Any]) -> Iterator[Note]:
    """For a job's or a pool's `run` and `shell`."""
    run, written = values.get("run"), node.values.get("run")
    if isinstance(written, Sequence):
        words = [item.text for item in written.items if isinstance(item, Scalar)]
        if problem := words and _list_problem(workspace, words):
            yield written.line, f"run: {problem}"
    elif written and isinstance(run, str):
        shell = values.get("shell")
        if shell and shell != DEFAULT_SHELL:
            for problem in _shell_problems(shell, run):
                yield node.values["shell"].line, f"shell: {problem}"
        elif re.match(r"(\s+|(\s*#(?!!).*\n)+\s*)#! ?/", run):
            yield written.line, "run: a #! line counts only at the very start; move it there"


def lint_arguments(node: Mapping, command: tuple[str, ...]) -> Iterator[Note]:
    if isinstance(node.values.get("run"), Sequence) or len(command) < 3:
        return
    *shell, _, script = command
    words = interpreter_in(line[1]) if (line := SHEBANG.match(script)) else shell
    if shell_in(words) and not re.search(_READS_ARGUMENTS, os.fsencode(script)):
        yield node.values["args"].line, 'args: the script does not use them; add "$@" to it'


def lint_values(label: str, mappings: Iterable[Node | None]) -> Iterator[Note]:
    """For `vars`, or for the `env` of each layer, the most distant first."""
    nodes: dict[str, Node] = {}
    for mapping in mappings:
        nodes |= mapping.values if isinstance(mapping, Mapping) else {}
    for name, node in nodes.items():
        if not isinstance(node, Scalar) or ("$" not in node.text and "~" not in node.text):
            continue
        text = PLACEHOLDER.sub("x", node.text)
        found = re.search(_VARIABLE, text)
        if found and not re.search(_MEANT_LITERALLY, text) and not re.fullmatch(_PROMPT, name):
            fix = "set it in the script with 'export'" if label == "env" else "pass it with --var"
            if (label, name) == ("env", "PATH"):
                fix = "list the folders to put before it under 'path'"
            yield node.line, f"{label}.{name}: {found[0]} is not expanded here; {fix}"


def _shell_problems(words: tuple[str, ...], script: str) -> Iterator[str]:
    given = shlex.join(words)
    if line := SHEBANG.match(script):
        named = {os.path.basename(word) for word in interpreter_in(line[1])} - {"env"}
        if not named <= {os.path.basename(word) for word in words}:
            yield f"'{given}' runs the script, so its #! line is ignored; remove one of them"
    shell = shell_in(words)
    if shell and not sets_errexit(shell) and _can_hide_a_failure(script):
        yield f"'{given}' goes on after a command fails; write '{given} -e', or +e if that is meant"


def _can_hide_a_failure(script: str) -> bool:
    """Whether, without -e, some command's status would be lost."""
    code = re.sub(_NOT_CODE, "", script)
    if re.search(_HANDLES_ERRORS, code) or "$?" in script:
        return False
    statements = [each.strip() for each in re.split(r"[\n;]", re.sub(r"(&&|\|)\s+", r"\1", code))]
    is_unchecked = False
    for statement in statements:
        if re.match(r"(else|elif)\b", statement):  # The branch before it has ended.
            is_unchecked = False
        if re.fullmatch(r"fi|esac|[})]|", statement):
            continue
        if is_unchecked:
            return True
        is_unchecked = not re.fullmatch(
            _CANNOT_FAIL, re.sub(r"^(then|else|do)\b\s*", "", statement)
        )
    return False


def _list_problem(workspace: Path, words: list[str]) -> str | None:
    program, *rest = words
    fix = "write a script with 'run: |'"
    if _are_commands(workspace, program, rest):
        return f"a list is one command and its arguments; for several commands, {fix}"
    for before, word in zip(words, rest, strict=False):
        if word in _OPERATORS and not before.startswith("-"):
            problem = f"'{word}' is only an argument"
        elif "$" in word and (found := re.match(r"(?:[-\w]+=)?(\$\{?[A-Z_]{2,}\w*\}?)", word)):
            problem = f"{found[1]} is not expanded"
        else:
            continue
        if not any(os.path.basename(each) in _INTERPRETING or shell_in([each]) for each in words):
            return f"a list runs with no shell, so {problem}; {fix}"
    return None


def _are_commands(workspace: Path, program: str, rest: list[str]) -> bool:
    if " " in program and not program.startswith("/") and "${{" not in program:
        return not os.path.lexists(workspace / program) and "/" not in program.split()[0][2:]
    if not rest or rest[0].startswith("-"):
        return False
    if program in _TOOLS:
        return all(_is_command_line(word) or _is_shell_script(word) for word in rest) and (
            program == "make" or any(" " in word for word in rest)
        )
    return (
        "/" in program
        and all(_is_command_line(word) or _is_script(workspace, word) for word in rest)
        and _is_script(workspace, program)
        and not re.search(_READS_ARGUMENTS, _head(workspace / program), re.IGNORECASE)
    )


def _is_command_line(word: str) -> bool:
    program, space, _ = word.partition(" ")
    return bool(space) and (program in _COMMANDS or _is_shell_script(program))


def _is_shell_script(word: str) -> bool:
    return word.startswith("./") and word.endswith((".sh", ".bash"))


def _is_script(workspace: Path, word: str) -> bool:
    if "/" not in word or "${{" in word:
        return False
    if word.endswith(_SCRIPT_SUFFIXES):
        return True
    path = f"{workspace}/{word}"
    return "." not in word.rpartition("/")[2] and _head(path).startswith(b"#!")


def _head(path: Path | str) -> bytes:
    try:
        if os.path.isfile(path):  # Opening a pipe would block.
            with open(path, "rb") as file:
                return file.read(65536)
    except OSError:
        pass
    return b""
