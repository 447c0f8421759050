"""Instant queries, each of which must give exactly one number."""

import asyncio
import json
import math
from collections.abc import Iterable
from typing import Any

from yurt.model.scaling import Reading
from yurt.net.addresses import base_url
from yurt.net.http import HttpClient, NoReply


class Prometheus:
    def __init__(self, address: str | None) -> None:
        self._http = HttpClient("Prometheus", base_url(address), seconds=10) if address else None
        self._at_once = asyncio.Semaphore(20)  # A query's time starts once it is sent.

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()

    async def read(self, queries: Iterable[str]) -> dict[str, Reading]:
        queries = list(queries)
        return dict(zip(queries, await asyncio.gather(*map(self._read, queries)), strict=True))

    async def _read(self, query: str) -> Reading:
        if not self._http:
            return Reading(problem="there is no Prometheus; give --metric-provider-prometheus-addr")
        route = self._http.route.suffix
        try:
            async with self._at_once:
                reply = await self._http.request("GET", "/api/v1/query", params={"query": query})
            return _reading(json.loads(reply.body or "null"))
        except NoReply as why:
            return Reading(problem=f"Prometheus does not answer{route} ({why}); check its address")
        except ValueError:
            return Reading(problem=f"the answer{route} is not Prometheus's; check its address")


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
