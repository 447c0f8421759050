"""Brings a pool's members to what its roster asks for, one step at a time.

An index gets a new generation only once the last has been seen to end, or is lost. A member is
launched only by a process that has seen it waiting and has then found the roster unchanged. So
however many processes race, an index never has two live holders.
"""

from yurt.base.units import format_duration
from yurt.model.observations import Observation, Stage
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.model.states import Outcome
from yurt.policy.pools.membership import assign_node, choose_members, find_node, is_misplaced
from yurt.policy.pools.planned_stops import order_stops, plan_stops, why_leaving
from yurt.policy.pools.pool_state import PLACING_SECONDS, Actions, Pass, PoolFacts, why_ended
from yurt.policy.pools.roster import Roster, Slot, SlotPhase
from yurt.policy.pools.trials import judge_revision
from yurt.policy.pools.updates import take_turns
from yurt.policy.sizing.growth import capped, next_size
from yurt.policy.sizing.jobs import AUTO_GUESS

STABLE_SECONDS = 60.0  # After this, a crash is no longer one of a series.
LONGEST_BACKOFF = 300.0
STRAGGLER_SECONDS = 20.0  # How long a quorum waits for the rest to be placed.
_TIMES = ("unwanted_since", "warned_at", "drained_at", "unhealthy_since", "node_left_at")
_BLAMELESS = (Outcome.LOST, Outcome.EVICTED, Outcome.CANCELLED)


def reconcile(roster: Roster, facts: PoolFacts) -> Actions:
    """Change `roster` in place, and give what is to be done."""
    return _Reconciler(roster, facts).run()


def memory_of(roster: Roster, slot: Slot, largest: int) -> int:
    spec = roster.spec_of(slot).worker
    return capped(spec, slot.memory or spec.declared or AUTO_GUESS, largest)


