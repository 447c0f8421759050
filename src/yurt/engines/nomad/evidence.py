"""What the wrapper and Nomad say of a task, as an ending."""

import re
from typing import Any

from yurt.engines.base import Ending, Worker, read_app_code, signal_behind
from yurt.engines.peak import Usage, needed_peak
from yurt.spec.states import Outcome
from yurt.spec.units import MIB, counted

Allocation = dict[str, Any]
TASK = "job"
NEEDS = "a POSIX shell at /bin/sh with cat, mkdir, rm and sleep, and tar"
_PAGE = 4096  # The least that a node's page can be.


def parse_result(text: str) -> dict[str, str] | None:
    """None while the wrapper is still writing it."""
    if not text.endswith("\nend\n"):
        return None
    return dict(line.partition("=")[::2] for line in text.splitlines())


def ending_from(result: dict[str, str], worker: Worker, stopped_as: Outcome) -> Ending:
    def number(name: str) -> int | None:
        return int(text) if (text := result.get(name, "")).isdigit() else None

    if (status := number("status")) is None:
        return Ending(
            outcome=Outcome.EXIT, exit_code=137, detail="yurt's wrapper was killed with it"
        )
    outcome, detail, peak = Outcome.EXIT if status else Outcome.OK, None, number("peak")
    if number("kills"):
        # Only v2 counts the times that the limit was hit.
        hits = number("limit_hits")
        at_limit = (peak or 0) + MIB >= worker.limit if hits is None else hits > 0
        outcome = Outcome.OOM if at_limit else Outcome.EVICTED
    elif (processes := number("stopped")) is not None:
        outcome = stopped_as
        detail = f"{counted(processes, 'process')} killed" if outcome is Outcome.TIMEOUT else None
    if outcome is not Outcome.OOM:
        highest = Usage(number("needed") or 0, number("reclaimable") or 0)
        peak = needed_peak(highest, kernel_peak=peak, file_traffic=number("traffic") or 0)
    times = re.findall(r"(\d+)m *([\d.]+)s", f"{result['user']} {result['system']}")
    return Ending(
        outcome=outcome,
        exit_code=status,
        signal=signal_behind(status),
        app_code=read_app_code(result["code"]),
        peak_bytes=peak,
        mapped_bytes=number("mapped") or None,
        refault_bytes=(number("refaults") or 0) * _PAGE or None,
        heap_runtime=result.get("runtime") or None,
        left_behind=result.get("left", "").split("/")[:-1] or None,
        cpu_seconds=sum(60 * int(minutes) + float(seconds) for minutes, seconds in times)
        if times
        else None,
        seconds=round(float(result["ended"]) - float(result["began"]), 2),
        detail=detail,
    )


def events(allocation: Allocation) -> list[dict[str, Any]]:
    return ((allocation.get("TaskStates") or {}).get(TASK) or {}).get("Events") or []


def is_over(allocation: Allocation | None) -> bool:
    return allocation is None or allocation["ClientStatus"] not in ("pending", "running")


def driver_saw_oom(allocation: Allocation | None) -> bool:
    found = events(allocation) if allocation else []
    return any((event.get("Details") or {}).get("oom_killed") == "true" for event in found)


def ending_without_result(allocation: Allocation | None, *, began: bool) -> Ending:
    """For a task that ended, or vanished, before the wrapper could report."""
    if allocation is None:
        return Ending(outcome=Outcome.LOST, detail="its Nomad job was removed")
    if allocation["ClientStatus"] in ("lost", "unknown"):
        return Ending(outcome=Outcome.LOST, detail=f"Nomad lost the node {allocation['NodeName']}")
    if allocation["DesiredStatus"] != "run":
        reason = allocation.get("DesiredDescription") or "no reason given"
        return Ending(outcome=Outcome.EVICTED, detail=f"Nomad stopped it: {reason}")
    exits = [event for event in events(allocation) if event["Type"] == "Terminated"]
    code = int(exits[-1]["Details"].get("exit_code", 1)) if exits else None
    if driver_saw_oom(allocation):
        return Ending(outcome=Outcome.OOM, exit_code=code)
    if began:
        # The wrapper's status is the job's only if the job killed it; else the result is just gone.
        if code == 137:
            return Ending(
                outcome=Outcome.EXIT, exit_code=code, detail="yurt's wrapper was killed with it"
            )
        return Ending(
            outcome=Outcome.LOST, detail="its task ended before yurt could read the result"
        )
    failures = [event["DisplayMessage"] for event in events(allocation) if "Fail" in event["Type"]]
    reason = " ".join((failures[-1] if failures else f"its task ended with status {code}").split())
    if code == 127 or "/bin/sh" in reason:
        return Ending(
            outcome=Outcome.START_FAILED, detail=f"on Nomad, a job needs {NEEDS} ({reason})"
        )
    # Nomad's executor can be killed for memory while it launches a small task.
    is_transient = reason.endswith("EOF") or code in (75, 137)
    return Ending(outcome=Outcome.LOST if is_transient else Outcome.START_FAILED, detail=reason)


def why_unplaced(evaluations: list[dict[str, Any]]) -> str | None:
    for evaluation in sorted(evaluations, key=lambda each: -each["ModifyIndex"]):
        for metrics in (evaluation.get("FailedTGAllocs") or {}).values():
            if short := list(metrics.get("DimensionExhausted") or ()):
                return f"waits for a node with free {' and '.join(short)}"
            if filtered := list(metrics.get("ConstraintFiltered") or ()):
                return f"waits for a node that is not ruled out by: {', '.join(filtered)}"
            return "waits for a node to be ready"
    return None
