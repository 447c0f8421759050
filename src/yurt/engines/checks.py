"""A member's `ready` and `live` commands, which run beside it: in its image, under its limits."""

import shlex

from yurt.engines.masking import masker_for
from yurt.spec.model import Check, WorkerSpec

READY, LIVE = "ready", "live"
OUTPUT_BYTES = 4096
_ANSWER_SECONDS = {READY: 60, LIVE: 10}
# The file named as the check is there while it passes, and NAME.out has what it last said if not.
_WATCH = """
watch() {
    file=${YURT_READY_FILE%/*}/$1
    while :; do
        if (eval "$3") </dev/null >"$file.new" 2>&1; then
            : >"$file"
        else
            mv -f "$file.new" "$file.out"; rm -f "$file"
        fi &
        age=0
        while sleep 1; kill -0 $! 2>/dev/null; do
            [ $((age += 1)) != "$2" ] || { echo "no answer in $2 s" >"$file.out"; rm -f "$file"; }
        done
        wait
    done
}
"""


def with_checks(command: tuple[str, ...], checks: dict[str, Check]) -> tuple[str, ...]:
    watches = "".join(
        f"watch {name} {_ANSWER_SECONDS[name]} {shlex.quote(shlex.join(argv))} &\n"
        for name, check in checks.items()
        if check.command and (argv := check.executable().command)
    )
    return ("/bin/sh", "-c", f'{_WATCH}{watches}exec "$@"', "sh", *command) if watches else command


def command_fails(name: str, output: bytes, spec: WorkerSpec) -> str:
    """With the last line that it wrote."""
    output = masker.mask(output) if (masker := masker_for(spec)) else output
    last = output.decode(errors="replace").strip().rpartition("\n")[2]
    last = "".join(filter(str.isprintable, last))[-200:]
    return f"its {name} command fails" + (f": {last}" if last else "")
