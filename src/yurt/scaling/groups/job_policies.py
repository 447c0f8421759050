"""Follows the policies that are written in jobs: in a group's meta, or in its scaling block."""

import asyncio
from typing import Any

from yurt.net.nomad.api import Api
from yurt.scaling.groups.jobs import NomadJobs
from yurt.scaling.groups.scaling_blocks import policy_from_block
from yurt.scaling.groups.sherpa_policies import misplaced_meta, policy_from_meta
from yurt.scaling.groups.written import Written

_META_IS_OFF = Written(
    None,
    [
        "its sherpa_* meta is not read; start the server with "
        "--policy-engine-nomad-meta-enabled, or remove the meta"
    ],
)


class JobPolicies:
    def __init__(self, api: Api, jobs: NomadJobs, *, reads_meta: bool, reads_blocks: bool) -> None:
        self.values: dict[str, dict[str, Written]] = {}  # By job and group.
        self._api, self._jobs = api, jobs
        self._reads_meta, self._reads_blocks = reads_meta, reads_blocks
        self._index = 0
        self._versions: dict[str, int] = {}

    async def follow(self) -> None:
        """Wait a little for a change to any job, and read those that have changed."""
        stubs, index = await self._api.get_indexed("/v1/jobs", index=str(self._index))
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

    async def _read(self, name: str) -> None:
        if (job := await self._jobs.job(name)) is None:
            return
        found = {group: self._written(job.groups[group], job.meta) for group in job.groups}
        self._versions[name] = job.version
        if policies := {group: written for group, written in found.items() if written}:
            self.values[name] = policies
        else:
            self.values.pop(name, None)

    def _written(self, group: dict[str, Any], job_meta: dict[str, str]) -> Written | None:
        in_meta = policy_from_meta(group.get("Meta"))
        if in_meta and self._reads_meta:
            return in_meta
        if self._reads_blocks and (in_block := policy_from_block(group.get("Scaling"))):
            return in_block
        if self._reads_meta:
            return misplaced_meta(job_meta, group)
        if in_meta and (in_meta.policy is None or in_meta.policy.enabled):
            return _META_IS_OFF
        return None


def _is_alive(stub: dict[str, Any]) -> bool:
    if stub["Stop"] or (stub["Type"] == "batch" and stub["ID"].startswith("yurt-")):
        return False
    # A service that has been scaled to zero is called dead, and must still be woken.
    return bool(stub["Status"] != "dead" or stub["Type"] == "service")
