"""Gives a command variables with names such as `app.url` or `my-flag`, which dash would drop.

Their values travel under plain names, through every shell of yurt's, and `env` renames them last.
"""

import shlex
from collections.abc import Mapping, Sequence

_CARRIER = "YURT_ENV_{}"
# bash passes such variables on, and with these options it runs a script as dash does.
_BASH_AS_DASH = "bash +B -O xpg_echo -O inherit_errexit"
_PROBLEM = (
    "yurt: /bin/sh drops variables such as {}, and there is no bash to use instead; "
    "install bash, make 'run' a list, or write 'shell: sh' to do without them"
)


def odd_names(env: Mapping[str, str]) -> list[str]:
    return [name for name in env if not (name.isascii() and name.isidentifier())]


def under_plain_names(env: Mapping[str, str]) -> dict[str, str]:
    carriers = {name: _CARRIER.format(index) for index, name in enumerate(odd_names(env))}
    return {carriers.get(name, name): value for name, value in env.items()}


def exec_with(names: Sequence[str], program: str) -> str:
    """Shell code that becomes the program, with those variables. Its arguments may be appended."""
    if not names:
        return f"exec {shlex.quote(program)}"
    carriers = [_CARRIER.format(index) for index in range(len(names))]
    words = [*(f"-u {carrier}" for carrier in carriers), "--"]
    words += [f'{shlex.quote(x)}="${carrier}"' for x, carrier in zip(names, carriers, strict=True)]
    if "=" in program:  # `env` would take it for one more variable.
        words.append("nice -n 0")
    start = f"exec env {' '.join(words)}"
    if program not in ("sh", "/bin/sh"):
        return f"{start} {shlex.quote(program)}"
    # A job that asks for `sh` by name accepts whichever shell that is.
    problem = shlex.quote(_PROBLEM.format(names[0]))
    without_bash = ":" if program == "sh" else f"echo {problem}; exit 125"
    return (
        f"yurt_shell={program}; case $(env yurt.probe=1 {program} -c env) in *yurt.probe=1*) ;; "
        f"*) if command -v bash >/dev/null; then yurt_shell='{_BASH_AS_DASH}'; "
        f"else {without_bash}; fi ;; esac; {start} $yurt_shell"
    )
