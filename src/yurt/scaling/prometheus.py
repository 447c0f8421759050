"""Instant queries, each of which must give exactly one number."""

import asyncio
import logging
import math
from collections.abc import Iterable
from typing import Any

import aiohttp

from yurt.net.addresses import base_url
from yurt.net.proxies import route_to
from yurt.policy.scaling.signals import Reading

_PATH = "/api/v1/query"
_log = logging.getLogger(__name__)


class Prometheus:
    def __init__(self, address: str | None) -> None:
        self._address = address and base_url(address)
        self._route = route_to(self._address or "")
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10))
        self._at_once = asyncio.Semaphore(20)

    async def close(self) -> None:
        await self._session.close()

    async def read(self, queries: Iterable[str]) -> dict[str, Reading]:
        queries = list(queries)
        return dict(zip(queries, await asyncio.gather(*map(self._read, queries)), strict=True))

    async def _read(self, query: str) -> Reading:
        if not self._address:
            return Reading(problem="there is no Prometheus; give --metric-provider-prometheus-addr")
        url, route = self._address + _PATH, self._route
        try:
            async with (
                self._at_once,
                self._session.get(url, params={"query": query}, proxy=route.proxy) as reply,
            ):
                _log.debug("GET %s %s: %s", _PATH, route, reply.status)
                return _reading(await reply.json(content_type=None))
        except (aiohttp.ClientError, TimeoutError) as error:
            _log.debug("GET %s %s: %s", _PATH, route, cause := type(error).__name__)
            return Reading(
                problem=f"Prometheus does not answer{route.suffix} ({cause}); check its address"
            )
        except ValueError:
            return Reading(
                problem=f"the answer{route.suffix} is not Prometheus's; check its address"
            )


def _reading(answer: Any) -> Reading:
    match answer:
        case {"data": {"result": [{"value": [_, text]}]}}:
            return _number(text)
        case {"data": {"resultType": "scalar", "result": [_, text]}}:
            return _number(text)
        case {"data": {"result": []}}:
            return Reading(problem="the query gives no series; if that means 0, add 'or vector(0)'")
        case {"data": {"resultType": "vector", "result": [*series]}}:
            return Reading(
                problem=f"the query gives {len(series)} series; combine them, as with sum()"
            )
        case {"error": str(error)}:
            return Reading(problem=f"Prometheus refuses the query: {error[:200]}")
    return Reading(problem="the query gives no instant vector")


def _number(text: str) -> Reading:
    value = float(text)
    return Reading(value) if math.isfinite(value) else Reading(problem=f"the query gives {text}")
