"""Waits for Nomad to start a task, and says what holds it up."""

import time
from contextlib import suppress

from yurt.base.errors import Say
from yurt.base.units import format_duration
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.task import DATA, Task
from yurt.model.starting import StartFailed
from yurt.net.nomad.api import NomadError, Unreachable

FIRST_LOOK = 0.3  # At whether idle workers should make room for it.
FIRST_POLL, LONGEST_POLL = 2.0, 15.0  # On top of the blocking query.
EARLY_LOOKS = (0.05, 0.1, 0.15, 0.2, 0.3)
TEMPLATE_SECONDS = 300.0


async def await_start(task: Task, waiting: Say, timeout: float | None) -> None:
    """Returns also if it has failed or gone. Raises StartFailed if a template stays unrendered."""
    pause, patience = FIRST_LOOK, min(timeout or TEMPLATE_SECONDS, TEMPLATE_SECONDS)
    deadline, has_looked = None, False
    try:
        while task.exists and (not task.allocation or evidence.is_pending(task.allocation)):
            await task.pause(pause if deadline is None else FIRST_POLL)
            is_overdue = not task.changed.is_set()
            await task.refresh()
            if task.allocation:
                task.is_blocked, task.placed_at = False, task.placed_at or time.monotonic()
                if not has_looked and await _has_started_unreported(task):
                    return
                has_looked = True
            if not is_overdue:
                continue
            reason = await _hold_up(task)
            if reason and pause >= FIRST_POLL:
                waiting(reason)
            pause = min(max(2 * pause, FIRST_POLL), LONGEST_POLL)
            if task.allocation and (missing := evidence.missing_for_template(task.allocation)):
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() > deadline:
                    raise StartFailed(
                        f"after {format_duration(patience)}, a template still lacks {missing}; "
                        "it is missing, or no policy lets the job read it"
                    )
    finally:
        task.is_blocked = False


async def _has_started_unreported(task: Task) -> bool:
    """A client takes up to a second to tell the servers, so this asks the client."""
    for pause in EARLY_LOOKS if task.driver == "raw_exec" else ():
        if task.changed.is_set() or evidence.is_over(task.allocation):
            break
        with suppress(NomadError, Unreachable):
            if "pid" in await task.files(DATA):
                return True
        await task.pause(pause)
    return False


async def _hold_up(task: Task) -> str | None:
    if allocation := task.allocation:
        if missing := evidence.missing_for_template(allocation):
            return f"waits for {missing}, which a template reads"
        last = (evidence.events(allocation, name)[-1:] for name in allocation["TaskStates"] or ())
        latest = [each for events in last for each in events if each["Type"] == "Driver"]
        return (
            f"waits on {allocation['NodeName']}: {latest[0]['DisplayMessage']}" if latest else None
        )
    if (job := await task.api.get(f"/v1/job/{task.job_id}")) is None or job["Stop"]:
        task.exists = False
        return None
    evaluations = await task.api.get(f"/v1/job/{task.job_id}/evaluations") or []
    task.is_blocked = evidence.lacks_room(evaluations)
    return evidence.why_unplaced(evaluations)
