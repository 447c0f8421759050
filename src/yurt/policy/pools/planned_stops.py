"""Stops that can wait: for a scale-in, a node's drain, an update or a restart.

A member is first warned. It is stopped once it has been seen idle after the warning, or when the
pool's `drain` is over. So one that marks itself busy, and only then looks for a warning, never
loses work. No member is warned whose going would break the quorum.
"""

from collections.abc import Mapping

from yurt.base.units import format_duration
from yurt.model.observations import Host, Stage
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Phase, Roster, Slot

SCALED_IN, REPLACED = "the pool is scaled in", "it is to be replaced"


def why_leaving(slot: Slot, hosts: Mapping[str, Host], target: str) -> str | None:
    """Why a member must go whether or not it is its turn in an update."""
    host = hosts.get(slot.node or "")
    if host and host.is_draining:
        return f"its node {host.name} is being drained"
    if not slot.wanted:
        return SCALED_IN
    # If it is the constraints that have changed, the update moves it.
    if host and not host.suits and slot.revision == target:
        return f"its node {host.name} no longer meets the pool's constraints"
    return None


def plan_stops(this: Pass) -> None:
    to_replace = _to_replace(this)
    active = [slot for slot in this.roster.slots if slot.phase is Phase.ACTIVE]
    ready = sum(map(this.is_well, active))
    size = sum(slot.wanted for slot in this.roster.slots)
    for slot in sorted(active, key=lambda slot: _order(this, slot)):
        cause = why_leaving(slot, this.snapshot.hosts, this.target)
        if not (cause := cause or (REPLACED if slot.index in to_replace else None)):
            slot.warned_at, slot.is_held = None, False
        elif this.is_well(slot) and ready <= _fewest_ready(this, slot, cause, size):
            if not slot.is_held:
                this.report(slot, f"{cause}, but it stays to keep the quorum")
            slot.warned_at, slot.is_held = None, True
        else:
            ready -= this.is_well(slot)
            _warn_or_stop(this, slot, cause)
            if slot.index in to_replace and slot.phase is Phase.STOPPING:
                put_on_trial(this, slot)
        seen = this.seen(slot)
        is_there = slot.phase is Phase.ACTIVE and seen and seen.stage is Stage.RUNNING
        if seen and is_there and seen.is_warned != (slot.warned_at is not None):
            this.steps.warn.append(slot)


def _order(this: Pass, slot: Slot) -> tuple[bool, bool, bool, int]:
    return this.is_busy(slot), this.is_well(slot), slot.warned_at is None, slot.index


def _fewest_ready(this: Pass, slot: Slot, cause: str, size: int) -> int:
    quorum = this.roster.pool.quorum or 0
    if this.roster.pool.per_node and cause != REPLACED:
        return quorum  # Nothing takes its place.
    # A pool whose quorum is all its members can only give up one at a time.
    return min(quorum, size - slot.wanted)


def _warn_or_stop(this: Pass, slot: Slot, cause: str) -> None:
    seen, drain = this.seen(slot), this.roster.pool.drain
    if slot.launched:
        slot.stopped_for = _in_hindsight(this, slot, cause)
    if slot.warned_at is None:
        slot.warned_at, slot.is_held = this.now, False
        if this.is_busy(slot):
            host = this.snapshot.hosts.get(slot.node or "")
            limit = ", or until Nomad's deadline" if host and host.is_draining else ""
            this.report(
                slot, f"{cause}; it is busy, and has {format_duration(drain)} to finish{limit}"
            )
    is_idle = not slot.launched or bool(seen and seen.is_warned and not seen.busy)
    if is_idle or this.now - slot.warned_at >= drain:
        slot.phase = Phase.STOPPING
        if this.is_busy(slot):
            this.report(slot, f"still busy after its drain of {format_duration(drain)}; stopping")
        elif cause != SCALED_IN:
            this.report(slot, "being replaced" if cause == REPLACED else f"{cause}; stopping")


def _in_hindsight(this: Pass, slot: Slot, cause: str) -> str:
    if cause == REPLACED:
        return "the pool was updated" if slot.revision != this.target else "a restart was asked for"
    if cause == SCALED_IN:  # It is only ever said of a member that has come back.
        return "the pool was scaled in, and now out again"
    return cause.replace(" is ", " was ").replace(" meets ", " met ")


def _to_replace(this: Pass) -> set[int]:
    """A rolling update: the index of one outdated member, once those before it are well."""
    wanted = [slot for slot in this.roster.slots if slot.wanted and slot.generation]
    _excuse_displaced_canaries(this, wanted)
    outdated = [slot for slot in wanted if slot.revision != this.target or slot.restart]
    # Members that have never been ready serve nobody, so they are all replaced at once.
    chosen = [slot for slot in outdated if not slot.proven]
    if outdated and not chosen and _may_go_on(this, wanted, outdated):
        chosen = [min(outdated, key=lambda slot: (this.is_well(slot), _order(this, slot)))]
    for slot in chosen:
        if slot.phase is not Phase.ACTIVE:
            put_on_trial(this, slot)
    return {slot.index for slot in chosen}


def _may_go_on(this: Pass, wanted: list[Slot], outdated: list[Slot]) -> bool:
    if any(slot.phase is Phase.STOPPING for slot in wanted):
        return False
    # A restart, unlike a new revision, is not called into doubt by a member that it never touched.
    is_update = any(slot.revision != this.target for slot in outdated)
    done = (slot for slot in wanted if slot.revision == this.target and not slot.restart)
    return all(
        this.is_well(slot)
        for slot in done
        if slot.on_trial or (is_update and not is_surplus(this.roster, slot))
    )


def _excuse_displaced_canaries(this: Pass, wanted: list[Slot]) -> None:
    """A pending member may take the room that a canary gave up, and then proves the revision."""
    for canary in wanted if this.roster.pool.scale else ():
        if canary.is_canary and canary.phase is Phase.ACTIVE and not canary.launched:
            later = (x for x in wanted if x.revision == this.target and x.since > canary.since)
            if not canary.failures and any(map(this.is_well, later)):
                canary.on_trial = canary.is_canary = False


def is_surplus(roster: Roster, slot: Slot) -> bool:
    """The autoscaler asked for it, and it has had no room yet. Nothing waits for such a member."""
    has_tried = slot.is_running or slot.failure or slot.earlier_failure or slot.is_canary
    return bool(roster.pool.scale) and not has_tried


def put_on_trial(this: Pass, slot: Slot) -> None:
    slot.is_canary = slot.is_canary or slot.proven
    slot.on_trial = slot.on_trial or slot.launched or not is_surplus(this.roster, slot)
    slot.proven, slot.failures, slot.failure = False, 0, None
