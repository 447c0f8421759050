"""Whose turn it is in an update, or in a restart of several members.

One member goes first, and proves the revision. Busy members finish their work meanwhile, so that
an update waits for the longest task, and not for each in turn. The quorum is not looked at here.
"""

from dataclasses import dataclass, field

from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Roster, Slot, SlotPhase

IDLE_SECONDS = 60.0  # The longest that a drained member waits for its turn.
PARTS = 4  # By default, a quarter of the members are replaced at once.


@dataclass
class Turns:
    """The indices of outdated members."""

    replace: set[int] = field(default_factory=set)
    drain: set[int] = field(default_factory=set)  # To be warned, and then left waiting.


def take_turns(this: Pass) -> Turns:
    wanted = [slot for slot in this.roster.wanted if slot.generation]
    if this.roster.pool.scale:
        _excuse_displaced_canaries(this, wanted)
    outdated = [slot for slot in wanted if _is_outdated(this, slot)]
    if not outdated:
        return Turns()
    updated = [slot for slot in wanted if not _is_outdated(this, slot)]
    awaited = _awaited(this, updated, outdated)
    is_failing = any(slot.failures for slot in awaited)
    is_proven = not is_failing and any(map(this.is_well, updated))
    going = [slot for slot in outdated if slot.phase is SlotPhase.STOPPING or not slot.proven]
    under_way = len(awaited) + len(going)

    # Members that have never been ready serve nobody, so they are all replaced at once.
    chosen = [slot for slot in outdated if not slot.proven]
    queue = [slot for slot in outdated if slot.proven and slot.phase is not SlotPhase.STOPPING]
    queue.sort(key=lambda slot: _place_in_queue(this, slot))
    most = this.roster.pool.update.max_parallel
    limit = (most or max(1, len(wanted) // PARTS)) if is_proven else 1
    room = max(0, limit - under_way)
    if is_proven and not most:
        room = max(room, sum(not this.is_well(slot) or _is_waiting(this, slot) for slot in queue))
    chosen += queue[:room]
    for slot in chosen:
        if slot.phase is not SlotPhase.ACTIVE:
            put_on_trial(this, slot)

    turns = Turns(replace={slot.index for slot in chosen})
    drains_ahead = not most and (is_proven or not under_way)
    for slot in queue[room:]:
        if _is_waiting(this, slot):
            slot.drained_at = slot.drained_at or this.now
            # After that it goes back to work, restarted with the revision that it has.
            if this.now - slot.drained_at < IDLE_SECONDS:
                turns.drain.add(slot.index)
        elif slot.warned_at is not None or (drains_ahead and this.is_busy(slot)):
            turns.drain.add(slot.index)
    return turns


def put_on_trial(this: Pass, slot: Slot) -> None:
    slot.is_canary = slot.is_canary or slot.proven
    slot.on_trial = slot.on_trial or slot.launched or not is_surplus(this.roster, slot)
    slot.proven, slot.failures, slot.failure = False, 0, None


def is_surplus(roster: Roster, slot: Slot) -> bool:
    """Whether the autoscaler asked for the member and it has had no room, so nothing awaits it."""
    has_tried = slot.is_running or slot.failure or slot.earlier_failure or slot.is_canary
    return bool(roster.pool.scale) and not has_tried


def _is_outdated(this: Pass, slot: Slot) -> bool:
    return slot.revision != this.target or slot.restart


def _is_waiting(this: Pass, slot: Slot) -> bool:
    """Whether the member is out of service. One that is busy past its `drain` is not."""
    return this.is_drained(slot) and not this.is_busy(slot)


def _awaited(this: Pass, updated: list[Slot], outdated: list[Slot]) -> list[Slot]:
    """An update waits for every member on the new revision; a restart for those it restarted."""
    is_update = any(slot.revision != this.target for slot in outdated)
    return [
        slot
        for slot in updated
        if not this.is_well(slot)
        and (
            slot.on_trial
            or slot.phase is SlotPhase.STOPPING
            or (is_update and not is_surplus(this.roster, slot))
        )
    ]


def _place_in_queue(this: Pass, slot: Slot) -> tuple[bool, bool, bool, bool, int]:
    """Those whose going costs least come first."""
    # With `max_parallel`, a member that has been warned keeps its turn, as it counts towards that.
    has_turn = bool(this.roster.pool.update.max_parallel) and slot.warned_at is not None
    return (
        this.is_well(slot),
        not this.is_drained(slot),
        not has_turn,
        this.is_busy(slot),
        slot.index,
    )


def _excuse_displaced_canaries(this: Pass, wanted: list[Slot]) -> None:
    """A pending member may take the room that a canary gave up, and then proves the revision."""
    for canary in wanted:
        if canary.is_canary and canary.phase is SlotPhase.ACTIVE and not canary.launched:
            updated = (slot for slot in wanted if slot.revision == this.target)
            later = (slot for slot in updated if slot.since > canary.since)
            if not canary.failures and any(map(this.is_well, later)):
                canary.on_trial = canary.is_canary = False
