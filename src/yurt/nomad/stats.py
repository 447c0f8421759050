"""What an allocation uses right now."""

import asyncio

from msgspec import Struct

from yurt.errors import YurtError
from yurt.nomad.api import Api

ANSWER_SECONDS = 5
_ALL_ZERO = (
    "Nomad's statistics are all zero; "
    "set telemetry { publish_allocation_metrics = true } on its clients"
)


class Stats(Struct, frozen=True):
    mhz: float
    cores: float
    memory: int


async def stats_of(api: Api, allocation: str) -> Stats | str:
    """Or why that is not known."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reply = await api.send_once("GET", f"/v1/client/allocation/{allocation}/stats")
    except (YurtError, TimeoutError) as error:
        return f"no statistics for the allocation {allocation[:8]} ({str(error) or 'timed out'})"
    usage = reply["ResourceUsage"] or {}
    cpu, memory = usage.get("CpuStats") or {}, usage.get("MemoryStats") or {}
    # On cgroup v2 some drivers give no RSS.
    if not (size := memory.get("RSS") or memory.get("Usage")):
        return _ALL_ZERO
    return Stats(cpu.get("TotalTicks", 0), cpu.get("Percent", 0) / 100, size)
