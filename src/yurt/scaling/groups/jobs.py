"""Plain Nomad jobs, as far as scaling goes: their groups' policies, usage and counts."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from yurt.base.errors import Say
from yurt.base.units import MIB
from yurt.model.scaling import ScalingPolicy
from yurt.net.nomad.api import Api, NomadError, job_path
from yurt.net.nomad.stats import PAGE_CACHE, Stats, busy_cores, stats_of
from yurt.policy.scaling.decide import MemberUse

AT_ONCE = 32  # Leaves connections for the leader's renewals and for the API.
SAMPLED_SECONDS = 10.0  # raw_exec samples every 5 s, and knows a process's CPU the second time.
UNEXPLAINED_CORES = 0.75
_SHORT_PROCESSES = (
    "raw_exec does not count short processes, and its node is busier than that shows; "
    "use the exec or docker driver, or a query"
)
Reader = Callable[[Any], tuple[ScalingPolicy | None, list[str]]]


class Deploying(Exception):
    """Nomad scales no group of a job while any is being deployed."""


class ChangedMeanwhile(Exception):
    """The job has changed since it was read."""


def key_of(job: str, group: str) -> str:
    return f"{job}:{group}"


class JobView(Struct):
    id: str
    version: int
    is_stopped: bool
    groups: dict[str, dict[str, Any]]

    def bounds(self, group: str) -> tuple[int, int, str] | None:
        """The bounds outside which Nomad refuses a count, and their owner."""
        block = self.groups[group].get("Scaling")
        return (block.get("Min") or 0, block["Max"], "the job's scaling block") if block else None


class NomadJobs:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._at_once = asyncio.Semaphore(AT_ONCE)
        #: When each idle process was first seen, by job, allocation and pid.
        self._first_seen: dict[str, dict[str, dict[str, float]]] = {}

    async def job(self, name: str) -> JobView | None:
        if (job := await self._get(name, "")) is None:
            return None
        groups = {group["Name"]: group for group in job["TaskGroups"]}
        return JobView(name, job["JobModifyIndex"], job["Stop"], groups)

    async def deploying(self, name: str) -> set[str]:
        deployment = await self._get(name, "/deployment")
        is_running = deployment and deployment["Status"] == "running"
        return set(deployment["TaskGroups"] or ()) if is_running else set()

    async def samples(self, job: JobView, groups: set[str]) -> dict[str, list[MemberUse | str]]:
        listed = await self._get(job.id, "/allocations") if groups else None
        allocations = {
            allocation["ID"]: allocation
            for allocation in listed or ()
            if allocation["TaskGroup"] in groups
            and allocation["DesiredStatus"] == "run"
            and allocation["ClientStatus"] in ("running", "pending")
        }
        before = self._first_seen.pop(job.id, {})
        if pids := {key: before.get(key, {}) for key in allocations}:
            self._first_seen[job.id] = pids
        measured = await asyncio.gather(
            *(self._sample(job, allocations[key], pids[key]) for key in allocations)
        )
        found: dict[str, list[MemberUse | str]] = {group: [] for group in groups}
        for allocation, sample in zip(allocations.values(), measured, strict=True):
            found[allocation["TaskGroup"]].append(sample)
        return found

    async def _sample(
        self, job: JobView, allocation: dict[str, Any], first_seen: dict[str, float]
    ) -> MemberUse | str:
        if allocation["ClientStatus"] == "pending":
            return "an allocation has yet to start"
        async with self._at_once:
            stats = await stats_of(self._api, allocation)
        if isinstance(stats, str):
            return stats
        tasks = job.groups[allocation["TaskGroup"]]["Tasks"]
        # A task that ran once before the others, or runs after them, has no share in the load.
        lasting = [
            task["Resources"]
            for task in tasks
            if (task.get("Lifecycle") or {"Sidecar": True})["Sidecar"]
        ]
        mhz, cores, megabytes = (
            sum(asked.get(key) or 0 for asked in lasting) for key in ("CPU", "Cores", "MemoryMB")
        )
        used, reserved = (stats.cores, cores) if cores else (stats.mhz, mhz)
        is_raw = any(task.get("Driver") == "raw_exec" for task in tasks)
        is_doubtful = is_raw and await self._may_hide_work(allocation, stats, first_seen)
        memory = PAGE_CACHE if stats.memory is None else stats.memory
        doubt = _SHORT_PROCESSES if is_doubtful else None
        return MemberUse(used, reserved, memory, megabytes * MIB, stats.cores, doubt)

    async def _may_hide_work(
        self, allocation: dict[str, Any], stats: Stats, first_seen: dict[str, float]
    ) -> bool:
        """A loop that only sleeps starts new processes too, but leaves its node idle."""
        now = time.monotonic()
        for pid in first_seen.keys() - stats.idle_pids:
            del first_seen[pid]
        ages = [now - first_seen.setdefault(pid, now) for pid in stats.idle_pids]
        if min(ages, default=SAMPLED_SECONDS) >= SAMPLED_SECONDS:
            return False
        async with self._at_once:
            busy = await busy_cores(self._api, allocation["NodeID"])
        return busy is None or busy - stats.cores > UNEXPLAINED_CORES

    async def scale(self, job: JobView, group: str, count: int, message: str) -> str:
        """Give the evaluation's id. Never overwrite a version of the job that was not seen."""
        body = {
            "Target": {"Group": group},
            "Count": count,
            "Message": message,
            "JobModifyIndex": job.version,
        }
        try:
            reply = await self._api.send_once("POST", f"{job_path(job.id)}/scale", body)
            return str(reply["EvalID"])
        except NomadError as error:
            if "active deployment" in error.text:
                raise Deploying from None
            if "modify index" in error.text.lower():
                raise ChangedMeanwhile from None
            raise

    async def _get(self, job: str, part: str) -> Any:
        async with self._at_once:
            return await self._api.get(job_path(job) + part)


