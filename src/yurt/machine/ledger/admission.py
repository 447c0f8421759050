"""Says when a worker may start. Jobs, pool members and Jenkins agents all come through here."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from yurt.base.units import format_size
from yurt.engines.base import Engine, Running
from yurt.machine.ledger import storage as ledger
from yurt.machine.ledger.balancing import Balancer
from yurt.machine.ledger.pipelines import Pipeline
from yurt.machine.ledger.storage import Ledger
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.policy.capacity import eviction
from yurt.policy.capacity.accounts import Account, Claim, Grant, Holder, grants_of, held
from yurt.policy.capacity.packing import Packer, free_for, reachable
from yurt.policy.capacity.waiting import describe, why_waiting
from yurt.store import owners
from yurt.store.store import Store

MOST_SUBMITTED = 200  # To an engine that does its own queueing.
HEARTBEAT_SECONDS = 0.9
_OVERHEAD = "the enclosing job's own processes"
_ONE_SLOT = Claim(Resources(1, 0))


def claim_for(
    engine: Engine,
    spec: WorkerSpec,
    project: str,
    size: Resources,
    *,
    lasting: bool = False,
    step: bool = False,
) -> Claim:
    is_elastic = spec.memory is None
    is_grouped = is_elastic and engine.limits_together(spec)
    return Claim(size, spec.exclusion_key(project), is_elastic, lasting, is_grouped, step)


def admission_for(
    store: Store, engine: Engine, owner: str, holder: Holder, claim_of: Callable[[str], Claim]
) -> "Admission":
    if engine.capacity is None:
        return Admission()
    return MachineAdmission(store, engine, engine.capacity, owner, holder, claim_of)


class Admission:
    """Hands out slots in order of priority, for an engine with a scheduler of its own."""

    def __init__(self) -> None:
        self.packer = Packer(Resources(MOST_SUBMITTED, 1), lambda _: _ONE_SLOT)

    def admit(self) -> dict[str, Claim]:
        """Call inside a transaction, and `announce` after it."""
        return self.packer.admit((), asyncio.get_running_loop().time())

    def announce(self) -> None:
        """Wake the processes for which the last `admit` has made room."""

    def poll(self, running: Mapping[str, Running]) -> bool:
        """Look at the other processes and at these jobs. True if `admit` is due."""
        return False

    @property
    def is_moving(self) -> bool:
        """Whether `auto` jobs are growing side by side, so that `poll` should come again soon."""
        return False

    @property
    def is_contended(self) -> bool:
        """Whether a job may be waiting for room, in this process or another."""
        return bool(self.packer)

    @property
    def is_behind_others(self) -> bool:
        """Whether another process has waited longer, and so watches for holders that die."""
        return False

    def why_waiting(self, name: str) -> str:
        return f"waits its turn; {MOST_SUBMITTED} jobs are submitted at a time"

    def held_by_others(self) -> Resources:
        return Resources(0, 0)

    def step_aside(self) -> None:
        """The process is about to be suspended."""

    def add_leftover(self, account: Account) -> None:
        """Count files that a job left in a tmpfs. Call inside a transaction."""

    def leftovers(self) -> tuple[int, str]:
        """The memory that is in such files, and what they are."""
        return 0, ""

    def elastic_room(self) -> int | None:
        """The memory that is left for all `auto` workers together."""
        return None


class MachineAdmission(Admission):
    """Shares one capacity with every other yurt process that uses the same store."""

    def __init__(
        self,
        store: Store,
        engine: Engine,
        capacity: Resources,
        owner: str,
        holder: Holder,
        claim_of: Callable[[str], Claim],
    ) -> None:
        self.packer = Packer(capacity, claim_of)
        self._account = self.packer.account
        self._account.holder, self._account.capacity = holder, capacity
        self._store, self._engine, self._home = store, engine, f"{store.owners}/{owner}"
        self._clock = asyncio.get_running_loop().time
        self._ledger = Ledger(store, engine.share, owner)
        self._balancer = Balancer(self._account, capacity.memory)
        self._written: list[object] = []
        self._is_deferred = self._must_write = self._has_news = self._is_moving = False
        self._cleared: list[str] = []
        self._heartbeat_at = -HEARTBEAT_SECONDS
        self._pipeline: Pipeline | None = None
        self._piped_holders: set[str] = set()

    @property
    def _others(self) -> list[Account]:
        return list(self._ledger.others.values())

    # Inside a transaction

    def admit(self) -> dict[str, Claim]:
        if self._cleared:
            ledger.forget(self._store, self._cleared)
            self._cleared, self._has_news = [], True
        self._ledger.read()
        others, now = self._others, self._clock()
        self._beat(now)
        rivals = self._with_overhead(others)
        started = self.packer.admit(rivals, now)
        if self.packer and not started and self._piped():
            started = self.packer.admit(rivals, now, is_awaited=True)
        self._account.limit_group = self._engine.limit_group
        self._limit_groups(others, in_transaction=True)
        # With no other yurt running, defer the ledger write if only job names changed.
        sizes = self._sizes()
        self._is_deferred = True
        if self._must_write or others or sizes != self._written:
            self._has_news |= sizes != self._written
            self._write(sizes)
        return started

    def add_leftover(self, account: Account) -> None:
        self._ledger.write_leftover(account)

    def _with_overhead(self, others: list[Account]) -> list[Account]:
        """Inside a job, its other processes take from the share too, such as each waiting yurt."""
        if not (self._engine.share and (first := self.packer.first())):
            return others
        if self.packer.claim_of(first).step:  # A build counts them with its tool.
            return others
        size = self._engine.overhead()
        if not any(each.grants for each in (self._account, *others)):  # One worker may always run.
            need = self.packer.claim_of(first).resources.memory
            size = max(0, min(size, self.packer.capacity.memory - need))
        grant = Grant(Claim(Resources(0, size)), since=0.0)
        return [*others, Account({_OVERHEAD: grant}, holder=Holder(kind="job"))]

    def _piped(self) -> list[Account]:
        """The holders that share a pipeline with this process."""
        if not any(self._account.pipes):
            return []
        piped = {key: each for key, each in self._ledger.others.items() if each.grants}
        piped = {key: each for key, each in piped.items() if any(each.pipes)}
        if piped.keys() - self._piped_holders:
            self._pipeline, self._piped_holders = Pipeline(self._account.pipes), set(piped)
        return list(filter(self._pipeline.includes, piped.values())) if self._pipeline else []

    def _sizes(self) -> list[object]:
        account = self._account
        grants = ((each.claim, each.used, each.idle) for each in account.grants.values())
        return [account.pending and account.pending.resources, bool(self.packer), *grants]

    def _write(self, sizes: list[object]) -> None:
        self._written, self._is_deferred, self._must_write = sizes, False, False
        self._account.waiting = len(self.packer)
        first = self.packer.first()
        self._account.first_waiting = (first, self.packer.claim_of(first)) if first else None
        self._ledger.write(self._account)

    # Between transactions

    def announce(self) -> None:
        if self._has_news and self._ledger.others:
            self._ledger.wake_next(self._account)
        self._has_news = False

    def poll(self, running: Mapping[str, Running]) -> bool:
        now = self._clock()
        self._beat(now)
        holders = {key for key, each in self._ledger.others.items() if each.grants}
        has_changed = self._ledger.read(holders_only=True)
        self._cleared = ledger.cleared(self._store, self._ledger.finished(), patience=0)
        others = self._others
        self._is_moving = False
        if running:
            self._balance(running, others, now)
        self._must_write |= self._is_deferred
        if self._must_write or self._cleared:
            return True
        if not self.packer:
            return False
        if pending := len(self.packer) == 1 and self._account.pending:
            is_new = any(
                each.grants and key not in holders for key, each in self._ledger.others.items()
            )
            free = free_for(self.packer.capacity, self._account, others)
            return free.holds(pending.resources) or (is_new and any(self._account.pipes))
        return has_changed or any(each.pending for each in others)

    def _balance(self, running: Mapping[str, Running], others: list[Account], now: float) -> None:
        if any(each.waiting for each in others):
            self._must_write |= self._balancer.find_idle(running, now)
        elastic = [each for each in grants_of([self._account, *others]) if each.claim.elastic]
        if not elastic:
            return
        if self._balancer.measure(running, now):
            self._must_write, self._is_moving = True, len(elastic) > 1 or bool(others)
        self._limit_groups(others, in_transaction=False)
        self._balancer.choose_victim(running, others)

    @property
    def is_moving(self) -> bool:
        return self._is_moving

    @property
    def is_contended(self) -> bool:
        return bool(self.packer or self._ledger.others)

    @property
    def is_behind_others(self) -> bool:
        mine = self._account.pending
        theirs = (each.pending for each in self._ledger.others.values() if each.pending)
        return mine is not None and any(each.since < mine.since for each in theirs)

    def why_waiting(self, name: str) -> str:
        claim = self.packer.claim_of(name)
        others = self._with_overhead(self._others)
        return why_waiting(claim, self.packer.capacity, self._account, others, self._piped())

    def held_by_others(self) -> Resources:
        return held(grants_of(self._others))

    def step_aside(self) -> None:
        owners.heartbeat(self._home, 0.0)
        self._heartbeat_at = -HEARTBEAT_SECONDS
        self._ledger.wake_next(replace(self._account, grants={}, pending=None))

    def leftovers(self) -> tuple[int, str]:
        if not (accounts := [each for each in self._others if each.files and each.grants]):
            return 0, ""
        size = held(grants_of(accounts)).memory
        largest = max(accounts, key=lambda each: held(each.grants.values()).memory)
        first = describe(next(iter(largest.grants)), largest)
        more = ", and others" if accounts[1:] else ""
        return size, f"{format_size(size)} is taken by {first}{more}"

    def elastic_room(self) -> int:
        grants = grants_of([self._account, *self._others])
        fixed = held(each for each in grants if not each.claim.elastic)
        return self.packer.capacity.memory - fixed.memory

    # For a build

    def keep_free(self, headroom: int) -> None:
        self._account.headroom = headroom
        self.packer.capacity -= Resources(0, headroom)

    def hold(self, name: str, size: int) -> None:
        """Count memory that this process can neither limit nor end."""
        grant = Grant(Claim(Resources(0, size), lasting=True), self._clock())
        self._account.grants.setdefault(name, grant).claim = grant.claim
        self._must_write = True

    def shrink(self, name: str) -> None:
        """A worker that waits for another keeps no more than it uses."""
        grant = self._account.grants[name]
        if grant.claim.resources.millicores:
            grant.claim = replace(grant.claim, resources=Resources(0, grant.used))
            self._must_write = True

    def used_by_others(self) -> int:
        return sum(map(eviction.in_use, grants_of(self._others)))

    def reachable_memory(self) -> int:
        """The most that one worker could use, once all that can be waited for have ended."""
        assert self._account.capacity
        return reachable(self._account.capacity, [self._account, *self._others]).memory

    def free_resources(self) -> Resources:
        return free_for(self.packer.capacity, self._account, self._others)

    def _beat(self, now: float) -> None:
        if now - self._heartbeat_at >= HEARTBEAT_SECONDS:
            self._heartbeat_at = now
            owners.heartbeat(self._home)

    def _limit_groups(self, others: list[Account], *, in_transaction: bool) -> None:
        account, accounts = self._account, [self._account, *others]
        if not any(grant.claim.grouped for grant in grants_of(accounts)):
            return
        limits = eviction.group_limits(self.packer.capacity.memory, accounts)
        if in_transaction and not others and list(limits.values()) == [account.group_limit]:
            return  # As between most short jobs. `poll` sets it all the same.
        if len(limits) > 1:
            # Each process sets its own, under the store's lock, so that no two take the same room.
            limits = {name: size for name, size in limits.items() if name == account.limit_group}
            if not in_transaction:
                self._must_write |= any(size != account.group_limit for size in limits.values())
                return
        may_defer = in_transaction and bool(account.grants)  # The next `poll` comes back to it.
        self._engine.limit_groups(limits, self.leftovers()[0], may_defer=may_defer)
        if (limit := self._engine.elastic_limit or 0) != account.group_limit:
            account.group_limit, self._must_write = limit, True