class _Reconciler(Pass):
    def __init__(self, roster: Roster, facts: PoolFacts) -> None:
        super().__init__(roster, facts)
        self.blamed: list[tuple[Slot, PoolReason]] = []  # Failures that may be a revision's fault.

    def run(self) -> Actions:
        roster, actions = self.roster, self.actions
        for slot in roster.slots:
            self.record_observation(slot)
        judge_revision(self, self.blamed)
        busy = {slot.index for slot in roster.slots if self.is_busy(slot)}
        choose_members(roster, self.facts.hosts, busy, self.now)
        for slot in roster.slots:
            if slot.phase is SlotPhase.ACTIVE and self.must_stop_at_once(slot):
                slot.phase = SlotPhase.STOPPING
                if slot.launched:
                    slot.stopped_for = reasons.NODE_GONE if roster.is_active else reasons.POOL_DOWN
        turns = take_turns(self)
        plan_stops(self, turns)
        # Place members with data first, so that no other takes their node.
        for slot in sorted(roster.slots, key=lambda slot: not slot.has_data):
            if (
                slot.phase is SlotPhase.VACANT
                and slot.wanted
                and self.may_return(slot)
                and slot.index not in turns.drain
                and find_node(self, slot)
            ):
                self.start_generation(slot)
        current = {
            roster.worker_id(slot): slot
            for slot in roster.slots
            if slot.phase is not SlotPhase.VACANT
        }
        actions.remove = [worker for worker in self.facts.observations if worker not in current]
        may_launch = self.facts.may_launch and self.are_enough_placed()
        stopping = []
        for slot in current.values():
            if (seen := self.seen(slot)) is None:
                if slot.phase is SlotPhase.ACTIVE:
                    actions.prepare.append(slot)
            elif slot.phase is SlotPhase.STOPPING:
                stopping.append(slot)
            elif seen.stage is Stage.WAITING and slot.address and may_launch:
                actions.launch.append(slot)
        order_stops(self, stopping)
        return actions

    def record_observation(self, slot: Slot) -> None:
        # A time in the future is from a clock that has since been set back.
        slot.since = min(slot.since, self.now)
        for name in _TIMES:
            if (getattr(slot, name) or 0.0) > self.now:
                setattr(slot, name, self.now)
        seen = self.seen(slot)
        if slot.phase is SlotPhase.VACANT:
            return
        if seen is None or seen.stage is Stage.ENDED:
            self.record_end(slot, seen)
        elif slot.phase is SlotPhase.ACTIVE:
            self.record_life(slot, seen)

    def record_life(self, slot: Slot, seen: Observation) -> None:
        if host := self.facts.hosts.get(seen.node or ""):
            assign_node(slot, host)
        if seen.stage is not Stage.RUNNING:
            return
        if not slot.launched:
            slot.launched, slot.since = True, self.now
            left = f"; its data was left behind on {slot.moved_from}" if slot.moved_from else ""
            self.report(slot, f"started on {slot.node_name}, generation {slot.generation}{left}")
        slot.has_data = True
        slot.awaits_ready = slot.awaits_ready and not self.is_ready(slot)
        if self.is_well(slot):
            slot.proven, slot.earlier_failure = True, None
            slot.on_trial = slot.is_canary = False
        is_unhealthy = seen.unhealthy and not slot.awaits_ready
        slot.unhealthy_since = (slot.unhealthy_since or self.now) if is_unhealthy else None

    def record_end(self, slot: Slot, seen: Observation | None) -> None:
        host = self.facts.hosts.get(slot.node or "")
        if slot.fault and slot.wanted:
            self.record_failure(slot, slot.fault)
        elif slot.phase is SlotPhase.STOPPING:
            slot.phase, slot.warned_at, slot.drained_at = SlotPhase.VACANT, None, None
            self.report(slot, "stopped")
        elif seen and seen.outcome is Outcome.EVICTED and host and not host.accepts:
            slot.phase, slot.warned_at, slot.drained_at = SlotPhase.VACANT, None, None
            slot.stopped_for = reasons.drain_deadline(host.name)
            self.report(slot, slot.stopped_for)
        elif seen and seen.outcome is Outcome.OK and slot.warned_at:
            slot.phase = SlotPhase.VACANT
            self.report(slot, "stopped by itself, after its warning")
            if why_leaving(slot, self.facts.hosts, self.target):
                slot.warned_at = slot.drained_at = None
        elif seen:
            has_retired = seen.outcome is Outcome.OK and not slot.awaits_ready
            is_blameless = has_retired or seen.outcome in _BLAMELESS
            self.record_failure(slot, why_ended(seen), seen.grown_to, is_blameless=is_blameless)
        elif slot.launched:
            self.record_failure(slot, reasons.VANISHED, is_blameless=True)

    def record_failure(
        self,
        slot: Slot,
        failure: PoolReason,
        grown_to: int | None = None,
        *,
        is_blameless: bool = False,
    ) -> None:
        has_worked = slot.launched and not slot.awaits_ready
        was_stable = has_worked and self.now - slot.since > STABLE_SECONDS
        slot.failures = 1 if was_stable else slot.failures + 1
        wait = min(2.0 ** min(slot.failures - 2, 16), LONGEST_BACKOFF) if slot.failures > 1 else 0.0
        if failure.kind is PoolWhy.OUT_OF_MEMORY:
            spec, largest = self.roster.spec_of(slot).worker, self.facts.largest_memory
            slot.memory = grown_to or slot.memory
            size = memory_of(self.roster, slot, largest)
            grown = next_size(size, cap=spec.memory_cap(spec.cpu, largest))
            if grown > size:
                slot.memory, wait, is_blameless = grown, 0.0, True
            failure = reasons.with_next_size(failure, grown if grown > size else None)
        slot.phase, slot.not_before = SlotPhase.VACANT, self.now + wait
        slot.failure = slot.stopped_for = failure
        slot.warned_at = slot.drained_at = None
        if slot.wanted and not is_blameless:
            self.blamed.append((slot, failure))
        self.report(slot, f"{failure}; waiting {format_duration(wait)}" if wait else failure)

    def may_return(self, slot: Slot) -> bool:
        if slot.failure is None:
            return True
        # Even without a server, a member that was lost before it ever ran gets one more place.
        never_ran = slot.failure.kind is PoolWhy.LOST and not slot.launched and slot.failures == 1
        return (self.facts.restarts or never_ran) and self.is_due(slot)

    def is_due(self, slot: Slot) -> bool:
        # The second case is a clock that has been set back.
        return self.now >= slot.not_before or slot.not_before - self.now > LONGEST_BACKOFF

    def must_stop_at_once(self, slot: Slot) -> bool:
        if not self.roster.is_active or (slot.node and slot.node not in self.facts.hosts):
            return True
        if not slot.launched:
            slot.must_move = is_misplaced(self, slot)
            return slot.must_move
        if self.facts.restarts and (fault := self.why_hung(slot)):
            slot.fault = fault
            return True
        return False

    def start_generation(self, slot: Slot) -> None:
        # A member that fails or moves during a rolling update restarts with its old revision, and
        # is updated later, in order.
        if slot.revision != self.target and not slot.proven:
            before = self.roster.spec_of(slot)
            if before.worker.memory != self.roster.pool.member.worker.memory:
                slot.memory = None
            slot.revision = self.target
            slot.ports = {
                name: number for name, number in slot.ports.items() if not before.ports.get(name)
            }
        slot.ports = {
            name: fixed or slot.ports.get(name) or self.facts.new_port()
            for name, fixed in self.roster.spec_of(slot).ports.items()
        }
        if slot.failure:
            slot.restarts, slot.last_failure = slot.restarts + 1, slot.failure
        if slot.stopped_for:
            slot.last_restart, slot.restarted_at = slot.stopped_for, self.now
            slot.stopped_for = None
        if slot.has_data:
            slot.moved_from = None
        slot.generation, slot.earlier_failure = slot.generation + 1, slot.failure
        slot.phase, slot.since, slot.launched, slot.failure = (
            SlotPhase.ACTIVE,
            self.now,
            False,
            None,
        )
        slot.awaits_ready, slot.restart, slot.is_held, slot.fault = True, False, False, None
        slot.warned_at = slot.drained_at = slot.unhealthy_since = slot.node_left_at = None

    def are_enough_placed(self) -> bool:
        """The first members begin together, each knowing where all the others are."""
        wanted = self.roster.wanted
        placed = [slot for slot in wanted if slot.address and slot.generation]
        if len(placed) == len(wanted) or any(slot.is_running for slot in wanted):
            return True
        pool = self.roster.pool
        # The autoscaler may have asked for more than there is room for.
        quorum, patience = (1, PLACING_SECONDS) if pool.scale else (len(wanted), STRAGGLER_SECONDS)
        has_quorum = len(placed) >= (pool.quorum or quorum)
        return has_quorum and self.now - min(slot.since for slot in placed) > patience
