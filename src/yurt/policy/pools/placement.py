"""On which node a member's next generation starts."""

from yurt.base.units import format_duration
from yurt.model.observations import Host
from yurt.policy.pools.membership import assign_node
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Phase, Slot

FULL_NODE_SECONDS = 15.0  # How long a member with no data waits for the node that yurt chose.


def find_node(this: Pass, slot: Slot) -> bool:
    """A member stays with its data while it can. False if it has to wait."""
    pool, free = this.roster.pool, _free_hosts(this, slot)
    must_move, slot.must_move = slot.must_move, False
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
        return True
    # The one after its last, so that it tries each in turn.
    last = list(free).index(slot.node) if slot.node in free else -1
    assign_node(slot, list(free.values())[(last + 1) % len(free)])
    return True


def is_misplaced(this: Pass, slot: Slot) -> bool:
    """For a member that is yet to be launched."""
    if slot.node in this.snapshot.port_holders:
        return True
    seen = this.seen(slot)
    if not (seen and seen.lacks_room and slot.node) or slot.has_data or this.roster.pool.per_node:
        return False
    return this.now - slot.since > FULL_NODE_SECONDS and len(_free_hosts(this, slot)) > 1


def _free_hosts(this: Pass, slot: Slot) -> dict[str, Host]:
    taken: set[str | None] = set(this.snapshot.port_holders)
    # Nomad would let two members have one port on a node with two addresses.
    if this.roster.pool.member.is_one_per_node:
        others = (each for each in this.roster.slots if each is not slot)
        taken.update(each.node for each in others if each.phase is not Phase.VACANT)
    hosts = this.snapshot.hosts.values()
    return {host.id: host for host in hosts if host.accepts and host.id not in taken}


def _waits_for_node(this: Pass, slot: Slot) -> bool:
    pool, home = this.roster.pool, this.snapshot.hosts.get(slot.node or "")
    if not (pool.hold and slot.has_data) or (home and not home.suits):
        return False
    if slot.node_left_at is None:
        slot.node_left_at, hold = this.now, format_duration(pool.hold)
        this.report(slot, f"waits up to {hold} for {slot.node_name}, which has its data")
    return this.now - slot.node_left_at < pool.hold
