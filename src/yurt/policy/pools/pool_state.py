"""What one pass over a pool is given, and what it decides."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from yurt.model.observations import Host, Observation, Stage
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.model.states import Outcome
from yurt.policy.pools.roster import Roster, Slot, SlotPhase

MIN_READY_SECONDS = 1.0  # A member with no check is ready once it has lived this long.
PLACING_SECONDS = 5.0  # A member that is pending for longer has found no room.


@dataclass(frozen=True, kw_only=True)
class PoolFacts:
    """What has been seen of a pool's nodes and members."""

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
class Actions:
    """What to do once the changed roster is stored."""

    prepare: list[Slot] = field(default_factory=list)
    launch: list[Slot] = field(default_factory=list)
    warn: list[Slot] = field(default_factory=list)  # Make its $YURT_DRAIN_FILE.
    stop: list[Slot] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    # These indices are stopped only if, at that moment, `quorum` of the `witnesses` answer.
    needs_quorum: set[int] = field(default_factory=set)
    witnesses: list[Slot] = field(default_factory=list)
    quorum: int = 0

    @property
    def has_any(self) -> bool:
        return bool(self.prepare or self.launch or self.warn or self.stop or self.remove)

    def __str__(self) -> str:
        verbs = ("prepare", "launch", "warn", "stop")
        acts = [f"{verb} {slot.index}" for verb in verbs for slot in getattr(self, verb)]
        return ", ".join(acts + [f"remove {worker}" for worker in self.remove])


class Pass:
    """One pass over a pool, shared by the parts of the policy."""

    def __init__(self, roster: Roster, facts: PoolFacts) -> None:
        self.roster, self.facts, self.now = roster, facts, facts.now
        self.target = roster.pool.member.revision()
        self.actions = Actions()

    def seen(self, slot: Slot) -> Observation | None:
        return self.facts.observations.get(self.roster.worker_id(slot))

    def is_ready(self, slot: Slot) -> bool:
        return is_ready(self.roster, slot, self.facts.observations, self.now)

    def is_well(self, slot: Slot) -> bool:
        """Whether the member is both ready and live."""
        seen = self.seen(slot)
        return self.is_ready(slot) and not (seen and seen.unhealthy)

    def is_busy(self, slot: Slot) -> bool:
        return bool((seen := self.seen(slot)) and seen.busy)

    def is_drained(self, slot: Slot) -> bool:
        """Whether the member has been warned, and has finished its work or run out of time."""
        if slot.warned_at is None:
            return False
        if slot.phase is SlotPhase.VACANT:
            return slot.failure is None
        seen = self.seen(slot)
        is_idle = not slot.launched or bool(seen and seen.is_warned and not seen.busy)
        return is_idle or self.now - slot.warned_at >= self.roster.pool.drain

    def why_hung(self, slot: Slot) -> PoolReason | None:
        seen, live = self.seen(slot), self.roster.spec_of(slot).live
        if not (seen and seen.stage is Stage.RUNNING):
            return None
        if live and slot.unhealthy_since and self.now - slot.unhealthy_since >= live.grace:
            return reasons.not_live(live.grace, seen.unhealthy)
        # Wait longer after each failure, in case the member is only slow.
        patience = self.roster.pool.timeout * 2 ** min(slot.failures, 4)
        if slot.awaits_ready and not seen.busy and self.now - slot.since > patience:
            return reasons.not_ready(patience, seen.note)
        return None

    @cached_property
    def crowding(self) -> Counter[str | None]:
        """The members on each node. One that a node had no room for counts there too."""
        wanted = self.roster.wanted
        return Counter(node for slot in wanted for node in {slot.node, slot.preferred})

    def report(self, slot: Slot, text: PoolReason | str) -> None:
        self.actions.messages.append(f"{self.roster.name_of(slot)}: {text}")


def is_ready(
    roster: Roster, slot: Slot, observations: Mapping[str, Observation], now: float
) -> bool:
    seen = observations.get(roster.worker_id(slot))
    if slot.phase is not SlotPhase.ACTIVE or not (
        seen and seen.stage is Stage.RUNNING and seen.ready
    ):
        return False
    has_lasted = slot.launched and abs(now - slot.since) >= MIN_READY_SECONDS
    return bool(roster.spec_of(slot).ready) or has_lasted


def lacks_room(slot: Slot, now: float) -> bool:
    """Whether a pending member has found no room. A canary never counts: an update awaits it."""
    is_late = slot.phase is SlotPhase.VACANT or now - slot.since > PLACING_SECONDS
    return is_late and not (slot.is_running or slot.is_canary or slot.drained_at)


def why_ended(seen: Observation) -> PoolReason:
    kinds = {
        Outcome.OOM: PoolWhy.OUT_OF_MEMORY,
        Outcome.LOST: PoolWhy.LOST,
        Outcome.START_FAILED: PoolWhy.CANNOT_START,
    }
    outcome = seen.outcome or Outcome.EXIT
    return PoolReason(kinds.get(outcome, PoolWhy.ENDED), seen.note or str(outcome))
