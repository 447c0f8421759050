"""What the wrapper and Nomad say of a task, as an ending."""

import re
from typing import Any

from yurt.base.units import MIB, counted
from yurt.config.keys.nomad_keys import TASK
from yurt.engines.base import read_app_code, signal_behind
from yurt.machine.cgroups.peak import MemoryUse, needed_peak
from yurt.model.reasons import startup
from yurt.model.reasons.reason import Reason
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker

Allocation = dict[str, Any]
NEEDS = "a POSIX shell at /bin/sh with cat, mkdir, mv, rm and sleep, and tar"
SAMPLED_SECONDS = 1.0  # A job that is shorter may fall between the wrapper's samples.
_FOLDER_FAILED = 74  # The wrapper's status when it cannot keep a job's log or result.
_PAGE = 4096  # The least that a node's page can be.


def parse_result(text: str) -> dict[str, str] | None:
    """The wrapper's result, once it has written all of it."""
    if not text.endswith("\nend\n"):
        return None
    return dict(line.partition("=")[::2] for line in text.splitlines())


def ending_from(result: dict[str, str], worker: Worker, stopped_as: Outcome) -> Ending:
    def number(name: str) -> int | None:
        return int(text) if (text := result.get(name, "")).isdigit() else None

    if (status := number("status")) is None:
        return _killed_with_wrapper()
    outcome, detail, peak = Outcome.EXIT if status else Outcome.OK, None, number("peak")
    seconds = round(float(result["ended"]) - float(result["began"]), 2)
    # Nomad ignores MemoryMaxMB if oversubscription is off after all.
    limit = min(worker.limit, max(worker.memory, number("limit") or worker.limit))
    if number("evicted") and number("stopped") is not None:
        outcome = Outcome.EVICTED
    elif number("kills"):
        # Only v2 counts the times that the limit was hit.
        hits = number("limit_hits")
        at_limit = (peak or 0) + MIB >= limit if hits is None else hits > 0
        outcome = Outcome.OOM if at_limit else Outcome.EVICTED
    elif (processes := number("stopped")) is not None:
        outcome = Outcome.EXIT if number("abandoned") else stopped_as
        if number("timed_out"):
            outcome = Outcome.TIMEOUT
        detail = f"{counted(processes, 'process')} killed" if outcome is Outcome.TIMEOUT else None
    if outcome is not Outcome.OOM:
        if peak and peak == number("earlier_peak"):
            # The kernel's mark is an earlier job's. No job holds more pages than it has touched.
            touched = (number("faults") or 0) * _PAGE + (number("reclaimable") or 0)
            if worker.spec.memory:  # So loose a bound does not show that it outgrew its size.
                touched = min(touched, worker.memory)
            touched = max(touched, number("needed") or 0)
            peak = min(peak, touched) if seconds < SAMPLED_SECONDS else None
        highest = MemoryUse(number("needed") or 0, number("reclaimable") or 0)
        peak = needed_peak(highest, kernel_peak=peak, file_traffic=number("traffic") or 0)
    times = re.findall(r"(\d+)m *([\d.]+)s", f"{result['user']} {result['system']}")
    cpu_seconds = sum(60 * int(minutes) + float(rest) for minutes, rest in times)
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
        cpu_seconds=cpu_seconds if times else None,
        seconds=seconds,
        detail=detail,
        limit_bytes=limit,
    )


def outgrew_at(result: dict[str, str]) -> float | None:
    """The seconds into the job at which the wrapper first saw it above its declared size."""
    if not (result.get("outgrew") and result.get("began")):
        return None
    return round(float(result["outgrew"]) - float(result["began"]), 2)


def state_of(allocation: Allocation | None, task: str) -> dict[str, Any]:
    return ((allocation or {}).get("TaskStates") or {}).get(task) or {}


def events(allocation: Allocation | None, task: str = TASK) -> list[dict[str, Any]]:
    return state_of(allocation, task).get("Events") or []


def is_pending(allocation: Allocation) -> bool:
    """Nomad calls an allocation running as soon as a sidecar runs, so ask the main task too."""
    is_starting = state_of(allocation, TASK).get("State") == "pending"
    return allocation["ClientStatus"] == "pending" or (is_starting and not is_over(allocation))


def ending_of_sidecar(allocation: Allocation | None, task: str) -> Ending | None:
    """How a sidecar that has failed by itself ended, as Nomad tells it."""
    if not state_of(allocation, task).get("Failed"):
        return None
    found = events(allocation, task)
    exits = [event.get("Details") or {} for event in found if event["Type"] == "Terminated"]
    if not exits:
        return Ending(outcome=Outcome.START_FAILED, detail=_failure_in(found))
    code = int(exits[-1].get("exit_code", 1))
    if exits[-1].get("oom_killed") == "true":
        return Ending(outcome=Outcome.OOM, exit_code=code)
    return Ending(outcome=Outcome.EXIT if code else Outcome.OK, exit_code=code)


def is_over(allocation: Allocation | None) -> bool:
    return allocation is None or allocation["ClientStatus"] not in ("pending", "running")


def driver_saw_oom(allocation: Allocation | None) -> bool:
    return any((e.get("Details") or {}).get("oom_killed") == "true" for e in events(allocation))


