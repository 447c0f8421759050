"""Stops that can wait: for a scale-in, a node's drain, an update or a restart.

A member is first warned. It is stopped once it has been seen idle after the warning, or when the
pool's `drain` is over. So one that marks itself busy, and only then looks for a warning, never
loses work. No member is warned whose going would break the quorum.
"""

from collections.abc import Mapping

from yurt.base.units import format_duration
from yurt.model.observations import Host, Stage
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Roster, Slot, SlotPhase

_REPLACEMENTS = (PoolWhy.UPDATE, PoolWhy.RESTART)


def why_leaving(slot: Slot, hosts: Mapping[str, Host], target: str) -> PoolReason | None:
    """Why a member must go, whether or not it is next in an update."""
    host = hosts.get(slot.node or "")
    if host and host.is_draining:
        return reasons.drain(host.name)
    if not slot.wanted:
        return reasons.SCALED_IN
    # A change of the constraints is an update, which moves the member in its own order.
    if host and not host.suits and slot.revision == target:
        return reasons.constraints(host.name)
    return None


def why_replaced(slot: Slot, target: str) -> PoolReason:
    return reasons.RESTART if slot.revision == target else reasons.UPDATE


def plan_stops(this: Pass) -> None:
    to_replace = _to_replace(this)
    active = [slot for slot in this.roster.slots if slot.phase is SlotPhase.ACTIVE]
    ready, size = sum(map(this.is_well, active)), len(this.roster.wanted)
    for slot in sorted(active, key=lambda slot: _order(this, slot)):
        cause = why_leaving(slot, this.facts.hosts, this.target)
        if not cause and slot.index in to_replace:
            cause = why_replaced(slot, this.target)
        if not cause:
            slot.warned_at, slot.is_held = None, False
        elif this.is_well(slot) and ready <= _fewest_ready(this, slot, cause, size):
            if not slot.is_held:
                this.report(slot, reasons.held_for_quorum(cause))
            slot.warned_at, slot.is_held = None, True
        else:
            ready -= this.is_well(slot)
            _warn_or_stop(this, slot, cause)
            if slot.index in to_replace and slot.phase is SlotPhase.STOPPING:
                put_on_trial(this, slot)
        seen = this.seen(slot)
        is_there = slot.phase is SlotPhase.ACTIVE and seen and seen.stage is Stage.RUNNING
        if seen and is_there and seen.is_warned != (slot.warned_at is not None):
            this.actions.warn.append(slot)


def _order(this: Pass, slot: Slot) -> tuple[bool, bool, bool, int]:
    return this.is_busy(slot), this.is_well(slot), slot.warned_at is None, slot.index


def _fewest_ready(this: Pass, slot: Slot, cause: PoolReason, size: int) -> int:
    quorum = this.roster.pool.quorum or 0
    if this.roster.pool.per_node and cause.kind not in _REPLACEMENTS:
        return quorum  # Nothing takes its place.
    # A pool whose quorum is all its members can only give up one at a time.
    return min(quorum, size - slot.wanted)


def _warn_or_stop(this: Pass, slot: Slot, cause: PoolReason) -> None:
    seen, drain = this.seen(slot), this.roster.pool.drain
    if slot.launched:
        slot.stopped_for = reasons.in_hindsight(cause, slot.node_name)
    if slot.warned_at is None:
        slot.warned_at, slot.is_held = this.now, False
        if this.is_busy(slot):
            host = this.facts.hosts.get(slot.node or "")
            is_draining = bool(host and host.is_draining)
            this.report(slot, reasons.warned_while_busy(cause, drain, node_is_draining=is_draining))
    is_idle = not slot.launched or bool(seen and seen.is_warned and not seen.busy)
    if is_idle or this.now - slot.warned_at >= drain:
        slot.phase = SlotPhase.STOPPING
        if this.is_busy(slot):
            this.report(slot, f"still busy after its drain of {format_duration(drain)}; stopping")
        elif cause.kind in _REPLACEMENTS:
            this.report(slot, "being replaced")
        elif cause.kind is not PoolWhy.SCALED_IN:
            this.report(slot, f"{cause}; stopping")


def _to_replace(this: Pass) -> set[int]:
    """A rolling update: the index of one outdated member, once those before it are well."""
    wanted = [slot for slot in this.roster.wanted if slot.generation]
    if this.roster.pool.scale:
        _excuse_displaced_canaries(this, wanted)
    outdated = [slot for slot in wanted if slot.revision != this.target or slot.restart]
    # Members that have never been ready serve nobody, so they are all replaced at once.
    chosen = [slot for slot in outdated if not slot.proven]
    if outdated and not chosen and _may_go_on(this, wanted, outdated):
        chosen = [min(outdated, key=lambda slot: (this.is_well(slot), _order(this, slot)))]
    for slot in chosen:
        if slot.phase is not SlotPhase.ACTIVE:
            put_on_trial(this, slot)
    return {slot.index for slot in chosen}


def _may_go_on(this: Pass, wanted: list[Slot], outdated: list[Slot]) -> bool:
    if any(slot.phase is SlotPhase.STOPPING for slot in wanted):
        return False
    # An update waits for every member on the new revision; a restart only for those it restarted.
    is_update = any(slot.revision != this.target for slot in outdated)
    done = (slot for slot in wanted if slot.revision == this.target and not slot.restart)
    return all(
        this.is_well(slot)
        for slot in done
        if slot.on_trial or (is_update and not _is_surplus(this.roster, slot))
    )


def _excuse_displaced_canaries(this: Pass, wanted: list[Slot]) -> None:
    """A pending member may take the room that a canary gave up, and then proves the revision."""
    for canary in wanted:
        if canary.is_canary and canary.phase is SlotPhase.ACTIVE and not canary.launched:
            updated = (slot for slot in wanted if slot.revision == this.target)
            later = (slot for slot in updated if slot.since > canary.since)
            if not canary.failures and any(map(this.is_well, later)):
                canary.on_trial = canary.is_canary = False


def _is_surplus(roster: Roster, slot: Slot) -> bool:
    """Whether the autoscaler asked for the member and it has had no room, so nothing awaits it."""
    has_tried = slot.is_running or slot.failure or slot.earlier_failure or slot.is_canary
    return bool(roster.pool.scale) and not has_tried


def put_on_trial(this: Pass, slot: Slot) -> None:
    slot.is_canary = slot.is_canary or slot.proven
    slot.on_trial = slot.on_trial or slot.launched or not _is_surplus(this.roster, slot)
    slot.proven, slot.failures, slot.failure = False, 0, None
