"""A pool's status. This is also the shape of `pool status --json`."""

from collections.abc import Mapping

from msgspec import Struct

from yurt.policy.reconcile import is_ready
from yurt.policy.roster import Phase, Roster, Slot
from yurt.spec.observations import Observation, Stage


class MemberStatus(Struct, kw_only=True):
    index: int
    name: str
    node: str | None
    state: str  # pending, starting, ready, failed, stopping
    generation: int
    address: str | None
    ports: dict[str, int]
    busy: bool
    current: bool  # Has the latest definition.
    reason: str | None


class PoolStatus(Struct, kw_only=True):
    name: str
    up: bool = False
    ready: bool = False
    needed: int = 0  # How many members must be ready.
    updating: bool = False
    halted: str | None = None  # Why an update goes no further.
    members: list[MemberStatus] = []
    peers: str = ""

    def missing(self) -> list[str]:
        """Why it is not ready, a line for each cause."""
        if not self.up:
            return [f"{self.name} is not up"]
        lines = [
            f"{each.name} is {each.state}: {each.reason}"
            for each in self.members
            if each.state != "ready"
        ]
        return lines or [
            f"{self.name} has {len(self.members)} of the {self.needed} members that it needs"
        ]


def status_of(
    roster: Roster,
    observations: Mapping[str, Observation],
    wait_reasons: Mapping[int, str],
    now: float,
) -> PoolStatus:
    target = roster.pool.member.revision()
    slots = [slot for slot in roster.slots if slot.wanted or slot.phase is not Phase.VACANT]
    members = []
    for slot in slots:
        seen = observations.get(roster.worker_id(slot))
        is_serving = slot.wanted and is_ready(roster, slot, observations, now)
        state, reason = ("ready", None) if is_serving else _state_of_unready(slot, seen)
        if state == "pending":
            reason = wait_reasons.get(slot.index, reason)
        if state in ("pending", "starting") and slot.earlier_failure:
            reason = f"{reason} (before that: {slot.earlier_failure})"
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
                current=slot.revision == target or not slot.generation,
                reason=reason,
            )
        )
    needed = max(1, roster.pool.quorum or sum(slot.wanted for slot in slots))
    halted = (
        f"{member.name} {'has failed' if slot.failures else 'is not ready'}: "
        f"{slot.failure or slot.earlier_failure or member.reason}"
        for slot, member in zip(slots, members, strict=True)
        if slot.on_trial
        and (slot.failures or (slot.revision == target and now - slot.since > roster.pool.timeout))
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
    )


def _state_of_unready(slot: Slot, seen: Observation | None) -> tuple[str, str]:
    if slot.phase is Phase.STOPPING or not slot.wanted:
        return (
            "stopping",
            "it is busy, and may finish" if slot.phase is Phase.ACTIVE else "asked to stop",
        )
    if slot.phase is Phase.VACANT:
        return ("failed", slot.failure) if slot.failure else ("pending", "no node can take it")
    if seen and seen.stage is Stage.ENDED:
        return "failed", seen.note or "ended"
    if seen and seen.stage is Stage.RUNNING:
        return "starting", seen.note or "it has only just begun"
    if seen and seen.stage is Stage.WAITING:
        return "pending", "waits for the other members to be placed"
    return "pending", (seen and seen.note) or "being placed"
