"""Gives a command variables with names such as `app.url` or `my-flag`, which dash would drop.

Their values travel under plain names, through every shell of yurt's, and `env` renames them last.
With -S, it reads each value itself, so that none is on a command line for other users to see.
"""

import os
import shlex
from collections.abc import Mapping, Sequence
from functools import cache

_CARRIER = "YURT_ENV_{}"
_CALLERS_CARRIER = "YURT_CALLERS_{}"
_ENV = "/usr/bin/env"
# bash passes such variables on, and with these options it runs a script as dash does.
_BASH_AS_DASH = "bash +B -O xpg_echo -O inherit_errexit"
_PROBLEM = (
    "yurt: /bin/sh drops variables such as {}, and there is no bash to use instead; "
    "install bash, make 'run' a list, or write 'shell: sh' to do without them"
)


def odd_names(env: Mapping[str, str]) -> list[str]:
    return [name for name in env if name and not (name.isascii() and name.isidentifier())]


def under_plain_names(env: Mapping[str, str]) -> dict[str, str]:
    carriers = {name: _CARRIER.format(index) for index, name in enumerate(odd_names(env))}
    return {carriers.get(name, name): value for name, value in env.items()}


def exec_with(names: Sequence[str], program: str) -> str:
    """Shell code that becomes the program, with those variables. Its arguments may be appended."""
    if not names:
        return f"exec {shlex.quote(program)}"
    carriers = {name: _CARRIER.format(index) for index, name in enumerate(names)}
    in_the_open = [*(f"-u {carrier}" for carrier in carriers.values()), "--"]
    in_the_open += [f'{shlex.quote(name)}="${carrier}"' for name, carrier in carriers.items()]
    # `env` would take a program with = in its name for one more variable.
    start = "yurt_exec nice -n 0" if "=" in program else "yurt_exec"
    function = (
        f"yurt_exec() {{ if env -S env >/dev/null 2>/dev/null; then exec env -S "
        f'{shlex.quote(_renaming(carriers))} "$@"; fi; exec env {" ".join(in_the_open)} "$@"; }}; '
    )
    if program not in ("sh", "/bin/sh"):
        return f"{function}{start} {shlex.quote(program)}"
    # A job that asks for `sh` by name accepts whichever shell that is.
    problem = shlex.quote(_PROBLEM.format(names[0]))
    without_bash = ":" if program == "sh" else f"echo {problem}; exit 125"
    return (
        f"{function}yurt_shell={program}; "
        f"case $(env yurt.probe=1 {program} -c env) in *yurt.probe=1*) ;; "
        f"*) if command -v bash >/dev/null; then yurt_shell='{_BASH_AS_DASH}'; "
        f"else {without_bash}; fi ;; esac; {start} $yurt_shell"
    )


def through_a_shell(env: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """For this machine: variables to add, and a prefix for the command that the shell becomes."""
    if not (names := odd_names(env)):
        return {}, ()
    if not _env_can_rename():
        return {}, (_ENV, "--", *(f"{name}={env[name]}" for name in names))
    carriers = {name: _CALLERS_CARRIER.format(index) for index, name in enumerate(names)}
    values = {carrier: env[name] for name, carrier in carriers.items()}
    return values, (_ENV, "-S", _renaming(carriers))


def _renaming(carriers: Mapping[str, str]) -> str:
    """The argument of `env -S`."""
    words = [*(f"-u {carrier}" for carrier in carriers.values()), "--"]
    for name, carrier in carriers.items():
        quoted = name.replace("\\", "\\\\").replace("'", "\\'")
        words.append(f"'{quoted}'=${{{carrier}}}")
    return " ".join(words)


@cache
def _env_can_rename() -> bool:
    """Whether `env` has -S, which BusyBox's lacks."""
    silence = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawn(_ENV, ["env", "-S", "/bin/sh -c :"], {}, file_actions=silence)
    return os.waitpid(child, 0)[1] == 0
