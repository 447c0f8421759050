"""What the engines have in common in running services: their variables, checks and verdicts."""

from collections.abc import Mapping

from yurt.base.units import format_duration
from yurt.engines.checks import READY, command_fails
from yurt.model.specs import Service, WorkerSpec
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending

LOOPBACK, LOOPBACK_6 = "127.0.0.1", "::1"
SAY_AFTER_SECONDS = 2.0  # A service that is ready sooner is not reported as awaited.
IMAGE_DATA_DIR = "/yurt-data"


class ServiceFailed(StartFailed):
    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.detail or "", ending.outcome)
        self.ending = ending


def own_variables(ports: Mapping[str, object]) -> dict[str, str]:
    return {f"YURT_PORT_{name.upper()}": str(number) for name, number in ports.items()}


def address_variables(service: str, host: str, ports: Mapping[str, object]) -> dict[str, str]:
    prefix = f"YURT_SERVICE_{service.upper()}"
    numbers = {f"{prefix}_PORT_{name.upper()}": str(number) for name, number in ports.items()}
    return {f"{prefix}_HOST": host, **numbers}


def not_listening(service: Service, port: str) -> str:
    if number := service.ports[port]:
        return f"nothing listens on port {port} ({number}), unless on the container's own loopback"
    fix = "" if service.command else f"; if its image has a fixed port, write '{port}: NUMBER'"
    return f"nothing listens on $YURT_PORT_{port.upper()}{fix}"


def failing_command(service: WorkerSpec, output: str) -> str:
    where = " in its image" if service.image else ""
    return command_fails(READY, output.encode(errors="replace"), service, where)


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
    failed = [name for name, service in services.items() if service.outcome is not Outcome.OK]
    # A service that ran out of memory may have taken the others with it.
    failed.sort(key=lambda name: services[name].outcome is not Outcome.OOM)
    if not failed or ending.outcome in (Outcome.CANCELLED, Outcome.LOST, Outcome.OOM):
        return ending
    service = services[name := failed[0]]
    ending.failed_service, ending.exit_code, ending.signal = name, None, None
    ending.outcome = Outcome.EXIT if job else Outcome.START_FAILED
    if service.outcome in (Outcome.OOM, Outcome.EVICTED, Outcome.LOST):
        ending.outcome = service.outcome
    status = f"exited with status {service.exit_code}" if service.outcome is Outcome.EXIT else ""
    said = f"it said: {last_lines[name]}" if last_lines.get(name) else ""
    ending.detail = "; ".join(filter(None, [status, service.detail, said])) or None
    return ending
