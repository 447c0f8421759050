"""Which indices of a pool should be held, and on which nodes."""

import itertools
import zlib
from collections.abc import Collection, Iterator, Mapping

from yurt.model.observations import Host
from yurt.model.reasons import members as reasons
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Roster, Slot, SlotPhase

FULL_NODE_SECONDS = 15.0  # How long a member with no data waits for the node that yurt chose.


def choose_members(
    roster: Roster, hosts: Mapping[str, Host], busy: Collection[int], now: float
) -> None:
    """Set `wanted` on each slot, adding slots as needed. Nobody is ever renumbered."""
    if not roster.is_active:
        for slot in roster.slots:
            _unwant(slot, now)
    elif roster.pool.per_node:
        _follow_nodes(roster, hosts, now)
    else:
        _keep_count(roster, busy, now)


def _keep_count(roster: Roster, busy: Collection[int], now: float) -> None:
    wanted = roster.wanted
    is_autoscaled = roster.pool.scale and roster.count is None

    def worth(slot: Slot) -> tuple[bool, bool, bool, bool, int]:
        if not is_autoscaled:
            return slot.index in busy, False, False, False, -slot.index
        # Without its canary, a halted update would go on to break the next member.
        return slot.index in busy, slot.is_canary, slot.is_running, bool(slot.failure), -slot.index

    for slot in sorted(wanted, key=worth)[: max(0, len(wanted) - roster.size)]:
        _unwant(slot, now)
    free = (slot for slot in _all_slots(roster) if not slot.wanted)
    for slot in itertools.islice(free, max(0, roster.size - len(wanted))):
        _want(slot)


def _follow_nodes(roster: Roster, hosts: Mapping[str, Host], now: float) -> None:
    served: set[str] = set()
    # If two slots have been on one node, the one that is wanted keeps it.
    for slot in sorted(roster.slots, key=lambda slot: not slot.wanted):
        host = hosts.get(slot.node or "")
        is_there = slot.wanted and slot.phase is not SlotPhase.VACANT
        if host and host.id not in served and (host.accepts or is_there):
            served.add(host.id)
            _want(slot)
        else:
            _unwant(slot, now)

    def is_free(slot: Slot) -> bool:
        has_expired = slot.node is None or now - (slot.unwanted_since or 0.0) >= roster.pool.hold
        return not slot.wanted and slot.phase is SlotPhase.VACANT and has_expired

    newcomers = [host for host in hosts.values() if host.accepts and host.id not in served]
    for host, slot in zip(newcomers, filter(is_free, _all_slots(roster)), strict=False):
        _want(slot)
        assign_node(slot, host)


def assign_node(slot: Slot, host: Host | None) -> None:
    if slot.has_data and slot.node != (host and host.id):
        slot.has_data, slot.moved_from = False, slot.node_name
    if host is None:
        slot.node = slot.node_name = slot.address = None
        return
    slot.node, slot.node_name, slot.address = host.id, host.name, host.address
    if host.name == slot.moved_from:
        slot.moved_from = None
    if host.id not in slot.homes:
        slot.homes = [*slot.homes, host.id]


def _all_slots(roster: Roster) -> Iterator[Slot]:
    """The slots from 0 up, made as they are reached."""
    for index in itertools.count():
        if index == len(roster.slots):
            roster.slots.append(Slot(index=index))
        yield roster.slots[index]


def _want(slot: Slot) -> None:
    if not slot.wanted and slot.phase is not SlotPhase.ACTIVE:
        slot.proven = False  # A member that comes back gets the latest revision.
    slot.wanted, slot.unwanted_since = True, None


def _unwant(slot: Slot, now: float) -> None:
    if slot.wanted:
        slot.wanted, slot.unwanted_since = False, now
        slot.failures, slot.failure, slot.not_before, slot.node_left_at = 0, None, 0.0, None
        slot.on_trial = slot.is_canary = False
        slot.drained_at = None


def assign_indices(
    indices: Mapping[str, int],
    left: Mapping[str, float],
    present: Collection[str],
    now: float,
    hold: float,
) -> tuple[dict[str, int], dict[str, float]]:
    """Each node's index in a plain system job, and when the absent nodes left."""
    left = {node: min(left.get(node, now), now) for node in indices if node not in present}
    left = {node: since for node, since in left.items() if now - since < hold}
    kept = {node: index for node, index in indices.items() if node in present or node in left}
    taken = set(kept.values())
    free = (index for index in itertools.count() if index not in taken)
    newcomers = (node for node in present if node not in kept)
    return kept | dict(zip(newcomers, free, strict=False)), left


def find_node(this: Pass, slot: Slot) -> bool:
    """Choose a node, the one with the member's data if possible. Give False if it must wait."""
    pool, free = this.roster.pool, _free_hosts(this, slot)
    must_move, slot.must_move = slot.must_move, False
    slot.preferred = None
    if slot.node in free and not must_move:
        return True
    if pool.per_node or _waits_for_node(this, slot):
        return False
    if not free:
        if not slot.has_data:
            assign_node(slot, None)
        return False
    if not pool.member.is_one_per_node:
        assign_node(slot, None)  # The engine places it.
        _prefer_emptiest(this, slot, free)
        return True
    # Take the node after its last, so that it tries them all.
    last = list(free).index(slot.node) if slot.node in free else -1
    assign_node(slot, list(free.values())[(last + 1) % len(free)])
    return True


def _prefer_emptiest(this: Pass, slot: Slot, nodes: Collection[str]) -> None:
    roster = this.roster
    if roster.pool.spread and len(nodes) > 1 and roster.size > 1:
        # Break ties differently for each pool, or all would begin on the same node.
        slot.preferred = min(
            nodes,
            key=lambda node: (
                this.crowding[node],
                zlib.crc32(f"{node}{roster.id_prefix}".encode()),
            ),
        )
        this.crowding[slot.preferred] += 1


def is_misplaced(this: Pass, slot: Slot) -> bool:
    """Whether a member that is yet to be launched should try another node."""
    if slot.node in this.facts.port_holders:
        return True
    seen = this.seen(slot)
    if not (seen and seen.lacks_room and slot.node) or slot.has_data or this.roster.pool.per_node:
        return False
    return this.now - slot.since > FULL_NODE_SECONDS and len(_free_hosts(this, slot)) > 1


def _free_hosts(this: Pass, slot: Slot) -> dict[str, Host]:
    taken: set[str | None] = set(this.facts.port_holders)
    # An engine may let two members have one port on a node with two addresses.
    if this.roster.pool.member.is_one_per_node:
        others = (other for other in this.roster.slots if other is not slot)
        taken.update(other.node for other in others if other.phase is not SlotPhase.VACANT)
    hosts = this.facts.hosts.values()
    return {host.id: host for host in hosts if host.accepts and host.id not in taken}


def _waits_for_node(this: Pass, slot: Slot) -> bool:
    pool, home = this.roster.pool, this.facts.hosts.get(slot.node or "")
    if not (pool.hold and slot.has_data) or (home and not home.suits):
        return False
    if slot.node_left_at is None:
        slot.node_left_at = this.now
        this.report(slot, reasons.data_node(slot.node_name, pool.hold))
    return this.now - slot.node_left_at < pool.hold
