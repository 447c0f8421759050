"""A job as the scheduler sees it during a run, and the hooks for showing that to people."""

import asyncio
from collections.abc import Collection

from msgspec import Struct, msgpack
from msgspec.structs import replace

from yurt.engines.base import Running
from yurt.model.results import AttemptResult
from yurt.model.specs import Job
from yurt.model.states import Outcome, Status
from yurt.policy.capacity.accounts import Claim
from yurt.policy.jobs.retry import Limits, Settings
from yurt.store.runs import LiveRun

WAITS_FOR_ROOM = "waits for room"


class Plan(Struct):
    """A job's next attempt, stored so that it survives a restart."""

    settings: Settings
    not_before: float  # Wall-clock time.
    wait: float  # Bounds the rest of the wait, should the clock have been set back.
    service_sizes: dict[str, int] = {}

    @staticmethod
    def decode(blob: bytes) -> "Plan":
        return msgpack.decode(blob, type=Plan)


class JobState(Struct, eq=False):
    job: Job
    id: int
    limits: Limits
    attempts: int = 0
    priority: float = 0.0
    status: Status = Status.PENDING
    reason: str | None = None
    input_bytes: int | None = None
    peers: str | None = None  # Once the pools that it needs are ready.
    settings: Settings | None = None  # Of the latest or the planned attempt.
    service_sizes: dict[str, int] = {}  # Likewise.
    claim: tuple[int, Claim] | None = None  # With the revision of the sizes that it rests on.
    failures: dict[str, int] = {}
    suspect_size: int = 0  # It failed at this size, perhaps for want of memory.
    queued: float = 0.0  # When it last began to wait for room.
    record: AttemptResult | None = None  # The attempt under way.
    task: asyncio.Task[None] | None = None
    running: Running | None = None

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def is_allowed_failure(self) -> bool:
        return self.status is Status.FAILED and self.job.control.allow_failure

    @property
    def own_limits(self) -> Limits:
        """What is left for the job itself, beside its services."""
        if not (services := self.job.worker.services):
            return self.limits
        return replace(
            self.limits,
            memory=self.limits.memory - sum(self.service_sizes.values()),
            cpu=self.limits.cpu - sum(each.reserved_cpu for each in services.values()),
        )

    def resume_with(self, settings: Settings) -> None:
        """Take settings from before a restart, cut down to a capacity that may have shrunk."""
        limits = self.own_limits
        memory, cpu = min(settings.memory, limits.memory), min(settings.cpu, limits.cpu)
        self.settings = Settings(memory=memory, cpu=cpu, timeout=settings.timeout, env=settings.env)

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        if self.running:
            self.running.stop(outcome, at_once=at_once)
        elif self.task and not self.task.cancelling():
            # Later, so that the task has begun and can report its own end.
            asyncio.get_running_loop().call_soon(self._cancel_start, outcome)

    def _cancel_start(self, outcome: Outcome) -> None:
        if self.running:
            self.running.stop(outcome)
        elif self.task and not self.task.cancelling():
            self.task.cancel()


class Progress(Struct, frozen=True):
    done: int
    total: int
    active: Collection[JobState]
    waiting: Collection[JobState]  # The first few that are ready but held up.


class Observer:
    """Hears of each step after it is stored. This one ignores them all."""

    def notice(self, message: str) -> None: ...

    def run_began(self, run: LiveRun, total: int, done: int) -> None: ...

    def focus(self, job: str) -> None:
        """The run is for this one job, which will run by itself."""

    def jobs_added(self, count: int) -> None: ...

    def ended_unrun(self, state: JobState) -> None:
        """It has its final status, and no attempt gave it that."""

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None: ...

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None: ...

    def held_up(self, state: JobState) -> None:
        """Something outside this run keeps the job from starting; `state.reason` says what."""

    def pausing(self) -> None:
        """The process is about to stop, and leave the terminal to the shell."""

    def progress(self, progress: Progress) -> None: ...
