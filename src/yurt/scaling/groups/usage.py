"""What a group's allocations have used, on average, since the group was last judged.

Nomad has no counter of CPU time, only the rate over its last second or few. One such sample of
a load that comes in bursts is anywhere between nothing and the peak, so many are taken.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from yurt.base.errors import YurtError
from yurt.base.units import MIB
from yurt.net.nomad.stats import PAGE_CACHE, Stats
from yurt.policy.scaling.decide import MemberUse
from yurt.scaling.groups.jobs import JobView, NomadJobs

SAMPLE_SECONDS = 1.0  # Nomad's default collection_interval.
REQUESTS_PER_SECOND = 100  # More allocations than that are sampled less often.
SAMPLED_SECONDS = 10.0  # raw_exec samples every 5 s, and knows a process's CPU the second time.
UNEXPLAINED_CORES = 0.75
JUST_BEGUN = "an allocation has only just begun to be measured"
_SHORT_PROCESSES = (
    "raw_exec does not count short processes, and its node is busier than that shows; "
    "use the exec or docker driver, or a query"
)
_log = logging.getLogger(__name__)


@dataclass
class _Sums:
    """Each figure multiplied by the seconds for which it held."""

    seconds: float = 0.0
    mhz: float = 0.0
    cores: float = 0.0
    memory: float = 0.0
    has_page_cache: bool = False
    unexplained_cores: float = 0.0


@dataclass
class _Meter:
    """One allocation. A sample stands for the time since the one before it."""

    sums: _Sums = field(default_factory=_Sums)
    sampled_at: float | None = None
    problem: str | None = None  # Why the latest sample could not be had.
    first_seen: dict[str, float] = field(default_factory=dict)  # Of each idle process, by pid.

    def has_new_processes(self, stats: Stats, now: float) -> bool:
        self.first_seen = {pid: self.first_seen.get(pid, now) for pid in stats.idle_pids}
        return any(now - seen < SAMPLED_SECONDS for seen in self.first_seen.values())

    def add(self, stats: Stats, unexplained_cores: float, now: float) -> None:
        seconds = 0.0 if self.sampled_at is None else now - self.sampled_at
        self.sampled_at, self.problem = now, None
        if seconds <= 0:
            return
        sums = self.sums
        sums.seconds += seconds
        sums.mhz += stats.mhz * seconds
        sums.cores += stats.cores * seconds
        sums.memory += (stats.memory or 0) * seconds
        sums.has_page_cache |= stats.memory is None
        sums.unexplained_cores += unexplained_cores * seconds

    def miss(self, problem: str, now: float) -> None:
        self.sampled_at, self.problem = now, problem

    def take(self, tasks: list[dict[str, Any]]) -> MemberUse | str:
        """Give the mean, and begin the next."""
        sums, self.sums = self.sums, _Sums()
        if self.problem or not sums.seconds:
            return self.problem or JUST_BEGUN
        # A task that ran once before the others, or runs after them, has no share in the load.
        lasting = [
            task["Resources"]
            for task in tasks
            if (task.get("Lifecycle") or {"Sidecar": True})["Sidecar"]
        ]
        mhz, cores, megabytes = (
            sum(asked.get(key) or 0 for asked in lasting) for key in ("CPU", "Cores", "MemoryMB")
        )
        is_doubtful = sums.unexplained_cores / sums.seconds > UNEXPLAINED_CORES
        return MemberUse(
            cpu=(sums.cores if cores else sums.mhz) / sums.seconds,
            cpu_reserved=cores or mhz,
            memory=PAGE_CACHE if sums.has_page_cache else sums.memory / sums.seconds,
            memory_reserved=megabytes * MIB,
            cores=sums.cores / sums.seconds,
            cpu_doubt=_SHORT_PROCESSES if is_doubtful else None,
        )


@dataclass
class _Watch:
    job: JobView
    groups: set[str]
    meters: dict[str, _Meter] = field(default_factory=dict)  # By allocation.
    sampling: asyncio.Task[None] | None = None


class GroupUsage:
    """A job is sampled from its first reading on."""

    def __init__(self, jobs: NomadJobs, clock: Callable[[], float] = time.monotonic) -> None:
        self._jobs, self._clock = jobs, clock
        self._watches: dict[str, _Watch] = {}

    async def read(self, job: JobView, groups: set[str]) -> dict[str, list[MemberUse | str]]:
        """For each allocation of the groups, its mean since the last reading, or why none."""
        if not groups:
            self.drop(job.id)
            return {}
        watch = self._watches.setdefault(job.id, _Watch(job, groups))
        watch.job, watch.groups = job, groups
        found: dict[str, list[MemberUse | str]] = {group: [] for group in groups}
        for group, meter in await self._sample(watch):
            found[group].append(meter.take(job.groups[group]["Tasks"]))
        return found

    def keep_only(self, jobs: Collection[str]) -> None:
        for name in self._watches.keys() - jobs:
            self.drop(name)

    def drop(self, name: str) -> None:
        watch = self._watches.pop(name, None)
        if watch and watch.sampling:
            watch.sampling.cancel()

    async def step(self) -> float:
        """Begin a sample of every job. None waits for another, whose node may be silent."""
        for watch in self._watches.values():
            if not watch.sampling or watch.sampling.done():
                watch.sampling = asyncio.create_task(self._sample_quietly(watch))
        requests = sum(1 + len(watch.meters) for watch in self._watches.values())
        # A fixed period could meet the same phase of a periodic load every time.
        return max(SAMPLE_SECONDS, requests / REQUESTS_PER_SECOND) * random.uniform(0.75, 1.25)

    async def _sample_quietly(self, watch: _Watch) -> None:
        try:
            await self._sample(watch)
        except Exception as error:  # The next reading reports it, if it lasts.
            _log.debug("%s could not be sampled: %s", watch.job.id, error)

    async def _sample(self, watch: _Watch) -> list[tuple[str, _Meter]]:
        """Gives the group and the meter of each allocation."""
        job, groups = watch.job, watch.groups
        try:
            listed = await self._jobs.allocations(job.id)
        except YurtError as error:
            for meter in watch.meters.values():  # No later sample may stand for the outage.
                meter.miss(str(error), self._clock())
            raise
        live = {found["ID"]: found for found in listed if found["TaskGroup"] in groups}
        watch.meters = meters = {key: watch.meters.get(key) or _Meter() for key in live}
        await asyncio.gather(*(self._measure(job, live[key], meters[key]) for key in live))
        return [(live[key]["TaskGroup"], meters[key]) for key in live]

    async def _measure(self, job: JobView, allocation: dict[str, Any], meter: _Meter) -> None:
        stats = await self._jobs.stats(allocation)
        if isinstance(stats, str):
            meter.miss(stats, self._clock())
            return
        tasks, unexplained = job.groups[allocation["TaskGroup"]]["Tasks"], 0.0
        is_raw = any(task.get("Driver") == "raw_exec" for task in tasks)
        if is_raw and meter.has_new_processes(stats, self._clock()):
            # A loop that only sleeps starts new processes too, but leaves its node idle.
            busy = await self._jobs.busy_cores(allocation["NodeID"])
            unexplained = math.inf if busy is None else max(0.0, busy - stats.cores)
        meter.add(stats, unexplained, self._clock())
