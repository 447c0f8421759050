"""On which node a member's next generation starts."""

from yurt.model.observations import Host
from yurt.model.reasons import members as reasons
from yurt.policy.pools.membership import assign_node
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Phase, Slot

FULL_NODE_SECONDS = 15.0  # How long a member with no data waits for the node that yurt chose.


def find_node(this: Pass, slot: Slot) -> bool:
    """Choose a node, the one with the member's data if possible. Give False if it must wait."""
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
    # Take the node after its last, so that it tries them all.
    last = list(free).index(slot.node) if slot.node in free else -1
    assign_node(slot, list(free.values())[(last + 1) % len(free)])
    return True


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
        taken.update(other.node for other in others if other.phase is not Phase.VACANT)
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
