"""Gives each ready member a name in Consul's DNS: NAME.SERVICE.service.consul."""

import time
from contextlib import aclosing

from yurt.base.errors import Say, YurtError
from yurt.policy.pools.roster import Roster
from yurt.pools.status import PoolStatus

RESYNC_SECONDS = 30  # Announce again this often, in case Consul has forgotten.
_META = "yurt-pool"


class Consul:
    """Each member is a node of its own in the catalog, so no agent need run beside it."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._announced: dict[str, tuple[object, float]] = {}
        self.problem: str | None = None  # Why the latest try failed.

    async def announce(self, roster: Roster, status: PoolStatus) -> None:
        if not roster.consul:
            return
        wanted = {
            f"{roster.id_prefix}-{member.index}": {
                "Address": member.address,
                "NodeMeta": {_META: roster.id_prefix, "external-node": "true"},
                "Service": {
                    "Service": roster.pool.member.service,
                    "Tags": [member.name],
                    "Port": next(iter(member.ports.values()), 0),
                },
            }
            # Members may need each other's names in order to become ready.
            for member in status.members
            if member.address and member.state in ("starting", "ready")
        }
        before, at = self._announced.get(roster.id_prefix, (None, 0.0))
        if wanted == before and time.monotonic() - at < RESYNC_SECONDS:
            return
        from yurt.net.consul import Catalog  # Slow to import.

        try:
            async with aclosing(Catalog(roster.consul)) as catalog:
                await catalog.replace_nodes(f"{_META}:{roster.id_prefix}", wanted)
        except YurtError as error:
            if (problem := f"cannot update Consul at {roster.consul}: {error}") != self.problem:
                self._say(problem)
            self.problem = problem
        else:
            self._announced[roster.id_prefix], self.problem = (wanted, time.monotonic()), None
