"""Stops that can wait: for a scale-in, a node's drain, an update or a restart.

A member is first warned. It is stopped once it has been seen idle after the warning, or when the
pool's `drain` is over. So one that marks itself busy, and only then looks for a warning, never
loses work. A warning is final, since the member may have acted on it: if its cause goes away, the
member is restarted. No member is warned or stopped whose going would break the quorum.
"""

from collections.abc import Mapping

from yurt.base.units import format_duration
from yurt.model.observations import Host, Stage
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Slot, SlotPhase
from yurt.policy.pools.updates import Turns, put_on_trial

_REPLACEMENTS = (PoolWhy.UPDATE, PoolWhy.RESTART, PoolWhy.WARNED)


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
    if slot.revision != target:
        return reasons.UPDATE
    return reasons.RESTART if slot.restart else reasons.WARNED


def plan_stops(this: Pass, turns: Turns) -> None:
    active = [slot for slot in this.roster.slots if slot.phase is SlotPhase.ACTIVE]
    well = {slot.index for slot in active if this.is_well(slot)}
    staying = well - {slot.index for slot in active if slot.warned_at is not None}
    size = len(this.roster.wanted)
    for slot in sorted(active, key=lambda slot: _order(this, slot)):
        leaving = why_leaving(slot, this.facts.hosts, this.target)
        is_early = not leaving and slot.index in turns.drain
        if not (leaving or is_early or slot.index in turns.replace or slot.warned_at is not None):
            slot.is_held = False
            continue
        cause = leaving or why_replaced(slot, this.target)
        fewest, is_held = _fewest_ready(this, slot, cause, size), False
        if slot.warned_at is None:
            is_held = slot.index in staying and len(staying) <= fewest
            if not is_held:
                staying.discard(slot.index)
                _warn(this, slot, cause)
        if this.is_drained(slot) and not is_early:
            is_held = slot.index in well and len(well) <= fewest
            if not is_held:
                well.discard(slot.index)
                _stop(this, slot, cause)
                if slot.index in turns.replace:
                    put_on_trial(this, slot)
        _set_held(this, slot, cause, is_held=is_held and not is_early)
        seen = this.seen(slot)
        lacks_warning = seen and seen.stage is Stage.RUNNING and not seen.is_warned
        if lacks_warning and slot.phase is SlotPhase.ACTIVE and slot.warned_at is not None:
            this.actions.warn.append(slot)


def order_stops(this: Pass, stopping: list[Slot]) -> None:
    """Count the quorum again for each planned stop, as a node may be lost before it is made."""
    if not stopping:
        return
    actions, size = this.actions, len(this.roster.wanted)
    well = [slot for slot in this.roster.slots if this.is_well(slot)]
    for slot in stopping:
        seen = this.seen(slot)
        serves = seen and seen.stage is Stage.RUNNING and seen.ready and not seen.unhealthy
        is_planned = this.roster.is_active and slot.warned_at is not None and not slot.fault
        if serves and is_planned and not slot.awaits_ready:
            cause = why_leaving(slot, this.facts.hosts, this.target)
            cause = cause or why_replaced(slot, this.target)
            fewest = _fewest_ready(this, slot, cause, size)
            _set_held(this, slot, cause, is_held=len(well) < fewest)
            if slot.is_held:
                continue
            if fewest > 0:
                actions.needs_quorum.add(slot.index)
                actions.witnesses, actions.quorum = well, max(actions.quorum, fewest)
        actions.stop.append(slot)


def _order(this: Pass, slot: Slot) -> tuple[bool, bool, bool, bool, int]:
    can_wait = not why_leaving(slot, this.facts.hosts, this.target)
    return can_wait, this.is_busy(slot), this.is_well(slot), slot.warned_at is None, slot.index


def _fewest_ready(this: Pass, slot: Slot, cause: PoolReason, size: int) -> int:
    quorum = this.roster.pool.quorum or 0
    if this.roster.pool.per_node and cause.kind not in _REPLACEMENTS:
        return quorum  # Nothing takes its place.
    # A pool whose quorum is all its members can only give up one at a time.
    return min(quorum, size - slot.wanted)


def _set_held(this: Pass, slot: Slot, cause: PoolReason, *, is_held: bool) -> None:
    if is_held and not slot.is_held:
        this.report(slot, reasons.held_for_quorum(cause))
    slot.is_held = is_held


def _warn(this: Pass, slot: Slot, cause: PoolReason) -> None:
    slot.warned_at = this.now
    if slot.launched:
        slot.stopped_for = reasons.in_hindsight(cause, slot.node_name)
    if this.is_busy(slot):
        host, drain = this.facts.hosts.get(slot.node or ""), this.roster.pool.drain
        is_draining = bool(host and host.is_draining)
        this.report(slot, reasons.warned_while_busy(cause, drain, node_is_draining=is_draining))


def _stop(this: Pass, slot: Slot, cause: PoolReason) -> None:
    slot.phase = SlotPhase.STOPPING
    if slot.launched and cause.kind is not PoolWhy.WARNED:
        slot.stopped_for = reasons.in_hindsight(cause, slot.node_name)
    if this.is_busy(slot):
        drain = format_duration(this.roster.pool.drain)
        this.report(slot, f"still busy after its drain of {drain}; stopping")
    elif cause.kind in _REPLACEMENTS:
        this.report(slot, "being replaced")
    elif cause.kind is not PoolWhy.SCALED_IN:
        this.report(slot, f"{cause}; stopping")
