"""What the engines have in common in running services: their variables, checks and verdicts."""

import math
import shlex
from collections.abc import Mapping

from yurt.base.printing import printable
from yurt.base.units import format_duration
from yurt.engines.checks import FIRST_TRY_SECONDS, TRY
from yurt.engines.masking import masker_for
from yurt.model.specs import Check, Service, WorkerSpec
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending

LOOPBACK, LOOPBACK_6 = "127.0.0.1", "::1"
IMAGE_DATA_DIR = "/yurt-data"
# $0 is the check, and $1 the limit of its first try.
# In a subshell that ends at once, so that the service is left no child that it does not know.
AWAIT_READY = f"""{TRY}
( ( limit=$1; until try "$limit" "$0" "$YURT_READY_FILE.new" && : >"$YURT_READY_FILE"; do
    mv -f "$YURT_READY_FILE.new" "$YURT_READY_FILE.said"
    [ -z "$overran" ] || limit=$((limit * 2))
    sleep 0.2 || sleep 1
done ) >/dev/null 2>&1 & )
"""


class ServiceFailed(StartFailed):
    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.detail or "", ending.outcome)
        self.ending = ending


def first_try_seconds(service: Service) -> int:
    """Each try that is cut off doubles the limit of the next."""
    return min(FIRST_TRY_SECONDS, math.ceil(service.timeout / 3))


def with_ready_command(
    command: tuple[str, ...], check: Check | None, seconds: int
) -> tuple[str, ...]:
    """It makes $YURT_READY_FILE once the check has passed. `seconds` limits the first try."""
    if not (check and check.command):
        return command
    script = f'{AWAIT_READY}shift; exec "$@"'
    return ("/bin/sh", "-c", script, shlex.join(check.command), str(seconds), *command)


def own_variables(ports: Mapping[str, object]) -> dict[str, str]:
    return {f"YURT_PORT_{name.upper()}": str(number) for name, number in ports.items()}


def address_variables(service: str, host: str, ports: Mapping[str, object]) -> dict[str, str]:
    prefix = f"YURT_SERVICE_{service.upper()}"
    numbers = {f"{prefix}_PORT_{name.upper()}": str(number) for name, number in ports.items()}
    return {f"{prefix}_HOST": host, **numbers}


def awaited(name: str) -> str:
    return f"waits for its service {name} to be ready"


def not_listening(service: Service, port: str) -> str:
    if number := service.ports[port]:
        return f"nothing listens on port {port} ({number}), unless on the container's own loopback"
    fix = "" if service.command else f"; if its image has a fixed port, write '{port}: NUMBER'"
    return f"nothing listens on $YURT_PORT_{port.upper()}{fix}"


def last_line(output: str) -> str:
    return printable(output.strip().rpartition("\n")[2][:300])


def failing_command(service: WorkerSpec, output: str) -> str:
    if masker := masker_for(service):  # The text is stored with the attempt.
        output = masker.mask(output.encode(errors="replace")).decode(errors="replace")
    where = " in its image" if service.image else ""
    return ": ".join(filter(None, [f"its ready command fails{where}", last_line(output)]))


def never_ready(ending: Ending, timeout: float, trouble: str) -> None:
    if ending.outcome is Outcome.OK:
        ending.outcome = Outcome.TIMEOUT
        ending.detail = f"not ready in {format_duration(timeout)}: {trouble}"


def stopped_by_yurt(ending: Ending) -> Ending:
    if ending.outcome in (Outcome.OK, Outcome.CANCELLED):
        ending.outcome, ending.exit_code, ending.signal = Outcome.OK, None, None
    return ending


def ended_by_itself(ending: Ending) -> Ending:
    if ending.outcome is Outcome.OK:
        ending.outcome, ending.detail = Outcome.EXIT, "a service must stay in the foreground"
    return ending


def concluded(
    job: Ending | None, services: dict[str, Ending], last_lines: Mapping[str, str]
) -> Ending:
    """The attempt's ending. `job` is None if it never began; `last_lines` stand in for logs."""
    ending = job or Ending(outcome=Outcome.START_FAILED)
    ending.services = services
    failed = [name for name, each in services.items() if each.outcome is not Outcome.OK]
    # One that ran out of memory may have taken the others with it.
    failed.sort(key=lambda name: services[name].outcome is not Outcome.OOM)
    if not failed or ending.outcome in (Outcome.CANCELLED, Outcome.LOST, Outcome.OOM):
        return ending
    service = services[name := failed[0]]
    ending.failed_service, ending.exit_code, ending.signal = name, None, None
    ending.outcome = Outcome.EXIT if job else Outcome.START_FAILED
    if service.outcome in (Outcome.OOM, Outcome.EVICTED, Outcome.LOST):
        ending.outcome = service.outcome
    status = f"exited with status {service.exit_code}" if service.outcome is Outcome.EXIT else ""
    said = (line := last_lines.get(name)) and f"it said: {line}"
    ending.detail = "; ".join(filter(None, [status, service.detail, said])) or None
    return ending
