"""A member's `ready` and `live` commands, which run beside it: in its image, under its limits."""

import shlex

from yurt.engines.masking import masker_for
from yurt.model.specs import Check, WorkerSpec

READY, LIVE = "ready", "live"
OUTPUT_BYTES = 4096
ANSWER_SECONDS = {READY: 60, LIVE: 10}
#: A first try at readiness may come too early and hang, so it gets less. That doubles as needed.
FIRST_TRY_SECONDS = 10
# try SECONDS COMMAND FILE: the command's output goes to the file. At the limit, it is killed with
# all its descendants, and $overran is set. Images may lack `timeout`, and BusyBox's kills only one.
TRY = """
end_tree() {
    kill -STOP "$1"
    for stat in /proc/[0-9]*/stat; do
        read -r line <"$stat" || continue
        set -- "$1" ${line##*) }
        [ "$3" != "$1" ] || (end_tree "${line%% *}")
    done
    kill -KILL "$1"
}
try() {
    overran=''
    sleep "$1" &
    timer=$!
    { eval "$2" </dev/null >"$3" 2>&1; status=$?; kill -KILL $timer; exit $status; } &
    check=$!
    wait $timer || { wait $check; return; }
    (end_tree $check)
    wait $check
    overran=1
    echo "no answer in $1 s" >"$3"
    return 1
}
"""
# watch NAME FIRST_LIMIT LIMIT COMMAND. The file named as the check is there while it passes, and
# NAME.out has what it last said if not.
_WATCH = """
watch() {
    file=${YURT_READY_FILE%/*}/$1 limit=$2
    while :; do
        if try "$limit" "$4" "$file.new"; then
            : >"$file"; limit=$3
        else
            mv -f "$file.new" "$file.out"; rm -f "$file"
            [ -z "$overran" ] || limit=$((limit * 2 < $3 ? limit * 2 : $3))
        fi
        sleep 1
    done >/dev/null 2>&1
}
"""


def with_checks(command: tuple[str, ...], checks: dict[str, Check]) -> tuple[str, ...]:
    watches = "".join(
        f"watch {name} {FIRST_TRY_SECONDS} {ANSWER_SECONDS[name]} "
        f"{shlex.quote(shlex.join(argv))} &\n"
        for name, check in checks.items()
        if check.command and (argv := check.executable().command)
    )
    script = f'{TRY}{_WATCH}{watches}exec "$@"'
    return ("/bin/sh", "-c", script, "sh", *command) if watches else command


def command_fails(name: str, output: bytes, spec: WorkerSpec) -> str:
    """With the last line that it wrote."""
    output = masker.mask(output) if (masker := masker_for(spec)) else output
    last = output.decode(errors="replace").strip().rpartition("\n")[2]
    last = "".join(filter(str.isprintable, last))[-200:]
    return f"its {name} command fails" + (f": {last}" if last else "")
