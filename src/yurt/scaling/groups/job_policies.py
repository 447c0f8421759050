"""Policies that stand in Nomad's job groups: in their meta, or their `scaling` blocks."""

import asyncio
from collections.abc import Callable
from typing import Any

from yurt.base.errors import Say
from yurt.model.scaling import ScalingPolicy
from yurt.net.nomad.api import Api
from yurt.scaling.groups.jobs import NomadJobs, key_of

Reader = Callable[[Any], tuple[ScalingPolicy | None, list[str]]]


class JobPolicies:
    def __init__(self, api: Api, jobs: NomadJobs, read: Reader, field: str, say: Say) -> None:
        """`read` is given that field of each group."""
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
