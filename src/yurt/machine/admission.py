"""Says when a worker may start. Jobs, pool members and CI agents all come through here."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping
from itertools import islice

from msgspec.structs import replace

from yurt.machine.counted import counted_capacity
from yurt.machine.governor import MemoryGovernor
from yurt.machine.growing_size import GrowingSize
from yurt.machine.ledger.pipelines import Pipeline
from yurt.machine.ledger.storage import OwnLedger
from yurt.machine.ledger.tmpfs import Leftovers, describe_leftover, find_leftover
from yurt.machine.outsiders import OTHER_PROGRAMS, OthersMemory, leaving_room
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
    Grant,
    Holder,
    MemberHolder,
    Outsiders,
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
_SLOT = "slot"
_ONE_SLOT = Claim(Resources(counts={_SLOT: 1}))

SizeOf = Callable[[], Resources]


def admission_for(
    store: Store,
    machine: Machine | None,
    run: LiveRun,
    *,
    pipes: Pipes = NO_PIPES,
    has_counts: bool = False,
) -> "Admission":
    """`has_counts` says that a job asks for a counted resource, which every engine shares."""
    if machine:
        return MachineAdmission.of_run(store, machine, run, pipes)
    slots = Resources(counts={_SLOT: MOST_SUBMITTED})
    if not has_counts:
        return Admission(Account(capacity=slots))
    holder = RunHolder(run.kind, run.id, os.getpid(), str(run.workspace))
    capacity = slots + Resources(counts=counted_capacity())
    return LedgerAdmission(store, run.owner, Account(holder=holder, capacity=capacity))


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

    def cards_of(self, name: str) -> tuple[str, ...]:
        """The graphics cards of a job that has been admitted."""
        return self._account.grants[name].claim.cards

    def first_part(self, name: str) -> int | None:
        """The memory with which a compiler was started early, if it was."""
        grant = self._account.grants.get(name)
        return grant.claim.resources.memory if grant and grant.claim.full_memory else None

    def set_priority(self, priority: int) -> None:
        """Of this process among the user's others. It counts from the next `admit`."""
        self._account.priority = priority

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


class LedgerAdmission(Admission):
    """Shares one capacity with every other yurt process that uses the same store."""

    def __init__(self, store: Store, owner: str, account: Account, share: str = "") -> None:
        super().__init__(account)
        self._ledger = OwnLedger(store, share, self._clock, owner, account)
        self._requests: dict[str, tuple[Claim, SizeOf]] = {}
        self._outsiders: Account | None = None

    @property
    def is_contended(self) -> bool:
        return bool(self._queue or self._ledger.others or self._ledger.other_users)

    @property
    def is_anyone_waiting(self) -> bool:
        others = (*self._ledger.others.values(), *self._ledger.other_users)
        return self.has_waiting or any(account.pending for account in others)

    @property
    def poll_seconds(self) -> float:
        mine = self._account.pending
        theirs = (account.pending for account in self._ledger.others.values() if account.pending)
        # The first waiter watches for holders that die, and whoever frees room wakes the next.
        ahead = (claim for claim in theirs if mine and claim.rank < mine.rank)
        if not self._account.grants and any(claim.resources.memory for claim in ahead):
            return _BEHIND_OTHERS
        # Another user's yurt cannot wake this one.
        return _HOLDING if self._ledger.other_users else super().poll_seconds

    def request(self, name: str, priority: float, spec: WorkerSpec, size: SizeOf) -> None:
        self.push(name, priority, Claim(Resources(counts={_SLOT: 1} | spec.resources)), Resources)

    def push(self, name: str, priority: float, claim: Claim, size: SizeOf) -> None:
        """`claim` has the counts, and `size` gives CPU and memory."""
        self._requests[name] = claim, size
        self._packer.push(name, priority)

    def withdraw(self, name: str) -> None:
        super().withdraw(name)
        self._requests.pop(name, None)

    def admit(self, may_start: MayStart = always) -> list[str]:
        self._ledger.begin()
        started = self._grant(may_start)
        for name in started:
            del self._requests[name]
        first = self._queue.first()
        self._account.first_waiting = (first, self._claim_of(first)) if first else None
        self._account.waiting = len(self._queue)
        self._save()
        return started

    def announce(self) -> None:
        self._ledger.announce()

    def poll(self, running: Mapping[str, Governed]) -> bool:
        has_changed = self._ledger.look()
        return self._ledger.needs_transaction() or self._may_admit(has_changed=has_changed)

    def why_waiting(self, name: str) -> Reason:
        return why_waiting(self._claim_of(name), self._account, self._rivals())

    def held_by_others(self) -> Resources:
        return held(grants_of((*self._ledger.others.values(), *self._ledger.other_users)))

    def step_aside(self) -> None:
        self._ledger.step_aside()

    def _grant(self, may_start: MayStart, *, is_awaited: bool = False) -> list[str]:
        confirm = self._is_undisputed if self._ledger.is_shared else None
        return self._packer.admit(
            self._rivals(), self._clock(), may_start, is_awaited=is_awaited, confirm=confirm
        )

    def _is_undisputed(self) -> bool:
        """Publish, and then look. Of two users who take the same room at once, one sees the other.

        A lock would do too, but whoever held it could then block everyone.
        """

        def grants() -> set[tuple[float, tuple[str, ...]]]:
            return {(it.since, it.claim.cards) for it in grants_of(self._ledger.other_users)}

        known = grants()
        self._ledger.publish()
        self._ledger.read_other_users()
        return grants() <= known

    def _save(self) -> None:
        self._ledger.save()

    def _may_admit(self, *, has_changed: bool) -> bool:
        if not self._queue:
            return False
        outsiders, rivals = self._outsiders, self._rivals()
        if self._packer.is_pending_due(rivals):
            return True
        has_changed |= outsiders != self._outsiders
        is_unsettled = has_changed or any(account.pending for account in rivals)
        return is_unsettled and self._packer.may_backfill(rivals)

    def _claim_of(self, name: str) -> Claim:
        claim, size = self._requests[name]
        return replace(claim, resources=replace(size(), counts=claim.resources.counts))

    def _rivals(self) -> list[Account]:
        rivals = [*self._ledger.others.values(), *self._ledger.other_users]
        first = self._queue.first()
        grants = self._taken_by_outsiders(self._claim_of(first), rivals) if first else {}
        self._outsiders = Account(grants, Outsiders()) if grants else None
        return [*rivals, self._outsiders] if self._outsiders else rivals

    def _taken_by_outsiders(self, first: Claim, rivals: list[Account]) -> dict[str, Grant]:
        return {}


