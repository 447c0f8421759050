"""How a script is run: by which interpreter, with which options and arguments."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from yurt.model.odd_variables import exec_with

DEFAULT_SHELL = ("/bin/sh", "-e")

# A #! line, as opposed to a comment such as "#!!!" or "#! Take care".
SHEBANG = re.compile(r"#!(?=[\w./]|[ \t]+\S*/)(.*)")
_SHELL = r"(sh|[bd]?ash|[mol]?ksh|zsh|yash|posh|t?csh)[-.0-9]*"
_OPTIONS = r"( [-+][a-zA-Z]*[oO] \w+| [-+]\S*)*"
_ERREXIT = r"(?<!\S)([-+][a-zA-Z]*e[a-zA-Z]*|(--)?err_?exit)(?!\S)"
_COMMAND_OPTION = r"-[a-zA-Z]*c[a-zA-Z]*"
# A shell expands nothing in these, except within the double quotes that the group keeps.
_QUOTED_OR_COMMENT = r"""(?s)\\.|'[^']*'|("(?:\\.|[^"\\])*")|(?<!\S)#[^\n]*"""
_READS_EVERY_ARGUMENT = r"\$\{?(?:[@*]|argv\b)|\b(?:shift|getopts|for\s+\w+[\s;]+do)\b"

# Save the script in a real file, since Node cannot run a pipe and Python's multiprocessing reads it
# again. Every engine has the folder of $YURT_CODE_FILE, keeps it private and removes it. Set no
# shell variable, which might be one of the job's.
_FILE = '"${YURT_CODE_FILE%.code}-$0"'
_SAVING = f'printf %s "$1" >{_FILE} || exit 125; shift'


def argv_of(
    command: tuple[str, ...],
    name: str = "script",
    args: Sequence[str] = (),
    odd_names: Sequence[str] = (),
) -> tuple[str, ...]:
    """What to execute for a stored command. The scripts of one worker need different names."""
    line = SHEBANG.match(command[-1]) if command[:-1] == (*DEFAULT_SHELL, "-c") else None
    if line and (words := with_errexit(interpreter_in(line[1]))) != DEFAULT_SHELL:
        start = " ".join([exec_with(odd_names, words[0]), *map(shlex.quote, words[1:])])
        return ("/bin/sh", "-c", f'{_SAVING}; {start} {_FILE} "$@"', name, command[-1], *args)
    argv = _with_args(command, args)
    if odd_names:
        return ("/bin/sh", "-c", f'{exec_with(odd_names, argv[0])} "$@"', "yurt", *argv[1:])
    return argv


def _with_args(command: tuple[str, ...], args: Sequence[str]) -> tuple[str, ...]:
    # A shell takes the first word after its script for $0.
    if args and shell_script_at(command) == len(command) - 1:
        return (*command, *shell_in(command[:-1])[:1], *args)
    return (*command, *args)


def shell_script_at(words: Sequence[str]) -> int | None:
    """The index of the script, in a command such as `env bash -ec SCRIPT NAME`."""
    for index, word in enumerate(words[:-1]):
        if re.fullmatch(_COMMAND_OPTION, word) and shell_in(words[:index]):
            return index + 1
    return None


def most_arguments(command: Sequence[str]) -> float:
    """How many arguments the command can see. Only a shell's script may see fewer than all."""
    if (index := shell_script_at(command)) != len(command) - 1:
        return math.inf
    script = command[index]
    line = SHEBANG.match(script) if tuple(command[:-2]) == DEFAULT_SHELL else None
    if line and not shell_in(interpreter_in(line[1])):
        return math.inf
    code = re.sub(_QUOTED_OR_COMMENT, r"\1", script)
    if re.search(_READS_EVERY_ARGUMENT, code):
        return math.inf
    numbers = re.findall(r"\$(?:([0-9])|\{([0-9]{1,9}))", code)
    return max((int(bare or braced) for bare, braced in numbers), default=0)


def placed(argv: tuple[str, ...], folder: str | None, path: Sequence[str]) -> tuple[str, ...]:
    """Apply `dir` and `path` in a shell, since only the worker knows its workspace and PATH."""
    steps = [f'export PATH={":".join(map(_absolute, path))}:"$PATH"'] if path else []
    if folder:
        problem = shlex.quote(f"yurt: dir: cannot enter the folder {folder}")
        steps.append(
            f"cd ./{shlex.quote(folder)} 2>/dev/null || {{ printf '%s\\n' {problem}; exit 125; }}"
        )
    return ("/bin/sh", "-c", "; ".join([*steps, 'exec "$@"']), "yurt", *argv) if steps else argv


def _absolute(folder: str) -> str:
    if folder.startswith("~/"):
        return f'"$HOME"{shlex.quote(folder[1:])}'
    return shlex.quote(folder) if folder.startswith("/") else f'"$PWD"/{shlex.quote(folder)}'


def interpreter_in(line: str) -> list[str]:
    """The words after `#!`. Linux would pass all but the first as one, which nobody means."""
    program, *rest = line.split()
    split = re.match(r"\s*\S+\s+(?:-S|--split-string=?)(.*)", line)
    if not (split and os.path.basename(program) == "env"):
        return [program, *rest]
    # BusyBox's env has no -S, so the splitting is left to env only for variables and escapes.
    if not re.search(r"\$\{|\\", split[1]):
        with suppress(ValueError):
            return [program, *shlex.split(split[1])]
    return [program, f"-S {split[1].strip()}"]


def shell_in(words: Sequence[str]) -> list[str]:
    """The shell and its options, if the words end in those, as `env bash -x` does."""
    words = " ".join(words).split()
    for index, word in enumerate(words):
        options = "".join(f" {option}" for option in words[index + 1 :])
        if re.fullmatch(_SHELL, os.path.basename(word)) and re.fullmatch(_OPTIONS, options):
            return words[index:]
    return []


def with_errexit(words: Sequence[str]) -> tuple[str, ...]:
    """Adds -e to a shell, unless its options turn that on, or on purpose off."""
    if not (shell := shell_in(words)) or re.search(_ERREXIT, " ".join(shell[1:])):
        return tuple(words)
    # Put it last, since bash takes long options only before short ones.
    end = len(words) - (words[-1] in ("-", "--"))
    return (*words[:end], "-e", *words[end:])
