"""A pool's status. This is also the shape of `pool status --json`."""

import math
from collections.abc import Mapping

from msgspec import Struct

from yurt.base.units import format_duration
from yurt.model.observations import Host, Observation, Stage
from yurt.policy.pools.planned_stops import REPLACED, why_leaving
from yurt.policy.pools.pool_state import is_ready, lacks_room
from yurt.policy.pools.roster import Phase, Roster, Slot

STATES = ("pending", "starting", "ready", "failed", "stopping")


class MemberStatus(Struct, kw_only=True):
    index: int
    name: str
    node: str | None
    state: str  # One of STATES.
    generation: int
    address: str | None
    ports: dict[str, int]
    busy: bool
    current: bool  # Has the latest definition.
    reason: str | None
    restarts: int = 0  # After a failure.
    last_failure: str | None = None
    last_restart: str | None = None  # Its cause, which may also be a planned stop.
    restarted_at: float | None = None
    next_start: float | None = None  # After a failure, the earliest time at which it is restarted.
    data_left_on: str | None = None  # The node from which it has just moved.


class PoolStatus(Struct, kw_only=True):
    name: str
    up: bool = False
    ready: bool = False
    needed: int = 0  # How many members must be ready.
    updating: bool = False
    halted: str | None = None  # Why an update goes no further.
    members: list[MemberStatus] = []
    peers: str = ""
    restarts: int = 0  # Of all its indices, after a failure.
    problem: str | None = None  # Why no member can start.
    differs: str | None = None  # How the caller's folder differs from what was deployed.

    def missing(self) -> list[str]:
        """Why it is not ready, a line for each cause."""
        if not self.up:
            return [f"{self.name} is not up"]
        lines = [
            f"{each.name} is {each.state}: {each.reason}"
            for each in self.members
            if each.state != "ready"
        ]
        too_few = f"{self.name} has {len(self.members)} of the {self.needed} members that it needs"
        return lines or [too_few + (f": {self.problem}" if self.problem else "")]


def status_of(
    roster: Roster,
    observations: Mapping[str, Observation],
    wait_reasons: Mapping[int, str],
    now: float,
    hosts: Mapping[str, Host] | None = None,
    problem: str | None = None,
) -> PoolStatus:
    target = roster.pool.member.revision()
    slots = [slot for slot in roster.slots if slot.is_in_use]
    members, closed = [], _closed_nodes(hosts or {})
    wanted = [slot for slot in roster.slots if slot.wanted]
    may_start = any(slot.is_running for slot in wanted) or all(slot.address for slot in wanted)
    for slot in slots:
        seen = observations.get(roster.worker_id(slot))
        is_serving = slot.wanted and is_ready(roster, slot, observations, now)
        state, reason = (
            ("ready", None)
            if is_serving
            else _state_of_unready(roster, slot, seen, may_start=may_start)
        )
        if state == "pending" and slot.node_left_at is None:
            reason = problem or wait_reasons.get(slot.index, reason)
            if slot.phase is Phase.VACANT and closed:
                reason = f"{reason} ({closed})"
        if state in ("pending", "starting") and slot.earlier_failure:
            reason = f"{reason} (before that: {slot.earlier_failure})"
        is_current = (slot.revision == target and not slot.restart) or not slot.generation
        is_next = not is_current and (slot.is_held or slot.warned_at)
        cause = why_leaving(slot, hosts or {}, target) or (REPLACED if is_next else None)
        leaving = _planned_stop(roster, slot, seen, cause, now)
        unhealthy = seen.unhealthy if seen and state == "ready" else None
        members.append(
            MemberStatus(
                index=slot.index,
                name=roster.name_of(slot),
                node=slot.node_name,
                state=state,
                generation=slot.generation,
                address=slot.address,
                ports=slot.ports,
                busy=bool(seen and seen.busy),
                current=is_current,
                reason="; ".join(filter(None, (leaving, reason, unhealthy))) or None,
                restarts=slot.restarts,
                last_failure=slot.last_failure,
                last_restart=slot.last_restart or slot.last_failure,
                restarted_at=slot.restarted_at,
                next_start=slot.not_before if slot.failure and slot.not_before > now else None,
                data_left_on=slot.moved_from if slot.has_data else None,
            )
        )
    size = sum(slot.wanted for slot in slots)
    if policy := roster.pool.scale:  # More than there is room for are a wish, and not a need.
        pending = (x for x, member in zip(slots, members, strict=True) if member.state == "pending")
        size = max(size - sum(lacks_room(slot, now) for slot in pending), min(size, policy.min))
    needed = max(1, roster.pool.quorum or size)
    if roster.is_active and roster.pool.per_node and not members:
        problem = problem or f"no node can take a member: {closed or 'none suits it'}"
    halted = (
        f"{member.name} {'has failed' if slot.failures else 'is not ready'}: "
        f"{slot.failure or slot.earlier_failure or member.reason}"
        for slot, member in zip(slots, members, strict=True)
        if slot.on_trial and (slot.failures or (member.current and _is_late(roster, slot, now)))
    )
    return PoolStatus(
        name=roster.pool.name,
        up=roster.is_active,
        ready=sum(member.state == "ready" for member in members) >= needed,
        needed=needed,
        updating=any(
            slot.wanted and (slot.on_trial or not each.current)
            for slot, each in zip(slots, members, strict=True)
        ),
        halted=next(halted, None),
        members=members,
        peers=roster.peers(),
        restarts=sum(slot.restarts for slot in roster.slots),
        problem=problem,
    )


