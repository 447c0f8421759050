"""Gives each ready member a name in Consul's DNS: NAME.SERVICE.service.consul."""

import logging
import os
import time
from typing import Any

from yurt.engines.base import Say
from yurt.errors import YurtError
from yurt.policy.roster import Roster
from yurt.pools.status import PoolStatus
from yurt.spec.addresses import base_url

RESYNC_SECONDS = 30  # In case Consul has forgotten.
_META = "yurt-pool"
_log = logging.getLogger(__name__)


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
        try:
            await _synchronise(roster.consul, roster.id_prefix, wanted)
        except YurtError as error:
            if (problem := f"cannot update Consul at {roster.consul}: {error}") != self._problem:
                self._say(problem)
            self._problem = problem
        else:
            self._announced[roster.id_prefix], self._problem = (wanted, time.monotonic()), None


async def _synchronise(address: str, id_prefix: str, wanted: dict[str, dict[str, Any]]) -> None:
    import aiohttp

    from yurt.spec.proxies import route_to

    route = route_to(base := base_url(address))
    # With each request, since aiohttp shows a session's own headers to the proxy.
    headers = {"X-Consul-Token": secret} if (secret := os.environ.get("CONSUL_HTTP_TOKEN")) else {}

    async def call(method: str, name: str, **options: Any) -> Any:
        path = f"/v1/catalog/{name}"
        try:
            async with session.request(
                method, base + path, headers=headers, proxy=route.proxy, **options
            ) as reply:
                _log.debug("%s %s %s: %s", method, path, route, reply.status)
                if reply.ok:
                    return await reply.json() if method == "GET" else None
                cause = f"{reply.status} {reply.reason}"
        except (aiohttp.ClientError, TimeoutError) as error:
            _log.debug("%s %s %s: %s", method, path, route, cause := type(error).__name__)
            if isinstance(error, OSError):  # The text of others may have the proxy's password.
                cause = str(error) or "timed out"
        raise YurtError(f"{cause}{route.suffix}")

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as session:
        nodes = await call("GET", "nodes", params={"node-meta": f"{_META}:{id_prefix}"})
        for node in {each["Node"] for each in nodes} - wanted.keys():
            await call("PUT", "deregister", json={"Node": node})
        for node, entry in wanted.items():
            await call("PUT", "register", json={"Node": node, **entry})
