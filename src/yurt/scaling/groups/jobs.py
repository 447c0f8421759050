"""Plain Nomad jobs, as far as scaling goes: their groups, allocations and counts."""

import asyncio
from typing import Any

from msgspec import Struct

from yurt.net.nomad.api import Api, NomadError, job_path
from yurt.net.nomad.stats import Stats, busy_cores, stats_of

AT_ONCE = 32  # Leaves connections for the leader's renewals and for the API.
SAMPLES_AT_ONCE = 24  # Of those, so that silent nodes cannot keep a job from being read or scaled.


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
    meta: dict[str, str] = {}

    def bounds(self, group: str) -> tuple[int, int, str] | None:
        """The bounds outside which Nomad refuses a count, and their owner."""
        block = self.groups[group].get("Scaling")
        return (block.get("Min") or 0, block["Max"], "the job's scaling block") if block else None


class NomadJobs:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._at_once = asyncio.Semaphore(AT_ONCE)
        self._sampling = asyncio.Semaphore(SAMPLES_AT_ONCE)

    async def job(self, name: str) -> JobView | None:
        if (job := await self._get(name, "")) is None:
            return None
        groups = {group["Name"]: group for group in job["TaskGroups"]}
        return JobView(name, job["JobModifyIndex"], job["Stop"], groups, job.get("Meta") or {})

    async def deploying(self, name: str) -> set[str]:
        deployment = await self._get(name, "/deployment")
        is_running = deployment and deployment["Status"] == "running"
        return set(deployment["TaskGroups"] or ()) if is_running else set()

    async def allocations(self, name: str) -> list[dict[str, Any]]:
        """Those that run, or are about to."""
        return [
            allocation
            for allocation in await self._get(name, "/allocations") or ()
            if allocation["DesiredStatus"] == "run"
            and allocation["ClientStatus"] in ("running", "pending")
        ]

    async def stats(self, allocation: dict[str, Any]) -> Stats | str:
        if allocation["ClientStatus"] == "pending":
            return "an allocation has yet to start"
        async with self._sampling, self._at_once:
            return await stats_of(self._api, allocation)

    async def busy_cores(self, node: str) -> float | None:
        async with self._sampling, self._at_once:
            return await busy_cores(self._api, node)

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
