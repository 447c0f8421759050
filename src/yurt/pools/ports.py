"""Keeps a pool's ports apart from those of other pools."""

import zlib
from collections.abc import Iterator

from yurt.base.errors import YurtError
from yurt.engines import ports
from yurt.engines.members import Members
from yurt.engines.pool_storage import RosterStore
from yurt.engines.ports import POOL_PORTS
from yurt.model.observations import Stage
from yurt.policy.pools.roster import Roster
from yurt.pools.rosters import all_rosters


async def neighbours_of(store: RosterStore, roster: Roster) -> list[Roster]:
    """The other rosters, unless this one has no port to choose or to claim."""
    pool, wanted = roster.pool, roster.wanted
    if not (pool.member.ports and roster.is_active):
        return []
    has_all = sum(slot.ports.keys() >= pool.member.ports.keys() for slot in wanted) >= roster.size
    is_placing = pool.member.fixed_ports and not all(slot.is_running for slot in wanted)
    if has_all and not (pool.per_node or is_placing):
        return []
    return [other async for other in all_rosters(store) if other.id_prefix != roster.id_prefix]


def free_ports(members: Members, roster: Roster, others: list[Roster]) -> Iterator[int]:
    slots = (slot for pool in (roster, *others) for slot in pool.slots)
    taken = {port for slot in slots for port in slot.ports.values()}
    start = zlib.crc32(roster.id_prefix.encode())
    yield from ports.free_ports(
        POOL_PORTS, start, lambda port: port not in taken and members.port_is_free(port)
    )
    raise YurtError(
        f"no port from {POOL_PORTS[0]} to {POOL_PORTS[-1]} is left for {roster.pool.name}"
    )


async def port_holders(members: Members, roster: Roster, others: list[Roster]) -> dict[str, str]:
    """The members of other pools that have one of this pool's fixed ports, by node."""
    fixed, holders = roster.pool.member.fixed_ports, {}
    for other in others:
        if not (rivals := [slot for slot in other.slots if fixed & {*slot.ports.values()}]):
            continue
        # The other pool's roster alone may be out of date.
        observations = await members.observe(other.id_prefix, {})
        for slot in rivals:
            seen = observations.get(other.worker_id(slot))
            if not (seen and seen.node) or seen.stage is Stage.ENDED:
                continue
            # The lower prefix wins if both members wait to be launched.
            if seen.stage is Stage.RUNNING or other.id_prefix < roster.id_prefix:
                holders[seen.node] = other.name_of(slot)
    return holders
