"""The probe that tries a service's or member's `ready` or `live` check until it has an answer.

A command runs beside the worker: in its image, under its limits. Any other check is tried by yurt
itself, or by Nomad.
"""

import asyncio
import math
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from msgspec import Struct

from yurt.base.printing import printable
from yurt.engines.masking import masker_for
from yurt.model.specs import Check, Service, WorkerSpec

READY, LIVE = "ready", "live"
OUTPUT_BYTES = 4096
ANSWER_SECONDS = {READY: 60, LIVE: 10}
FIRST_TRY_SECONDS = 10
# try SECONDS COMMAND FILE: the command's output goes to the file. At the limit, it is killed with
# all its descendants, and $overran is set. Images may lack `timeout`, and BusyBox's kills only one.
# probe NAME FIRST_LIMIT LIMIT PAUSE REPEATS COMMAND: the file NAME is there while the check passes,
# and NAME.out has what the command last said if not.
_SHELL = """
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
probe() {
    file=${YURT_READY_FILE%/*}/$1 limit=$2
    while :; do
        if try "$limit" "$6" "$file.new" && : >"$file"; then
            [ "$5" = 1 ] || return
            limit=$3
        else
            mv -f "$file.new" "$file.out"; rm -f "$file"
            [ -z "$overran" ] || limit=$((limit * 2 < $3 ? limit * 2 : $3))
        fi
        sleep "$4" || sleep 1
    done >/dev/null 2>&1
}
"""


class Probe(Struct, frozen=True):
    """An early try may hang, so the first has a short limit, which doubles each time it is hit."""

    name: str
    check: Check
    first_seconds: int
    most_seconds: int
    repeats: bool  # A service is tried only until it passes, and a member for as long as it runs.

    async def results(
        self, ask: Callable[[], Awaitable[str | None]], subject: str
    ) -> AsyncIterator[str | None]:
        """Make one try for each result that is taken. A result says what is wrong, if anything."""
        seconds = self.first_seconds
        while True:
            try:
                async with asyncio.timeout(seconds):
                    trouble = await ask()
            except TimeoutError:
                trouble = f"{subject} gave no answer in {seconds} s"
                seconds = min(2 * seconds, self.most_seconds)
            if not trouble:
                seconds = self.most_seconds
            yield trouble


def member_probes(checks: Mapping[str, Check]) -> list[Probe]:
    return [
        Probe(name, check.executable(), FIRST_TRY_SECONDS, ANSWER_SECONDS[name], repeats=True)
        for name, check in checks.items()
    ]


def service_probe(service: Service, check: Check) -> Probe:
    first = min(FIRST_TRY_SECONDS, math.ceil(service.timeout / 3))
    return Probe(READY, check, first, 2 * math.ceil(service.timeout), repeats=False)


def probing_script(probes: list[Probe]) -> str:
    """Shell code that starts the probes whose checks are commands. It is empty if none is."""
    calls = ""
    for probe in probes:
        if command := shlex.join(probe.check.command):
            pacing = "1 1" if probe.repeats else "0.2 0"
            arguments = f"{probe.name} {probe.first_seconds} {probe.most_seconds} {pacing}"
            # The subshell ends at once, so that the worker is left no child that it does not know.
            calls += f"(probe {arguments} {shlex.quote(command)} &)\n"
    return calls and _SHELL + calls


def with_probes(command: tuple[str, ...], probes: list[Probe]) -> tuple[str, ...]:
    script = probing_script(probes)
    return ("/bin/sh", "-c", f'{script}exec "$@"', "sh", *command) if script else command


def command_fails(name: str, output: bytes, spec: WorkerSpec, where: str = "") -> str:
    """A complaint with the last line that the command wrote. It is stored, so it is masked."""
    if masker := masker_for(spec):
        output = masker.mask(output)
    return ": ".join(filter(None, [f"its {name} command fails{where}", last_line(output)]))


def last_line(output: bytes) -> str:
    return printable(output.decode(errors="replace").strip().rpartition("\n")[2][:300])
