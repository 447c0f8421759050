"""Keeps running workers within the capacity: measures them, limits them, and evicts."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.machine.activity import Activity
from yurt.machine.allotter import Allotter
from yurt.machine.growing_size import FASTEST_GROWTH, LONGEST_PAUSE, pause_for
from yurt.machine.ledger.storage import OwnLedger
from yurt.machine.ledger.tmpfs import Leftovers, leftovers_among
from yurt.machine.protocols import Governed, Machine
from yurt.model.resources import Resources
from yurt.model.states import Outcome
from yurt.policy.capacity import eviction
from yurt.policy.capacity.accounts import Grant, are_all_compilers, grants_of, held, unmanaged
from yurt.policy.capacity.growth import IDLE_SECONDS, margin_of
from yurt.policy.capacity.packing import free_for, reachable

LOOKAHEAD_SECONDS = 0.25  # About the time that a ranking takes to reach every process.
_RACING_SECONDS = 0.025  # The shortest pause between two rankings of growing workers.
CALM_SECONDS = 0.25  # The longest pause, for a yurt that is alone with ample memory.
_SURVEY_SECONDS = 0.25
_log = logging.getLogger(__name__)


class MemoryGovernor:
    def __init__(self, machine: Machine, ledger: OwnLedger) -> None:
        #: The seconds until the next look, or None if this process holds nothing.
        self.pause: float | None = None
        self.allotter = Allotter(machine.sizes, ledger)
        self._machine, self._ledger, self._mine = machine, ledger, ledger.mine
        self._measured_at = self._timed_at = self._surveyed_at = 0.0
        self._scores: dict[Governed, int] = {}
        self._evicting: Governed | None = None
        self._activity: dict[Governed, Activity] = {}

    def govern(self, running: Mapping[str, Governed]) -> bool:
        """Call between transactions. True if a limit, or a worker's size, waits for one."""
        now, others = self._ledger.clock(), self._ledger.others
        self.pause, is_anyone_held = None, self.allotter.is_anyone_held
        if is_anyone_held or any(account.waiting for account in others.values()):
            self._find_idle(running, now)
        else:  # It would be out of date when it is next needed.
            for grant in self._mine.grants.values():
                grant.idle_since = None
        self._measure_roughly(running, now)
        self._keep_below_outer_limits(running)
        is_due, is_racing = self.allotter.look(), False
        elastic = sum(grant.claim.elastic for grant in grants_of(self._ledger.accounts))
        if running and elastic:
            is_racing = self._measure(running, now) and bool(elastic > 1 or others)
            is_due |= self._limit_between_transactions()
            self._evict(running)
        if self._mine.grants:
            is_calm = not (is_anyone_held or others or self._ledger.other_users)
            least = _RACING_SECONDS if is_racing else LONGEST_PAUSE
            self._look_within(max(self._seconds_to_fill(), least))
            self._look_within(CALM_SECONDS if is_calm else LONGEST_PAUSE)
        return is_due

    def _seconds_to_fill(self) -> float:
        """How soon the capacity could be full, if all workers grew as fast as any can."""
        grants = grants_of(self._ledger.accounts)
        capacity = min(self._mine.usable.memory, self.allotter.capacity)
        unused = capacity - sum(grant.memory_in_use for grant in grants)
        return unused / (len(grants) * FASTEST_GROWTH)

    def _look_within(self, seconds: float) -> None:
        self.pause = min(self.pause or seconds, seconds)

    # What there is

    def free_resources(self) -> Resources:
        return free_for(self._mine, [*self._ledger.others.values(), *self._ledger.other_users])

    def used_by_others(self) -> int:
        ours = sum(grant.memory_in_use for grant in grants_of(self._ledger.others.values()))
        return ours + sum(grant.measured for grant in grants_of(self._ledger.other_users))

    def reachable_memory(self) -> int:
        """The most that one worker could use, once all that can be waited for have ended."""
        return reachable(self._mine.capacity, self._ledger.accounts).memory

    def elastic_room(self) -> int:
        """The memory that is left for all `auto` workers together."""
        fixed = (grant for grant in grants_of(self._ledger.accounts) if not grant.claim.elastic)
        return self._mine.usable.memory - held(fixed).memory

    def leftovers(self) -> Leftovers | None:
        return leftovers_among(self._ledger.others.values(), self._mine.usable.memory)

    def step_sizes(self) -> list[int]:
        return [grant.resources.memory for grant in self._mine.grants.values() if grant.claim.step]

    # Changing what is held

    def keep_free(self, headroom: int) -> None:
        self._mine.headroom = headroom

    def count(self, name: str, size: int) -> None:
        """Count memory that this process can neither limit nor end."""
        known = self._mine.grants.get(name)
        self._mine.grants |= unmanaged(name, size, known.since if known else self._ledger.clock())

    def shrink(self, name: str) -> None:
        """Leave a worker that waits for another no CPU, and only the memory that it uses."""
        grant = self._mine.grants[name]
        if grant.claim.resources.millicores:
            _log.debug("%s waits for another worker, and gives up what it does not use", name)
            _resize(grant, millicores=0, memory=grant.used)

    # Measuring

    def _measure(self, running: Mapping[str, Governed], now: float) -> bool:
        """Enter the memory of `auto` jobs in the account. True if any has moved."""
        elapsed, self._measured_at = max(now - self._measured_at, 0.01), now
        has_moved = False
        for name, grant in self._mine.grants.items():
            if grant.claim.elastic and name in running:
                used = (running[name].usage() or 0) + running[name].held_by_services()
                if abs(used - grant.used) > max(4 * MIB, grant.used // 50):
                    growth = max(0, used - grant.used) * min(LOOKAHEAD_SECONDS / elapsed, 10)
                    # A first sample shows no rate, and a spike may be over as soon as it is seen.
                    grant.expected = used + min(round(growth), used // 2) if grant.used else used
                    grant.used, has_moved = used, True
                elif grant.expected > grant.used:
                    grant.expected, has_moved = grant.used, True
        return has_moved

    def _measure_roughly(self, running: Mapping[str, Governed], now: float) -> None:
        """Other processes take all memory that is in use, and that no job shows, for outsiders'."""
        if now - self._surveyed_at < _SURVEY_SECONDS:
            return
        self._surveyed_at, noticeable = now, self._mine.capacity.memory // 100
        for name, grant in self._mine.grants.items():
            if worker := running.get(name):
                used = (worker.usage() or 0) + worker.held_by_services()
                if abs(used - grant.measured) > noticeable:
                    grant.measured = used

    def _find_idle(self, running: Mapping[str, Governed], now: float) -> None:
        """Mark the jobs that may be waiting for a job that waits for them."""
        if now - self._timed_at < 0.5:
            return
        self._timed_at, before, self._activity = now, self._activity, {}
        for name, grant in self._mine.grants.items():
            worker, grant.idle_since = running.get(name), None
            if not worker or grant.is_held or (used := worker.cpu_seconds()) is None:
                continue
            activity = self._activity[worker] = before.get(worker) or Activity(used, now, now)
            activity.add(used, now)
            grant.idle_since, was_idle = activity.idle_since, grant.idle
            grant.idle = now - activity.worked_at >= IDLE_SECONDS
            if grant.idle != was_idle:
                _log.debug("%s has become %s", name, "idle" if grant.idle else "busy")
            if grant.idle and not was_idle and grant.claim.elastic:  # Give up an unused guess.
                _resize(grant, memory=min(grant.claim.resources.memory, grant.used + 8 * MIB))

    def _keep_below_outer_limits(self, running: Mapping[str, Governed]) -> None:
        """A container's limit covers yurt too, and to reach it may end the whole container."""
        capacity = self.allotter.capacity = self._mine.capacity.memory
        if not running or (left := self._machine.left_below_limits()) is None:
            return
        # A build counts all else with its tool, so the kernel's limit on its steps comes first.
        everyone = grants_of(self._ledger.accounts)
        if are_all_compilers(everyone) and all(
            it.claim.grouped for it in everyone if it.claim.step
        ):
            return
        margin = margin_of(capacity)
        if left - margin >= capacity:
            return
        used = {name: worker.usage() or 0 for name, worker in running.items()}
        grants = self._mine.grants.items()
        lasting = (grant for name, grant in grants if grant.claim.lasting and name not in running)
        counted = sum(used.values()) + held(lasting).memory + self.used_by_others()
        self.allotter.capacity = min(capacity, left + counted - margin)
        if self._machine.has_cgroups:
            return
        self._look_within(pause_for(left // 2))
        if left < margin // 2 and self._evicting not in running.values():
            name = eviction.victim_at_outer_limit(self._mine, used)
            _log.debug("%s is killed, with %d left below a limit around yurt", name, left)
            self._evicting = running[name]
            is_alone = len(running) == 1 and not self._mine.grants[name].claim.step
            self._evicting.stop(Outcome.OOM if is_alone else Outcome.EVICTED, at_once=True)

    # Limiting

    def limit(self) -> None:
        """Fit the shared limits to what has just been admitted. Call inside a transaction."""
        self._mine.limit_group = self._machine.limit_group
        limits = self._group_limits()
        if len(limits) > 1:
            # Each process sets its own, under the store's lock, so that no two take the same room.
            limits = {name: size for name, size in limits.items() if name == self._mine.limit_group}
        # Skip the usual case between short jobs, where nothing changes. `govern` sets it anyway.
        if self._ledger.others or list(limits.values()) != [self._mine.group_limit]:
            self._set_limits(limits, may_defer=bool(self._mine.grants))

    def _limit_between_transactions(self) -> bool:
        limits, mine = self._group_limits(), self._mine
        if len(limits) > 1:
            return limits.get(mine.limit_group or "", mine.group_limit) != mine.group_limit
        self._set_limits(limits, may_defer=False)
        return False

    def _group_limits(self) -> dict[str, int]:
        accounts = self._ledger.accounts
        if not any(grant.claim.grouped for grant in grants_of(accounts)):
            return {}
        return eviction.group_limits(self._mine.usable.memory, accounts)

    def _set_limits(self, limits: dict[str, int], *, may_defer: bool) -> None:
        if limits:
            in_tmpfs = leftovers.size if (leftovers := self.leftovers()) else 0
            self._machine.limit_groups(limits, in_tmpfs, may_defer=may_defer)
            self._mine.group_limit = self._machine.elastic_limit or 0

    # Evicting

    def _evict(self, running: Mapping[str, Governed]) -> None:
        others = list(self._ledger.others.values())
        ranked = eviction.oom_scores(self._mine, others).items()
        scores = {running[name]: score for name, score in ranked if name in running}
        for worker in running.values():
            if scores.get(worker) != self._scores.get(worker):
                worker.set_oom_score(scores.get(worker, 0))
        self._scores = scores
        if self._evicting in running.values():  # The last victim's memory may be enough.
            return
        name = eviction.victim(self._mine.capacity.memory, self._mine, others)
        self._evicting = running.get(name or "")
        if self._evicting:
            _log.debug("%s is evicted: it is the youngest that may be", name)
            self._evicting.stop(Outcome.EVICTED, at_once=True)


def _resize(grant: Grant, **amounts: int) -> None:
    grant.claim = replace(grant.claim, resources=replace(grant.claim.resources, **amounts))
