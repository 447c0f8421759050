"""Gives each ready member a name in Consul's DNS: NAME.SERVICE.service.consul."""

import os
import time
from typing import Any

from yurt.engines.base import Say
from yurt.policy.roster import Roster
from yurt.pools.status import PoolStatus
from yurt.spec.addresses import base_url

RESYNC_SECONDS = 30  # In case Consul has forgotten.
_META = "yurt-pool"


class Consul:
    """Each member is a node of its own in the catalog, so no agent need run beside it."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._announced: dict[str, tuple[object, float]] = {}
        self._problem: str | None = None

    async def announce(self, roster: Roster, status: PoolStatus) -> None:
        if not roster.consul:
            return
        wanted = {
            f"{roster.token}-{member.index}": {
                "Address": member.address,
                "NodeMeta": {_META: roster.token, "external-node": "true"},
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
        before, at = self._announced.get(roster.token, (None, 0.0))
        if wanted == before and time.monotonic() - at < RESYNC_SECONDS:
            return
        import aiohttp

        try:
            await _synchronise(roster.consul, roster.token, wanted)
        except (aiohttp.ClientError, TimeoutError) as error:
            if (problem := f"cannot update Consul at {roster.consul}: {error}") != self._problem:
                self._say(problem)
            self._problem = problem
        else:
            self._announced[roster.token], self._problem = (wanted, time.monotonic()), None


async def _synchronise(address: str, token: str, wanted: dict[str, dict[str, Any]]) -> None:
    import aiohttp

    base = f"{base_url(address)}/v1/catalog"
    headers = {"X-Consul-Token": secret} if (secret := os.environ.get("CONSUL_HTTP_TOKEN")) else {}
    async with aiohttp.ClientSession(
        headers=headers, raise_for_status=True, timeout=aiohttp.ClientTimeout(5)
    ) as session:
        async with session.get(f"{base}/nodes", params={"node-meta": f"{_META}:{token}"}) as reply:
            known = {node["Node"] for node in await reply.json()}
        for node in known - wanted.keys():
            (await session.put(f"{base}/deregister", json={"Node": node})).release()
        for node, entry in wanted.items():
            (await session.put(f"{base}/register", json={"Node": node, **entry})).release()
