"""Says when a worker may start. Jobs, pool members and Jenkins agents all come through here."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping
from itertools import islice

from msgspec.structs import replace

from yurt.machine.governor import MemoryGovernor
from yurt.machine.growing_size import GrowingSize
from yurt.machine.ledger.pipelines import Pipeline
from yurt.machine.ledger.storage import OwnLedger
from yurt.machine.ledger.tmpfs import Leftovers, describe_leftover, find_leftover
from yurt.machine.protocols import Governed, Machine
from yurt.model.reasons import room
from yurt.model.reasons.reason import Reason
from yurt.model.resources import Resources
from yurt.model.results import AttemptResult, Kind
from yurt.model.specs import WorkerSpec
from yurt.policy.capacity.accounts import (
    NO_PIPES,
    Account,
    Claim,
    EnclosingJob,
    Grant,
    Holder,
    MemberHolder,
    Pipes,
    RunHolder,
    grants_of,
    held,
)
from yurt.policy.capacity.packing import MayStart, Packer, always
from yurt.policy.capacity.waiting import why_waiting
from yurt.store.runs import LiveRun
from yurt.store.store import Store

MOST_SUBMITTED = 200  # To an engine that does its own queueing.
# Seconds between polls.
_HOLDING, _FIRST_IN_LINE, _BEHIND_OTHERS = 0.1, 0.5, 2.0
_ONE_SLOT = Claim(Resources(counts={"slot": 1}))

SizeOf = Callable[[], Resources]


def counts_of(spec: WorkerSpec, project: str) -> dict[str, int]:
    """The counted resources that a worker asks of this machine's capacity."""
    key = spec.exclusion_key(project)
    return {key: 1} if key else {}


def admission_for(
    store: Store, machine: Machine | None, run: LiveRun, *, pipes: Pipes = NO_PIPES
) -> "Admission":
    if machine:
        return MachineAdmission.of_run(store, machine, run, pipes)
    return Admission(Account(capacity=Resources(counts={"slot": MOST_SUBMITTED})))


class Admission:
    """Hands out submission slots in order of priority, for an engine with its own scheduler."""

    def __init__(self, account: Account) -> None:
        self._packer = Packer(account, self._claim_of)
        self._account, self._queue = account, self._packer.queue
        self._clock = asyncio.get_running_loop().time

    def __contains__(self, name: str) -> bool:
        return name in self._queue

    @property
    def has_waiting(self) -> bool:
        return bool(self._queue)

    @property
    def is_contended(self) -> bool:
        """Whether a job may be waiting for room, in this process or another."""
        return self.has_waiting

    @property
    def poll_seconds(self) -> float:
        return _HOLDING if self._account.grants else _FIRST_IN_LINE

    def request(self, name: str, priority: float, spec: WorkerSpec, size: SizeOf) -> None:
        """Queue a job. `size` gives CPU and memory, and is asked late, since sizes are learned."""
        self._packer.push(name, priority)

    def adopt(self, name: str) -> None:
        """Queue a job that runs already, and is therefore granted at once."""
        self._packer.push(name, math.inf)

    def withdraw(self, name: str) -> None:
        """Take a job out of the queue. The process keeps its place in line until `admit`."""
        self._queue.remove(name)

    def release(self, name: str) -> None:
        self._account.grants.pop(name, None)  # A recovered job was never admitted.

    def admit(self, may_start: MayStart = always) -> list[str]:
        """Give the jobs that start now. Call inside a transaction, and `announce` after it."""
        return self._packer.admit((), self._clock(), may_start)

    def announce(self) -> None:
        """Wake the processes for which the last `admit` has made room."""

    def attend(self, wake: Callable[[], None]) -> None:
        """Have `admit` answer running jobs too, which call `wake` when they need more memory."""

    def take_growth(self) -> list[GrowingSize]:
        """The running workers that have grown, been held or gone on since the last call."""
        return []

    def poll(self, running: Mapping[str, Governed]) -> bool:
        """Look at the other processes and at these jobs. True if `admit` is due."""
        return False

    def waiting(self, most: int) -> list[str]:
        """Some of the jobs that wait, the next to start first."""
        return list(islice(self._queue.in_order(), most))

    def why_waiting(self, name: str) -> Reason:
        return room.submission_slot(MOST_SUBMITTED)

    def held_by_others(self) -> Resources:
        return Resources()

    def step_aside(self) -> None:
        """Tell the other processes that this one is about to be suspended."""

    async def count_leftover(self, name: str, attempt: AttemptResult) -> str | None:
        """Have the next `admit` count what an attempt left in a tmpfs. Gives a notice of it."""
        return None

    def leftovers(self) -> Leftovers | None:
        return None

    def _claim_of(self, name: str) -> Claim:
        return _ONE_SLOT


