"""What the scheduler keeps of a job and of its attempt. Others only read it."""

import asyncio

from msgspec import Struct

from yurt.engines.base import Running
from yurt.model.jobs import Job
from yurt.model.reasons import waits
from yurt.model.reasons.reason import Reason
from yurt.model.results import AttemptResult
from yurt.model.states import Outcome, Status
from yurt.policy.jobs.decision import Action, Decision
from yurt.policy.jobs.lifecycle import Concluded, Lifecycle, Retried
from yurt.scheduler.sizes import JobSizes


class Attempt(Struct, eq=False):
    job: Job
    job_id: int
    record: AttemptResult
    is_recovered: bool = False  # A dead yurt started it.
    is_stopped: bool = False
    revision: int | None = None  # Of the sizer, when it gave the sizes. None if a retry set them.
    admitted_with: int = 0  # Its memory, before any resizing.
    is_unplaced: bool = False  # The engine says that it waits for a node.
    is_resized: bool = False  # The engine has yet to be given its new sizes.
    task: asyncio.Task[None] | None = None
    running: Running | None = None  # While its command runs.
    ended: Running | None = None  # The engine keeps its ending until that is acknowledged.
    decision: Decision | None = None  # After a failure.

    @property
    def is_to_be_repeated(self) -> bool:
        """An attempt that died with an earlier yurt has no decision, and is repeated too."""
        return self.decision.action is Action.RETRY if self.decision else self.record.interrupted

    def event(self, now: float) -> Retried | Concluded:
        """What its ending means for the job."""
        if self.record.interrupted and not self.decision:
            return Retried(waits.ROOM)
        if not (decision := self.decision):
            is_ok = self.record.outcome is Outcome.OK
            return Concluded(Status.SUCCEEDED if is_ok else Status.CANCELLED)
        if decision.action is Action.RETRY:
            return Retried(decision.reason, now + decision.wait if decision.wait else 0.0)
        is_paused = decision.action is Action.PAUSE
        return Concluded(Status.PAUSED if is_paused else Status.FAILED, decision.reason)

    def start_afresh(self) -> None:
        """Take it back from the engine at once, before it can be placed with its old sizes."""
        assert self.task
        self.is_unplaced, self.is_resized = False, True
        self.task.cancel()

    def stop(self, *, at_once: bool) -> None:
        self.is_stopped = True
        if self.running:
            self.running.stop(Outcome.CANCELLED, at_once=at_once)
        else:
            # Later, so that the task has begun and can report its own end.
            asyncio.get_running_loop().call_soon(self._interrupt)

    def _interrupt(self) -> None:
        if self.running:
            self.running.stop(Outcome.CANCELLED)
        elif self.task and not self.task.cancelling():
            self.task.cancel()


class JobState(Struct, eq=False, kw_only=True):
    job: Job
    name: str  # The job's, which is read too often for a property.
    id: int  # Of its row in the store.
    life: Lifecycle
    sizes: JobSizes
    attempts: int = 0
    priority: float = 0.0
    not_before: float = 0.0  # When a retry that a dead yurt planned is due.
    is_adopted: bool = False  # Its command runs already, and does not wait for room.
    failures: dict[str, int] = {}  # So far, for each retry rule.
    attempt: Attempt | None = None

    @property
    def status(self) -> Status:
        return self.life.status

    @property
    def reason(self) -> Reason | None:
        return self.life.reason

    @property
    def running(self) -> Running | None:
        return self.attempt.running if self.attempt else None

    @property
    def is_allowed_failure(self) -> bool:
        return self.life.status is Status.FAILED and self.job.control.allow_failure
