"""A pool's status. This is also the shape of `pool status --json`."""

from collections.abc import Mapping

from msgspec import Struct

from yurt.model.observations import Host, Observation, Stage
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.policy.pools.planned_stops import why_leaving, why_replaced
from yurt.policy.pools.pool_state import is_ready, lacks_room, why_ended
from yurt.policy.pools.roster import Roster, Slot, SlotPhase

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
    current: bool  # The member has the latest definition.
    reason: str | None
    reason_kind: PoolWhy | None = None
    restarts: int = 0  # Restarts after a failure.
    last_failure: str | None = None
    last_failure_kind: PoolWhy | None = None
    last_restart: str | None = None  # The restart's cause, which may also be a planned stop.
    last_restart_kind: PoolWhy | None = None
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
    rolled_back: str | None = None  # Why the latest update was undone.
    members: list[MemberStatus] = []
    peers: str = ""
    restarts: int = 0  # Restarts after a failure, over all its indices.
    problem: str | None = None  # Why no member can start.
    differs: str | None = None  # How the caller's folder differs from what was deployed.

    @property
    def ready_count(self) -> int:
        return sum(member.state == "ready" for member in self.members)

    def missing(self) -> list[str]:
        """Why the pool is not ready, a line for each cause."""
        if not self.up:
            return [f"{self.name} is not up"]
        unready = (member for member in self.members if member.state != "ready")
        lines = [f"{member.name} is {member.state}: {member.reason}" for member in unready]
        too_few = f"{self.name} has {len(self.members)} of the {self.needed} members that it needs"
        return lines or [too_few + (f": {self.problem}" if self.problem else "")]


def status_of(
    roster: Roster,
    observations: Mapping[str, Observation],
    waits: Mapping[int, PoolReason],
    now: float,
    hosts: Mapping[str, Host],
    problem: str | None = None,
) -> PoolStatus:
    """`waits` has, by index, what the controller knows of why a member is pending."""
    target, wanted = roster.pool.member.revision(), roster.wanted
    closed = reasons.closed_nodes(hosts.values())
    may_start = any(slot.is_running for slot in wanted) or all(slot.address for slot in wanted)

    def member_status(slot: Slot) -> MemberStatus:
        seen = observations.get(roster.worker_id(slot))
        if slot.wanted and is_ready(roster, slot, observations, now):
            state, reason = "ready", None
            if seen and seen.unhealthy:
                reason = PoolReason(PoolWhy.NOT_LIVE, seen.unhealthy)
        else:
            state, reason = _state_of_unready(roster, slot, seen, may_start=may_start)
        if reason and state == "pending" and slot.node_left_at is None:
            reason = waits.get(slot.index, reason)
            if problem:
                reason = PoolReason(PoolWhy.CANNOT_START, problem)
            if slot.phase is SlotPhase.VACANT and closed:
                reason = reason.extended(f" ({closed})")
        if reason and state in ("pending", "starting") and slot.earlier_failure:
            reason = reasons.after_failure(reason, slot.earlier_failure)
        is_current = (slot.revision == target and not slot.restart) or not slot.generation
        cause = why_leaving(slot, hosts, target)
        if not cause and (slot.is_held or slot.warned_at):
            cause = why_replaced(slot, target)
        reason = reasons.joined(cause and _planned_stop(roster, slot, seen, cause, now), reason)
        restart = slot.last_restart or slot.last_failure
        return MemberStatus(
            index=slot.index,
            name=roster.name_of(slot),
            node=slot.node_name,
            state=state,
            generation=slot.generation,
            address=slot.address,
            ports=slot.ports,
            busy=bool(seen and seen.busy),
            current=is_current,
            reason=reason.text if reason else None,
            reason_kind=reason.kind if reason else None,
            restarts=slot.restarts,
            last_failure=slot.last_failure.text if slot.last_failure else None,
            last_failure_kind=slot.last_failure.kind if slot.last_failure else None,
            last_restart=restart.text if restart else None,
            last_restart_kind=restart.kind if restart else None,
            restarted_at=slot.restarted_at,
            next_start=slot.not_before if slot.failure and slot.not_before > now else None,
            data_left_on=slot.moved_from if slot.has_data else None,
        )

    pairs = [(slot, member_status(slot)) for slot in roster.slots if slot.is_in_use]
    members, size = [member for _, member in pairs], len(wanted)
    if policy := roster.pool.scale:  # More than there is room for are a wish, and not a need.
        unplaced = sum(lacks_room(slot, now) for slot, member in pairs if member.state == "pending")
        size = max(size - unplaced, min(size, policy.min))
    needed = max(1, roster.pool.quorum or size)
    if roster.is_active and roster.pool.per_node and not members:
        problem = problem or reasons.no_node_for_pool(closed)
    is_update = any(slot.generation and slot.revision != target for slot in wanted)
    halts = (
        _why_halting(roster, slot, member, now)
        for slot, member in pairs
        if slot.on_trial or (is_update and slot.wanted and member.current and _is_failing(slot))
    )
    return PoolStatus(
        name=roster.pool.name,
        up=roster.is_active,
        ready=sum(member.state == "ready" for member in members) >= needed,
        needed=needed,
        updating=any(slot.on_trial or not member.current for slot, member in pairs if slot.wanted),
        halted=next(filter(None, halts), None),
        rolled_back=roster.rollback.trouble if roster.rollback else None,
        members=members,
        peers=roster.peers(),
        restarts=sum(slot.restarts for slot in roster.slots),
        problem=problem,
    )


