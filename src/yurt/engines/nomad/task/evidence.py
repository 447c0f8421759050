"""What Nomad says of a task."""

import re
from typing import Any

from yurt.config.keys.nomad_keys import TASK
from yurt.engines.remote.protocol import FOLDER_FAILED, NEEDS
from yurt.engines.remote.results import ending_without_folder, killed_with_wrapper
from yurt.engines.remote.task import Status
from yurt.model.reasons import startup
from yurt.model.reasons.reason import Reason
from yurt.model.states import Outcome
from yurt.model.worker import Ending

Allocation = dict[str, Any]


def status_of(allocation: Allocation | None) -> Status:
    if allocation is None:
        return Status(is_over=True, is_lost=True)
    return Status(
        node=allocation["NodeID"],
        node_name=allocation["NodeName"],
        is_pending=is_pending(allocation),
        is_over=is_over(allocation),
        is_lost=allocation["ClientStatus"] in ("lost", "unknown"),
        is_stopped=allocation["DesiredStatus"] != "run"
        or bool(_failure_of_another_task(allocation)),
        saw_oom=driver_saw_oom(allocation),
    )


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
        if code == FOLDER_FAILED:
            return ending_without_folder()
        # The wrapper's status is the job's only if the job killed it; else the result is just gone.
        if code == 137:
            return killed_with_wrapper()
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


def why_stopped(allocation: Allocation) -> str:
    reason = allocation.get("DesiredDescription") or _failure_in(events(allocation))
    return f"Nomad stopped it: {reason or 'no reason given'}"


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
