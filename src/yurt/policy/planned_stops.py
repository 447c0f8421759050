"""Stops that can wait: for a scale-in, a node's drain, an update or a restart.

A member is first warned. It is stopped once it has been seen idle after the warning, or when the
pool's `drain` is over. So one that marks itself busy, and only then looks for a warning, never
loses work. No member is warned whose going would break the quorum.
"""

from collections.abc import Mapping

from yurt.policy.pool_state import Pass
from yurt.policy.roster import Phase, Slot
from yurt.spec.observations import Host, Stage
from yurt.spec.units import format_duration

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
    to_replace = _next_to_replace(this)
    active = [slot for slot in this.roster.slots if slot.phase is Phase.ACTIVE]
    ready = sum(map(this.is_ready, active))
    size = sum(slot.wanted for slot in this.roster.slots)
    for slot in sorted(active, key=lambda slot: _order(this, slot)):
        cause = why_leaving(slot, this.snapshot.hosts, this.target)
        if not (cause := cause or (REPLACED if slot is to_replace else None)):
            slot.warned_at, slot.is_held = None, False
        elif this.is_ready(slot) and ready <= _fewest_ready(this, slot, cause, size):
            if not slot.is_held:
                this.report(slot, f"{cause}, but it stays to keep the quorum")
            slot.warned_at, slot.is_held = None, True
        else:
            ready -= this.is_ready(slot)
            _warn_or_stop(this, slot, cause)
            if slot is to_replace and slot.phase is Phase.STOPPING:
                put_on_trial(slot)
        seen = this.seen(slot)
        is_there = slot.phase is Phase.ACTIVE and seen and seen.stage is Stage.RUNNING
        if seen and is_there and seen.is_warned != (slot.warned_at is not None):
            this.steps.warn.append(slot)


def _order(this: Pass, slot: Slot) -> tuple[bool, bool, bool, int]:
    return this.is_busy(slot), this.is_ready(slot), slot.warned_at is None, slot.index


def _fewest_ready(this: Pass, slot: Slot, cause: str, size: int) -> int:
    quorum = this.roster.pool.quorum or 0
    if this.roster.pool.per_node and cause != REPLACED:
        return quorum  # Nothing takes its place.
    # A pool whose quorum is all its members can only give up one at a time.
    return min(quorum, size - slot.wanted)


def _warn_or_stop(this: Pass, slot: Slot, cause: str) -> None:
    seen, drain = this.seen(slot), this.roster.pool.drain
    if slot.warned_at is None:
        slot.warned_at, slot.is_held = this.now, False
        if this.is_busy(slot):
            this.report(slot, f"{cause}; it is busy, and has {format_duration(drain)} to finish")
    is_idle = not slot.launched or bool(seen and seen.is_warned and not seen.busy)
    if is_idle or this.now - slot.warned_at >= drain:
        slot.phase = Phase.STOPPING
        if this.is_busy(slot):
            this.report(slot, f"still busy after its drain of {format_duration(drain)}; stopping")
        elif cause != SCALED_IN:
            this.report(slot, "being replaced" if cause == REPLACED else f"{cause}; stopping")


def _next_to_replace(this: Pass) -> Slot | None:
    """A rolling update: one outdated member, once those before it are ready."""
    wanted = [slot for slot in this.roster.slots if slot.wanted and slot.generation]
    outdated = [slot for slot in wanted if slot.revision != this.target or slot.restart]
    # Members that have never been ready serve nobody, so they are all replaced at once.
    unproven = [slot for slot in outdated if not (slot.proven or this.is_busy(slot))]
    for slot in unproven:
        if slot.phase is Phase.ACTIVE:
            this.report(slot, "being replaced")
            slot.phase = Phase.STOPPING
        put_on_trial(slot)
    if unproven or not outdated or any(slot.phase is Phase.STOPPING for slot in wanted):
        return None
    # A restart, unlike a new revision, is not called into doubt by a member that it never touched.
    is_update = any(slot.revision != this.target for slot in outdated)
    done = (slot for slot in wanted if slot.revision == this.target and not slot.restart)
    if not all(this.is_ready(slot) for slot in done if is_update or slot.on_trial):
        return None
    chosen = min(outdated, key=lambda slot: (this.is_ready(slot), _order(this, slot)))
    if chosen.phase is Phase.VACANT:
        put_on_trial(chosen)
    return chosen


def put_on_trial(slot: Slot) -> None:
    slot.is_canary = slot.is_canary or slot.proven
    slot.proven, slot.on_trial, slot.failures, slot.failure = False, True, 0, None
