"""Scripts that name their interpreter in a `#!` line."""

import os
import re
import shlex
from collections.abc import Sequence

DEFAULT_SHELL = ("/bin/sh", "-e")

# Not a comment such as "#!!!" or "#! Take care".
SHEBANG = re.compile(r"#!(?=[\w./]|[ \t]+\S*/)(.*)")
_SHELL = re.compile(r"(sh|[bd]?ash|[mol]?ksh|zsh|yash|posh|t?csh)[-.0-9]*")
_OPTIONS = re.compile(r"( [-+][a-zA-Z]*[oO] \w+| [-+]\S*)*")
_ERREXIT = re.compile(r"(?<!\S)([-+][a-zA-Z]*e[a-zA-Z]*|(--)?err_?exit)(?!\S)")

# A real file, since Node cannot run a pipe and Python's multiprocessing reads it again. Beside
# $YURT_CODE_FILE, since every engine has that folder, keeps it private and removes it. It sets no
# variable, which might be one of the job's.
_FILE = '"${YURT_CODE_FILE%.code}-$0"'
_SAVING = f'printf %s "$1" >{_FILE} || exit 125; shift'


def argv_of(
    command: tuple[str, ...], name: str = "script", args: Sequence[str] = ()
) -> tuple[str, ...]:
    """What to execute for a stored command. The scripts of one worker need different names."""
    if command[:-1] != (*DEFAULT_SHELL, "-c") or not (line := SHEBANG.match(command[-1])):
        return _with_args(command, args)
    words = interpreter_in(line[1])
    if (shell := shell_in(words)) and not sets_errexit(shell):
        # Last, since bash takes long options only before short ones.
        words.insert(len(words) - (words[-1] in ("-", "--")), "-e")
    if tuple(words) == DEFAULT_SHELL:
        return _with_args(command, args)
    launcher = f'{_SAVING}; exec {shlex.join(words)} {_FILE} "$@"'
    return ("/bin/sh", "-c", launcher, name, command[-1], *args)


def _with_args(command: tuple[str, ...], args: Sequence[str]) -> tuple[str, ...]:
    # A shell takes the first word after its script for $0.
    shell = shell_in(command[:-2]) if args and command[-2:-1] == ("-c",) else []
    return (*command, *shell[:1], *args)


def placed(argv: tuple[str, ...], folder: str | None, path: Sequence[str]) -> tuple[str, ...]:
    """Through a shell, since only the worker knows where the workspace is, and its own PATH."""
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
    try:
        # BusyBox's env has no -S, so it is left to env only for variables and escapes.
        if not re.search(r"\$\{|\\", split[1]):
            return [program, *shlex.split(split[1])]
    except ValueError:
        pass
    return [program, f"-S {split[1].strip()}"]


def shell_in(words: Sequence[str]) -> list[str]:
    """The shell and its options, if the words end in those, as `env bash -x` does."""
    words = " ".join(words).split()
    for index, word in enumerate(words):
        options = "".join(f" {each}" for each in words[index + 1 :])
        if _SHELL.fullmatch(os.path.basename(word)) and _OPTIONS.fullmatch(options):
            return words[index:]
    return []


def sets_errexit(shell: Sequence[str]) -> bool:
    """Whether its options turn -e on, or on purpose off."""
    return bool(_ERREXIT.search(" ".join(shell[1:])))