def ending_without_result(allocation: Allocation | None, *, began: bool) -> Ending:
    """The ending of a task that ended, or vanished, before the wrapper could report."""
    if allocation is None:
        return Ending(outcome=Outcome.LOST, detail="its Nomad job was removed")
    if allocation["ClientStatus"] in ("lost", "unknown"):
        return Ending(outcome=Outcome.LOST, detail=f"Nomad lost the node {allocation['NodeName']}")
    if allocation["DesiredStatus"] != "run":
        return Ending(outcome=Outcome.EVICTED, detail=why_stopped(allocation))
    if failure := _failure_of_another_task(allocation):
        return Ending(outcome=Outcome.EXIT if began else Outcome.START_FAILED, detail=failure)
    exits = [event for event in events(allocation) if event["Type"] == "Terminated"]
    code = int(exits[-1]["Details"].get("exit_code", 1)) if exits else None
    if driver_saw_oom(allocation):
        return Ending(outcome=Outcome.OOM, exit_code=code)
    if began:
        if code == _FOLDER_FAILED:
            return ending_without_folder()
        # The wrapper's status is the job's only if the job killed it; else the result is just gone.
        if code == 137:
            return _killed_with_wrapper()
        return Ending(
            outcome=Outcome.LOST, detail="its task ended before yurt could read the result"
        )
    reason = _failure_in(events(allocation)) or allocation.get("ClientDescription") or "it failed"
    if code == 127 or "/bin/sh" in reason:
        return Ending(
            outcome=Outcome.START_FAILED, detail=f"on Nomad, a job needs {NEEDS} ({reason})"
        )
    # Nomad's executor can be killed for memory while it launches a small task.
    lost_executor = reason.endswith("EOF") and not reason.startswith("Template")
    is_transient = lost_executor or code in (75, 137)
    return Ending(outcome=Outcome.LOST if is_transient else Outcome.START_FAILED, detail=reason)


def _killed_with_wrapper() -> Ending:
    return Ending(outcome=Outcome.EXIT, exit_code=137, detail="yurt's wrapper was killed with it")


def ending_without_folder() -> Ending:
    """A failure rather than a loss: the job may have done its work, or would fill the next disk."""
    return Ending(
        outcome=Outcome.EXIT, detail="its task's folder on the node is full or was emptied"
    )


def why_stopped(allocation: Allocation) -> str:
    reason = allocation.get("DesiredDescription") or _failure_in(events(allocation))
    return f"Nomad stopped it: {reason or 'no reason given'}"


def tells_why_stopped(allocation: Allocation | None) -> bool:
    if allocation is None or is_over(allocation) or allocation["DesiredStatus"] != "run":
        return True
    return bool(_failure_of_another_task(allocation))


def stopped_ending(allocation: Allocation | None, ending: Ending) -> Ending:
    """Amend the ending of a job that was ended because Nomad stopped its task."""
    if allocation and (failure := _failure_of_another_task(allocation)):
        ending.outcome, ending.exit_code, ending.signal = Outcome.EXIT, None, None
        ending.detail = failure
    else:
        ending.detail = why_stopped(allocation) if allocation else "its Nomad job was removed"
    return ending


def _failure_of_another_task(allocation: Allocation) -> str | None:
    for name, state in (allocation.get("TaskStates") or {}).items():
        if name != TASK and state.get("Failed"):
            return f"the task {name} beside it failed: {_failure_in(events(allocation, name))}"
    return None


def _failure_in(found: list[dict[str, Any]]) -> str | None:
    """Nomad's own words, from the event that says most."""
    causes = (
        [event for event in found if "Fail" in event["Type"] and "Sibling" not in event["Type"]]
        or [event for event in found if event["Type"] == "Terminated"]
        or [event for event in found if event.get("FailsTask") or event["Type"] == "Killing"]
    )
    return " ".join(causes[-1]["DisplayMessage"].split()) if causes else None


def missing_for_template(allocation: Allocation) -> str | None:
    """What a task that has not started waits to read, such as a variable."""
    for state in (allocation.get("TaskStates") or {}).values():
        for event in (state.get("Events") or [])[-1:]:
            if event["Type"] == "Template" and event["DisplayMessage"].startswith("Missing: "):
                missing = event["DisplayMessage"].removeprefix("Missing: ")
                return re.sub(
                    r"nomad\.var\.block\(([^@)]*)[^)]*\)", r"the Nomad variable \1", missing
                )
    return None


def lacks_room(evaluations: list[dict[str, Any]]) -> bool:
    failures = (evaluation.get("FailedTGAllocs") or {} for evaluation in evaluations)
    return any(
        metrics.get("NodesExhausted") for by_group in failures for metrics in by_group.values()
    )


def why_unplaced(evaluations: list[dict[str, Any]]) -> Reason | None:
    for evaluation in sorted(evaluations, key=lambda found: -found["ModifyIndex"]):
        for metrics in (evaluation.get("FailedTGAllocs") or {}).values():
            if short := list(metrics.get("DimensionExhausted") or ()):
                return startup.node_with(short)
            if filtered := list(metrics.get("ConstraintFiltered") or ()):
                return startup.node_meeting(filtered)
            return startup.READY_NODE
    return None
