"""Brings a pool's members to what its roster asks for, one step at a time.

An index gets a new generation only once the last has been seen to end, or is lost. A member is
launched only by a process that has seen it waiting and has then found the roster unchanged. So
however many processes race, an index never has two live holders.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from yurt.policy.growth import capped, doubled
from yurt.policy.membership import assign_node, choose_members
from yurt.policy.roster import Phase, Roster, Slot
from yurt.policy.sizing import AUTO_GUESS
from yurt.spec.observations import Host, Observation, Stage
from yurt.spec.states import Outcome
from yurt.spec.units import format_duration, format_size

MIN_READY_SECONDS = 1.0  # A member with no check is ready once it has lived this long.
STABLE_SECONDS = 60.0  # After this, a crash is no longer one of a series.
LONGEST_BACKOFF = 300.0
STRAGGLER_SECONDS = 20.0  # How long a quorum waits for the rest to be placed.


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    hosts: Mapping[str, Host]
    observations: Mapping[str, Observation]  # Made after the roster was read.
    now: float
    largest_memory: int
    new_port: Callable[[], int]
    restarts: bool = True  # Whether a member that has failed is started again.
    may_launch: bool = True  # False while a pool that it needs is not ready.


@dataclass
class Steps:
    """To be taken once the changed roster is stored."""

    prepare: list[Slot] = field(default_factory=list)
    launch: list[Slot] = field(default_factory=list)
    stop: list[Slot] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


def reconcile(roster: Roster, snapshot: Snapshot) -> Steps:
    """Changes `roster` in place."""
    return _Reconciler(roster, snapshot).run()


def is_ready(
    roster: Roster, slot: Slot, observations: Mapping[str, Observation], now: float
) -> bool:
    seen = observations.get(roster.worker_id(slot))
    if slot.phase is not Phase.ACTIVE or not (seen and seen.stage is Stage.RUNNING and seen.ready):
        return False
    return bool(roster.spec_of(slot).ready) or (
        slot.launched and abs(now - slot.since) >= MIN_READY_SECONDS
    )


def memory_of(roster: Roster, slot: Slot, largest: int) -> int:
    spec = roster.spec_of(slot).worker
    return capped(spec, slot.memory or spec.declared or AUTO_GUESS, largest)


class _Reconciler:
    def __init__(self, roster: Roster, snapshot: Snapshot) -> None:
        self.roster, self.snapshot, self.now = roster, snapshot, snapshot.now
        self.target = roster.pool.member.revision()
        self.steps = Steps()

    def seen(self, slot: Slot) -> Observation | None:
        return self.snapshot.observations.get(self.roster.worker_id(slot))

    def is_ready(self, slot: Slot) -> bool:
        return is_ready(self.roster, slot, self.snapshot.observations, self.now)

    def run(self) -> Steps:
        roster, steps = self.roster, self.steps
        for slot in roster.slots:
            self.record_observation(slot)
        busy = {slot.index for slot in roster.slots if (seen := self.seen(slot)) and seen.busy}
        choose_members(roster, self.snapshot.hosts, busy, self.now)
        for slot in roster.slots:
            if slot.phase is Phase.ACTIVE and self.must_stop(slot, slot.index in busy):
                slot.phase = Phase.STOPPING
        self.update()
        for slot in roster.slots:
            may_return = slot.failure is None or (self.snapshot.restarts and self.is_due(slot))
            if slot.phase is Phase.VACANT and slot.wanted and may_return:
                self.start_generation(slot)
        current = {
            roster.worker_id(slot): slot for slot in roster.slots if slot.phase is not Phase.VACANT
        }
        steps.remove = [worker for worker in self.snapshot.observations if worker not in current]
        may_launch = self.snapshot.may_launch and self.are_enough_placed()
        for slot in current.values():
            if (seen := self.seen(slot)) is None:
                steps.prepare += [slot] if slot.phase is Phase.ACTIVE else []
            elif slot.phase is Phase.STOPPING:
                steps.stop.append(slot)
            elif seen.stage is Stage.WAITING and slot.address and may_launch:
                steps.launch.append(slot)
        return steps

    def record_observation(self, slot: Slot) -> None:
        # A time in the future is from a clock that has since been set back.
        slot.since = min(slot.since, self.now)
        slot.unwanted_since = slot.unwanted_since and min(slot.unwanted_since, self.now)
        seen = self.seen(slot)
        if slot.phase is Phase.STOPPING and (seen is None or seen.stage is Stage.ENDED):
            slot.phase = Phase.VACANT
            self.report(slot, "stopped")
        elif slot.phase is not Phase.ACTIVE:
            return
        elif seen is None:
            if slot.launched:
                self.record_failure(
                    slot, Observation(stage=Stage.ENDED, outcome=Outcome.LOST, note="vanished")
                )
        elif seen.stage is Stage.ENDED:
            self.record_failure(slot, seen)
        else:
            if host := self.snapshot.hosts.get(seen.node or ""):
                assign_node(slot, host)
            if seen.stage is Stage.RUNNING and not slot.launched:
                slot.launched, slot.since = True, self.now
                self.report(slot, f"started on {slot.node_name}, generation {slot.generation}")
            if self.is_ready(slot):
                slot.proven, slot.on_trial, slot.earlier_failure = True, False, None

    def record_failure(self, slot: Slot, seen: Observation) -> None:
        was_stable = slot.launched and self.now - slot.since > STABLE_SECONDS
        slot.failures = 1 if was_stable else slot.failures + 1
        slot.phase, slot.failure = Phase.VACANT, seen.note or str(seen.outcome)
        wait = (
            0.0 if slot.failures == 1 else min(2.0 ** min(slot.failures - 2, 16), LONGEST_BACKOFF)
        )
        if seen.outcome is Outcome.OOM:
            spec, largest = self.roster.spec_of(slot).worker, self.snapshot.largest_memory
            size = memory_of(self.roster, slot, largest)
            if (grown := doubled(spec, size, largest)) > size:
                slot.memory, wait = grown, 0.0
                slot.failure += f"; next with {format_size(grown)}"
            else:
                slot.failure += "; raise memory_max"
        slot.not_before = self.now + wait
        self.report(slot, slot.failure + (f"; waiting {format_duration(wait)}" if wait else ""))

    def is_due(self, slot: Slot) -> bool:
        # The second case is a clock that has been set back.
        return self.now >= slot.not_before or slot.not_before - self.now > LONGEST_BACKOFF

    def must_stop(self, slot: Slot, is_busy: bool) -> bool:
        if slot.node is not None and slot.node not in self.snapshot.hosts:
            return True
        may_finish = (
            is_busy
            and self.roster.is_active
            and self.now - (slot.unwanted_since or 0.0) < self.roster.pool.drain
        )
        return not slot.wanted and not may_finish

    def update(self) -> None:
        """A rolling update: replace one outdated member, once those before it are ready."""
        wanted = [slot for slot in self.roster.slots if slot.wanted and slot.generation]
        outdated = [slot for slot in wanted if slot.revision != self.target]
        # Members that have never been ready serve nobody, so they are all replaced at once.
        chosen = [slot for slot in outdated if not slot.proven]
        updated_are_ready = all(
            self.is_ready(slot) for slot in wanted if slot.revision == self.target
        )
        if (
            outdated
            and not chosen
            and updated_are_ready
            and not any(each.phase is Phase.STOPPING for each in wanted)
        ):
            unready = [slot for slot in outdated if not self.is_ready(slot)]
            chosen = (unready or outdated)[:1]
        for slot in chosen:
            if slot.phase is Phase.ACTIVE:
                self.report(slot, "being replaced")
                slot.phase = Phase.STOPPING
            slot.proven, slot.on_trial, slot.failures, slot.failure = False, True, 0, None

    def start_generation(self, slot: Slot) -> None:
        if not self.find_node(slot):
            return
        # A member that fails during a rolling update restarts with its old revision, and is
        # updated later, in order.
        if slot.revision != self.target and not (slot.proven and slot.failure):
            before = self.roster.spec_of(slot)
            if before.worker.memory != self.roster.pool.member.worker.memory:
                slot.memory = None
            slot.revision, slot.proven = self.target, False
            slot.ports = {
                name: number for name, number in slot.ports.items() if not before.ports.get(name)
            }
        slot.ports = {
            name: fixed or slot.ports.get(name) or self.snapshot.new_port()
            for name, fixed in self.roster.spec_of(slot).ports.items()
        }
        slot.generation, slot.earlier_failure = slot.generation + 1, slot.failure
        slot.phase, slot.since, slot.launched, slot.failure = Phase.ACTIVE, self.now, False, None

    def find_node(self, slot: Slot) -> bool:
        """A member stays with its data while it can. Otherwise the engine places it."""
        hosts = self.snapshot.hosts
        if slot.node in hosts and hosts[slot.node or ""].accepts:
            one_per_node = self.roster.pool.member.worker.one_per_node
            if not one_per_node or slot.node not in self.nodes_of_others(slot):
                return True
        assign_node(slot, None)
        if not self.roster.pool.member.worker.one_per_node:
            return any(host.accepts for host in hosts.values())
        taken = self.nodes_of_others(slot)
        assign_node(
            slot,
            next((host for host in hosts.values() if host.accepts and host.id not in taken), None),
        )
        return slot.node is not None

    def nodes_of_others(self, slot: Slot) -> set[str | None]:
        return {
            other.node
            for other in self.roster.slots
            if other is not slot and other.phase is not Phase.VACANT
        }

    def are_enough_placed(self) -> bool:
        """The first members begin together, each knowing where all the others are."""
        wanted = [slot for slot in self.roster.slots if slot.wanted]
        placed = [slot for slot in wanted if slot.address and slot.generation]
        if len(placed) == len(wanted) or any(
            slot.launched and slot.phase is Phase.ACTIVE for slot in wanted
        ):
            return True
        quorum = self.roster.pool.quorum or len(wanted)
        return (
            len(placed) >= quorum
            and self.now - min(slot.since for slot in placed) > STRAGGLER_SECONDS
        )

    def report(self, slot: Slot, text: str) -> None:
        self.steps.messages.append(f"{self.roster.name_of(slot)}: {text}")
