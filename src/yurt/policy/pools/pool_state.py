"""What one pass over a pool is given, and what it decides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from yurt.model.observations import Host, Observation, Stage
from yurt.policy.pools.roster import Phase, Roster, Slot

MIN_READY_SECONDS = 1.0  # A member with no check is ready once it has lived this long.
PLACING_SECONDS = 5.0  # A member that is pending for longer has found no room.


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    hosts: Mapping[str, Host]
    observations: Mapping[str, Observation]  # Made after the roster was read.
    now: float
    largest_memory: int
    new_port: Callable[[], int]
    restarts: bool = True  # Whether a member that has failed or hung is started again.
    may_launch: bool = True  # False while a pool that it needs is not ready.
    # The nodes on which a member of another pool has one of this pool's fixed ports, and its name.
    port_holders: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Steps:
    """To be taken once the changed roster is stored."""

    prepare: list[Slot] = field(default_factory=list)
    launch: list[Slot] = field(default_factory=list)
    warn: list[Slot] = field(default_factory=list)  # Make or remove its $YURT_DRAIN_FILE.
    stop: list[Slot] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


class Pass:
    """Shared by the parts of the policy."""

    def __init__(self, roster: Roster, snapshot: Snapshot) -> None:
        self.roster, self.snapshot, self.now = roster, snapshot, snapshot.now
        self.target = roster.pool.member.revision()
        self.steps = Steps()

    def seen(self, slot: Slot) -> Observation | None:
        return self.snapshot.observations.get(self.roster.worker_id(slot))

    def is_ready(self, slot: Slot) -> bool:
        return is_ready(self.roster, slot, self.snapshot.observations, self.now)

    def is_well(self, slot: Slot) -> bool:
        """Ready, and live too."""
        return self.is_ready(slot) and not ((seen := self.seen(slot)) and seen.unhealthy)

    def is_busy(self, slot: Slot) -> bool:
        return bool((seen := self.seen(slot)) and seen.busy)

    def report(self, slot: Slot, text: str) -> None:
        self.steps.messages.append(f"{self.roster.name_of(slot)}: {text}")


def is_ready(
    roster: Roster, slot: Slot, observations: Mapping[str, Observation], now: float
) -> bool:
    seen = observations.get(roster.worker_id(slot))
    if slot.phase is not Phase.ACTIVE or not (seen and seen.stage is Stage.RUNNING and seen.ready):
        return False
    return bool(roster.spec_of(slot).ready) or (
        slot.launched and abs(now - slot.since) >= MIN_READY_SECONDS
    )


def lacks_room(slot: Slot, now: float) -> bool:
    """For a pending member. A canary is never counted, since an update waits for it."""
    is_late = slot.phase is Phase.VACANT or now - slot.since > PLACING_SECONDS
    return is_late and not (slot.is_running or slot.is_canary)