def _closed_nodes(hosts: Mapping[str, Host]) -> str:
    closed = [host for host in hosts.values() if host.suits and not host.accepts]
    return ", ".join(
        f"{host.name} {'is being drained' if host.is_draining else 'takes no new members'}"
        for host in closed[:3]
    )


def _is_late(roster: Roster, slot: Slot, now: float) -> bool:
    live = roster.spec_of(slot).live
    if live and slot.unhealthy_since and now - slot.unhealthy_since >= live.grace:
        return True
    return now - slot.since > roster.pool.timeout


def _planned_stop(
    roster: Roster, slot: Slot, seen: Observation | None, cause: str | None, now: float
) -> str | None:
    if slot.phase is Phase.VACANT or not roster.is_active or (seen and seen.stage is Stage.ENDED):
        return None
    if slot.phase is Phase.STOPPING:
        return cause
    if slot.is_held:
        return cause and f"{cause}, but it stays to keep the quorum"
    if slot.warned_at is None or not cause:
        return cause
    left = format_duration(max(0, math.ceil(slot.warned_at + roster.pool.drain - now)))
    return cause + (f"; it has {left} to finish" if seen and seen.busy else "")


def _state_of_unready(
    roster: Roster, slot: Slot, seen: Observation | None, *, may_start: bool
) -> tuple[str, str | None]:
    if slot.phase is Phase.STOPPING:
        return "stopping", slot.fault or "asked to stop"
    if not slot.wanted:
        return "stopping", None
    if slot.phase is Phase.VACANT:
        if slot.node_left_at is not None:
            return "pending", f"waits for {slot.node_name}, which has its data"
        if slot.failure:
            return "failed", slot.failure
        why = ": each needs a node of its own" * roster.pool.member.is_one_per_node
        return "pending", f"no node can take it{why}"
    if seen and seen.stage is Stage.ENDED:
        return "failed", seen.note or "ended"
    if seen and seen.stage is Stage.RUNNING:
        return "starting", seen.note or "it has only just begun"
    if seen and seen.stage is Stage.WAITING:
        if may_start:
            return "pending", "it is placed, and waits to be started"
        return "pending", "waits for the other members to be placed"
    if seen and seen.lacks_room and slot.has_data:
        return "pending", f"waits for room on {slot.node_name}, which has its data"
    return "pending", (seen and seen.note) or "being placed"