class MachineAdmission(Admission):
    """Shares one capacity with every other yurt process that uses the same store."""

    def __init__(
        self, store: Store, machine: Machine, owner: str, project: str, holder: Holder
    ) -> None:
        super().__init__(Account(holder=holder, capacity=machine.capacity))
        self._machine, self._project, self._holder = machine, project, holder
        self._ledger = OwnLedger(store, machine.share, self._clock, owner, self._account)
        self._pipeline = Pipeline(holder.pipes if isinstance(holder, RunHolder) else NO_PIPES)
        self._requests: dict[str, tuple[Claim, SizeOf]] = {}
        self._attends = False
        self.governor = MemoryGovernor(machine, self._ledger)

    @classmethod
    def of_run(
        cls, store: Store, machine: Machine, run: LiveRun, pipes: Pipes = NO_PIPES
    ) -> "MachineAdmission":
        holder = RunHolder(run.kind, run.id, os.getpid(), str(run.workspace), pipes)
        return cls(store, machine, run.owner, run.project, holder)

    @property
    def is_contended(self) -> bool:
        return bool(self._queue or self._ledger.others or self.governor.allotter.is_anyone_held)

    @property
    def poll_seconds(self) -> float:
        if self.governor.hurry:
            return self.governor.hurry
        mine = self._account.pending
        theirs = (account.pending for account in self._ledger.others.values() if account.pending)
        # The oldest waiter watches for holders that die, and whoever frees room wakes the next.
        if mine and not self._account.grants and any(claim.since < mine.since for claim in theirs):
            return _BEHIND_OTHERS
        return super().poll_seconds

    def request(self, name: str, priority: float, spec: WorkerSpec, size: SizeOf) -> None:
        is_elastic = spec.memory is None
        claim = Claim(
            Resources(counts=counts_of(spec, self._project)),
            elastic=is_elastic,
            lasting=isinstance(self._holder, MemberHolder),
            grouped=is_elastic and self._machine.limits_together(spec),
            step=self._holder.kind is Kind.BUILD,
        )
        self._requests[name] = claim, size
        super().request(name, priority, spec, size)

    def adopt(self, name: str) -> None:
        # It may be a build tool that waits for a step, so no step can wait for its end.
        claim = Claim(Resources(), elastic=True, lasting=True, adopted=True)
        self._requests[name] = claim, Resources
        super().adopt(name)

    def withdraw(self, name: str) -> None:
        super().withdraw(name)
        self._requests.pop(name, None)

    def admit(self, may_start: MayStart = always) -> list[str]:
        self._ledger.begin()
        if self._attends:
            self.governor.allotter.allot()
        rivals, now = self._rivals(), self._clock()
        started = self._packer.admit(rivals, now, may_start)
        if self._queue and not started and self._pipeline.holders_among(rivals):
            started = self._packer.admit(rivals, now, may_start, is_awaited=True)
        for name in started:
            del self._requests[name]
        first = self._queue.first()
        self._account.first_waiting = (first, self._claim_of(first)) if first else None
        self._account.waiting = len(self._queue)
        self.governor.limit()
        self._ledger.save()
        return started

    def announce(self) -> None:
        self._ledger.announce()
        if self._attends:
            self.governor.allotter.lend()

    def attend(self, wake: Callable[[], None]) -> None:
        self._attends, self._machine.sizes.on_request = True, wake

    def take_growth(self) -> list[GrowingSize]:
        return self.governor.allotter.take_news()

    def poll(self, running: Mapping[str, Governed]) -> bool:
        has_changed = self._ledger.look()
        is_limit_due = self.governor.govern(running)
        if self._ledger.needs_transaction() or is_limit_due:
            return True
        if not self._queue:
            return False
        others = list(self._ledger.others.values())
        has_traced = self._pipeline.trace_new(others)
        is_awaited = (has_changed or has_traced) and self._pipeline.holders_among(others)
        if is_awaited or self._packer.is_pending_due(others):
            return True
        is_unsettled = has_changed or any(account.pending for account in others)
        return is_unsettled and self._packer.may_backfill(others)

    def why_waiting(self, name: str) -> Reason:
        rivals = self._rivals()
        piped = self._pipeline.holders_among(rivals)
        return why_waiting(self._claim_of(name), self._account, rivals, piped)

    def held_by_others(self) -> Resources:
        return held(grants_of(self._ledger.others.values()))

    def step_aside(self) -> None:
        self._ledger.step_aside()

    async def count_leftover(self, name: str, attempt: AttemptResult) -> str | None:
        assert isinstance(self._holder, RunHolder)
        if not (leftover := await find_leftover(name, attempt, self._holder.run)):
            return None
        self._ledger.new_leftovers.append(leftover)
        return describe_leftover(leftover)

    def leftovers(self) -> Leftovers | None:
        return self.governor.leftovers()

    def _claim_of(self, name: str) -> Claim:
        claim, size = self._requests[name]
        return replace(claim, resources=replace(size(), counts=claim.resources.counts))

    def _rivals(self) -> list[Account]:
        """The other accounts. Inside a job, that job's own processes take from the share too."""
        others = list(self._ledger.others.values())
        first = self._machine.share and self._queue.first()
        # A build counts those processes with its tool.
        if not first or self._holder.kind is Kind.BUILD:
            return others
        size = self._machine.overhead()
        if not any(account.grants for account in self._ledger.accounts):
            need = self._claim_of(first).resources.memory
            size = max(0, min(size, self._account.usable.memory - need))  # One may always run.
        grant = Grant(Claim(Resources(0, size)), since=0.0)
        return [*others, Account({"the enclosing job's own processes": grant}, EnclosingJob())]