class MachineAdmission(LedgerAdmission):
    """For workers on this machine, which it also keeps within the capacity while they run."""

    def __init__(
        self, store: Store, machine: Machine, owner: str, project: str, holder: Holder
    ) -> None:
        account = Account(holder=holder, capacity=machine.capacity)
        super().__init__(store, owner, account, machine.share)
        self._machine, self._project, self._holder = machine, project, holder
        self._pipeline = Pipeline(holder.pipes if isinstance(holder, RunHolder) else NO_PIPES)
        self._others_memory = OthersMemory(machine.available_memory)
        self._attends = False
        #: Set by a build. See `Claim.compiler`.
        self.is_compiler: Callable[[str], bool] = lambda name: False
        self.governor = MemoryGovernor(machine, self._ledger)

    @classmethod
    def of_run(
        cls, store: Store, machine: Machine, run: LiveRun, pipes: Pipes = NO_PIPES
    ) -> "MachineAdmission":
        holder = RunHolder(run.kind, run.id, os.getpid(), str(run.workspace), pipes)
        admission = cls(store, machine, run.owner, run.project, holder)
        admission._packer.is_expected = run.is_detached
        return admission

    @property
    def is_contended(self) -> bool:
        return super().is_contended or self.governor.allotter.is_anyone_held

    @property
    def poll_seconds(self) -> float:
        return self.governor.pause or super().poll_seconds

    def request(self, name: str, priority: float, spec: WorkerSpec, size: SizeOf) -> None:
        if spec.gpu and not self._account.cards:
            self._account.add_cards(self._machine.cards.ids)
        is_elastic = spec.memory is None
        claim = Claim(
            Resources(counts=spec.counts(self._project)),
            elastic=is_elastic,
            lasting=isinstance(self._holder, MemberHolder),
            grouped=is_elastic and self._machine.limits_together(spec),
            step=self._holder.kind is Kind.BUILD,
            compiler=self.is_compiler(name),
        )
        self.push(name, priority, claim, size)

    def adopt(self, name: str) -> None:
        # It may be a build tool that waits for a step, so no step can wait for its end.
        claim = Claim(Resources(), elastic=True, lasting=True, adopted=True)
        self.push(name, math.inf, claim, Resources)

    def start_early(self, condition: MayStart) -> None:
        """Let the compilers that meet the condition start with a part of their memory."""
        self._packer.may_start_early = condition

    def announce(self) -> None:
        super().announce()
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
        return bool(is_awaited) or self._may_admit(has_changed=has_changed)

    def why_waiting(self, name: str) -> Reason:
        rivals = self._rivals()
        piped = self._pipeline.holders_among(rivals)
        return why_waiting(self._claim_of(name), self._account, rivals, piped)

    async def count_leftover(self, name: str, attempt: AttemptResult) -> str | None:
        assert isinstance(self._holder, RunHolder)
        if not (leftover := await find_leftover(name, attempt, self._holder.run)):
            return None
        self._ledger.new_leftovers.append(leftover)
        return describe_leftover(leftover)

    def leftovers(self) -> Leftovers | None:
        return self.governor.leftovers()

    def _grant(self, may_start: MayStart, *, is_awaited: bool = False) -> list[str]:
        if self._attends:
            self.governor.allotter.allot()
        started = super()._grant(may_start)
        if self._queue and not started and self._pipeline.holders_among(self._rivals()):
            return super()._grant(may_start, is_awaited=True)
        return started

    def _save(self) -> None:
        self.governor.limit()
        super()._save()

    def _taken_by_outsiders(self, first: Claim, rivals: list[Account]) -> dict[str, Grant]:
        accounts = [self._account, *rivals]
        grants = self._machine.cards.taken_by_strangers(accounts) if self._account.cards else {}
        if self._holder.kind is Kind.BUILD:  # A build counts other programs with its tool.
            return grants
        if self._machine.share:
            name, size = "the enclosing job's own processes", self._machine.overhead()
        else:
            name, size = OTHER_PROGRAMS, self._others_memory.size(accounts, self._clock())
        return grants | leaving_room(name, size, first, accounts)