def _is_failing(slot: Slot) -> bool:
    return bool(slot.failures and (slot.failure or slot.earlier_failure))


def _why_halting(roster: Roster, slot: Slot, member: MemberStatus, now: float) -> str | None:
    """The trouble by which an updated member halts the update, if it does."""
    live = roster.spec_of(slot).live
    is_hung = live and slot.unhealthy_since and now - slot.unhealthy_since >= live.grace
    is_late = is_hung or now - slot.since > roster.pool.timeout
    if not (slot.failures or (member.current and is_late)):
        return None
    trouble = slot.failure or slot.earlier_failure or member.reason
    return reasons.halted_by(member.name, trouble, has_failed=slot.failures > 0)


def _planned_stop(
    roster: Roster, slot: Slot, seen: Observation | None, cause: PoolReason, now: float
) -> PoolReason | None:
    if (
        slot.phase is SlotPhase.VACANT
        or not roster.is_active
        or (seen and seen.stage is Stage.ENDED)
    ):
        return None
    if slot.is_held:
        return reasons.held_for_quorum(cause)
    if slot.phase is SlotPhase.ACTIVE and slot.warned_at is not None and seen and seen.busy:
        return reasons.finishing(cause, slot.warned_at + roster.pool.drain - now)
    return cause


def _state_of_unready(
    roster: Roster, slot: Slot, seen: Observation | None, *, may_start: bool
) -> tuple[str, PoolReason | None]:
    if slot.phase is SlotPhase.STOPPING:
        return "stopping", slot.fault or reasons.STOPPING
    if not slot.wanted:
        return "stopping", None
    if slot.phase is SlotPhase.VACANT:
        if slot.node_left_at is not None:
            return "pending", reasons.data_node(slot.node_name)
        if slot.drained_at is not None:
            return "pending", reasons.AWAITS_TURN
        if slot.failure:
            return "failed", slot.failure
        return "pending", reasons.no_node(is_one_per_node=roster.pool.member.is_one_per_node)
    match seen:
        case Observation(stage=Stage.ENDED):
            return "failed", why_ended(seen)
        case Observation(stage=Stage.RUNNING, note=note):
            return "starting", PoolReason(PoolWhy.NOT_READY, note) if note else reasons.JUST_BEGUN
        case Observation(stage=Stage.WAITING):
            return "pending", reasons.PLACED if may_start else reasons.OTHER_MEMBERS
        case Observation(lacks_room=True) if slot.has_data:
            return "pending", reasons.room_on_data_node(slot.node_name)
        case Observation(note=str(note)) if note:
            return "pending", PoolReason(PoolWhy.ROOM if seen.lacks_room else PoolWhy.NODE, note)
    return "pending", reasons.BEING_PLACED