class JobPolicies:
    """The policies that `read` finds in one field of each group: its meta, or its scaling block."""

    def __init__(self, api: Api, jobs: NomadJobs, read: Reader, field: str, say: Say) -> None:
        self._read_field, self._field = read, field
        self.values: dict[str, dict[str, ScalingPolicy]] = {}
        self._api, self._jobs, self._say = api, jobs, say
        self._index = 0
        self._versions: dict[str, int] = {}
        self._problems: set[str] = set()

    async def step(self) -> float:
        """Wait for a change to any job, and follow it."""
        stubs, index = await self._api.get_indexed("/v1/jobs", index=str(self._index), wait="30s")
        alive = {stub["ID"]: stub for stub in stubs if _is_alive(stub)}
        for name in self._versions.keys() - alive.keys():
            del self._versions[name]
            self.values.pop(name, None)
        changed = [
            name
            for name, stub in alive.items()
            if stub["Status"] != "pending" and self._versions.get(name) != stub["JobModifyIndex"]
        ]
        await asyncio.gather(*map(self._read, changed))
        self._index = index
        return 0.1

    async def _read(self, name: str) -> None:
        if (job := await self._jobs.job(name)) is None:
            return
        policies = {}
        for group, definition in job.groups.items():
            policy, problems = self._read_field(definition.get(self._field))
            for problem in {f"{key_of(name, group)}: {text}" for text in problems} - self._problems:
                self._problems.add(problem)
                self._say(problem)
            if policy:
                policies[group] = policy
        self._versions[name] = job.version
        if policies:
            self.values[name] = policies
        else:
            self.values.pop(name, None)


def _is_alive(stub: dict[str, Any]) -> bool:
    if stub["Stop"] or (stub["Type"] == "batch" and stub["ID"].startswith("yurt-")):
        return False
    # A service that has been scaled to zero is called dead, and must still be woken.
    return bool(stub["Status"] != "dead" or stub["Type"] == "service")
