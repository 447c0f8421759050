"""What an allocation uses right now."""

import asyncio
from typing import Any

from msgspec import Struct

from yurt.base.errors import YurtError
from yurt.net.nomad.api import Api

ANSWER_SECONDS = 5
_ALL_ZERO = (
    "Nomad's statistics are all zero; "
    "set telemetry { publish_allocation_metrics = true } on its clients"
)
PAGE_CACHE = "Nomad counts the page cache in it; upgrade its clients to 1.10.1"


class Stats(Struct, frozen=True):
    mhz: float
    cores: float
    memory: int | None  # Unknown if it cannot be told from the page cache.
    idle_pids: frozenset[str] = frozenset()  # Every process is idle in its first sample.


async def stats_of(api: Api, allocation: dict[str, Any]) -> Stats | str:
    """An allocation's statistics, or why they are not known."""
    try:
        reply = await _ask(api, f"/v1/client/allocation/{allocation['ID']}/stats")
    except (YurtError, TimeoutError) as error:
        cause = str(error) or "timed out"
        return f"no statistics for the allocation {allocation['ID'][:8]} ({cause})"
    # Before 1.11.2, Nomad's own total keeps the last sample of a task that has finished.
    states = allocation.get("TaskStates") or {}
    tasks = [
        task
        for name, task in (reply.get("Tasks") or {"": reply}).items()
        if states.get(name, {}).get("State") != "dead"
    ]
    cpus, memories = ([_part(task, key) for task in tasks] for key in ("CpuStats", "MemoryStats"))
    if not any(memory.get("RSS") or memory.get("Usage") for memory in memories):
        return _ALL_ZERO
    sizes = list(map(_without_cache, memories))
    return Stats(
        mhz=sum(cpu.get("TotalTicks", 0) for cpu in cpus),
        cores=sum(cpu.get("Percent", 0) for cpu in cpus) / 100,
        memory=None if None in sizes else sum(filter(None, sizes)),
        idle_pids=frozenset(
            pid
            for task in tasks
            for pid, usage in (task.get("Pids") or {}).items()
            if not (usage.get("CpuStats") or {}).get("Percent")
        ),
    )


async def busy_cores(api: Api, node: str) -> float | None:
    """How many of a node's cores are busy."""
    try:
        reply = await _ask(api, "/v1/client/stats", node_id=node)
    except (YurtError, TimeoutError):
        return None
    return float(sum(100 - core["Idle"] for core in reply.get("CPU") or ())) / 100


async def _ask(api: Api, path: str, **query: str) -> Any:
    async with asyncio.timeout(ANSWER_SECONDS):
        return await api.send_once("GET", path, **query)


def _part(task: dict[str, Any], key: str) -> dict[str, Any]:
    return (task.get("ResourceUsage") or {}).get(key) or {}


def _without_cache(memory: dict[str, Any]) -> int | None:
    """On cgroup v2, older drivers give no RSS, and no size of the cache either."""
    if memory.get("RSS") or not memory.get("Usage"):
        return int(memory.get("RSS") or 0)
    return max(0, int(memory["Usage"] - memory["Cache"])) if memory.get("Cache") else None
