"""Plain Nomad jobs, as far as scaling their groups goes."""

import asyncio
from typing import Any

from msgspec import Struct

from yurt.nomad.api import Api, NomadError, job_path
from yurt.nomad.stats import stats_of
from yurt.policy.scaling import Sample
from yurt.spec.units import MIB

AT_ONCE = 32  # Leaves connections for the leader's renewals and for the API.


class Deploying(Exception):
    """Nomad scales no group of a job while any is being deployed."""


class ChangedMeanwhile(Exception):
    pass


class JobView(Struct):
    id: str
    version: int
    is_stopped: bool
    groups: dict[str, dict[str, Any]]


class Groups:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._at_once = asyncio.Semaphore(AT_ONCE)

    async def job(self, name: str) -> JobView | None:
        if (job := await self._get(name, "")) is None:
            return None
        groups = {group["Name"]: group for group in job["TaskGroups"]}
        return JobView(name, job["JobModifyIndex"], job["Stop"], groups)

    async def deploying(self, name: str) -> set[str]:
        deployment = await self._get(name, "/deployment")
        return (
            set(deployment["TaskGroups"] or ())
            if deployment and deployment["Status"] == "running"
            else set()
        )

    async def samples(self, job: JobView, groups: set[str]) -> dict[str, list[Sample | str]]:
        allocations = [
            each
            for each in (await self._get(job.id, "/allocations") or () if groups else ())
            if each["TaskGroup"] in groups
            and each["DesiredStatus"] == "run"
            and each["ClientStatus"] in ("running", "pending")
        ]
        measured = await asyncio.gather(
            *(self._sample(each, job.groups[each["TaskGroup"]]) for each in allocations)
        )
        found: dict[str, list[Sample | str]] = {group: [] for group in groups}
        for allocation, sample in zip(allocations, measured, strict=True):
            found[allocation["TaskGroup"]].append(sample)
        return found

    async def _sample(self, allocation: dict[str, Any], group: dict[str, Any]) -> Sample | str:
        if allocation["ClientStatus"] == "pending":
            return "an allocation has yet to start"
        async with self._at_once:
            stats = await stats_of(self._api, allocation["ID"])
        if isinstance(stats, str):
            return stats
        # A task that ran once before the others, or runs after them, has no share in the load.
        lasting = [
            task["Resources"]
            for task in group["Tasks"]
            if (task.get("Lifecycle") or {"Sidecar": True})["Sidecar"]
        ]
        mhz, cores, megabytes = (
            sum(each.get(key) or 0 for each in lasting) for key in ("CPU", "Cores", "MemoryMB")
        )
        used, reserved = (stats.cores, cores) if cores else (stats.mhz, mhz)
        return Sample(used, reserved, stats.memory, megabytes * MIB)

    async def scale(self, job: JobView, group: str, count: int, message: str) -> str:
        """Gives the evaluation's id. Never overwrites a version of the job that was not seen."""
        body = {
            "Target": {"Group": group},
            "Count": count,
            "Message": message,
            "JobModifyIndex": job.version,
        }
        try:
            return str(
                (await self._api.send_once("POST", f"{job_path(job.id)}/scale", body))["EvalID"]
            )
        except NomadError as error:
            if "active deployment" in error.text:
                raise Deploying from None
            if "modify index" in error.text.lower():
                raise ChangedMeanwhile from None
            raise

    async def _get(self, job: str, part: str) -> Any:
        async with self._at_once:
            return await self._api.get(job_path(job) + part)
