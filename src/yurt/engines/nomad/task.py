"""One Nomad job with one task, as seen through the API."""

import asyncio
from collections.abc import AsyncIterable, Callable, Collection
from contextlib import suppress
from typing import Any

from yurt.engines.base import StartFailed
from yurt.engines.nomad.evidence import TASK, Allocation
from yurt.errors import YurtError
from yurt.nomad.api import Api, NomadError, Unreachable

_BOX = "alloc/data"


class Task:
    def __init__(self, api: Api, job_id: str, changed: asyncio.Event) -> None:
        self.api = api
        self.job_id = job_id
        self.changed = changed
        self.allocation: Allocation | None = None
        self.exists = True

    async def register(self, job: dict[str, Any]) -> None:
        """Does nothing if the job exists."""
        body = {"Job": job, "EnforceIndex": True, "JobModifyIndex": 0}
        sending = asyncio.create_task(self.api.send("POST", "/v1/jobs", body))
        try:
            await asyncio.shield(sending)
        except asyncio.CancelledError:
            # Removing the job before it has arrived would leave it there.
            await asyncio.wait([sending], timeout=10)
            sending.cancel()
            raise
        except NomadError as error:
            if error.status == 403:
                raise YurtError(
                    f"the Nomad token lacks submit-job in '{self.api.namespace}'"
                ) from None
            if "already exists" not in error.text:
                raise StartFailed(f"Nomad refused the job: {error.text}") from None

    async def refresh(self) -> None:
        """Follow the job's first allocation, and never one that Nomad made to replace it."""
        self.changed.clear()
        allocations = await self.api.get(f"/v1/job/{self.job_id}/allocations") or []
        if self.allocation:
            allocations = [each for each in allocations if each["ID"] == self.allocation["ID"]]
            self.exists = bool(allocations)
        self.allocation = min(allocations, key=lambda each: each["CreateIndex"], default=None)

    async def pause(self, seconds: float) -> None:
        """Wait that long, or until the job changes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.wait()

    async def files(self) -> dict[str, dict[str, Any]]:
        """The wrapper's files, by name."""
        listing = await self.api.send_once("GET", f"/v1/client/fs/ls/{self._id}", path=_BOX)
        return {entry["Name"]: entry for entry in listing}

    async def copy(self, name: str, start: int, end: int, write: Callable[[bytes], object]) -> None:
        """Read part of one of the wrapper's files."""
        left = end - start
        if left <= 0:
            return
        query = {"path": f"{_BOX}/{name}", "offset": str(start), "limit": str(left)}
        async with self.api.stream("GET", f"/v1/client/fs/readat/{self._id}", **query) as response:
            # Nomad reports a failure in the body of a 200, so the tail is held back until whole.
            pending = b""
            async for chunk in response.content.iter_chunked(1 << 20):
                pending += chunk
                if len(pending) > 4096:
                    write(pending[:-1024])
                    left, pending = left - len(pending) + 1024, pending[-1024:]
            if len(pending) != left:
                raise Unreachable(f"reading {name} from a task failed: {pending[-200:]!r}")
            write(pending)

    async def text(self, name: str, size: int) -> str:
        data = bytearray()
        await self.copy(name, 0, min(size, 65536), data.extend)
        return data.decode(errors="replace")

    async def shell(
        self, script: str, *arguments: str, stdin: AsyncIterable[bytes] | None = None
    ) -> tuple[int, str]:
        return await self.api.exec(
            self._id, TASK, ["/bin/sh", "-c", script, "yurt", *arguments], stdin
        )

    async def purge(self) -> None:
        await purge(self.api, self.job_id)

    @property
    def _id(self) -> str:
        assert self.allocation
        return str(self.allocation["ID"])


async def purge(api: Api, job_id: str) -> None:
    await api.send("DELETE", f"/v1/job/{job_id}", purge="true")


async def purge_all(api: Api, id_prefix: str, keep: Collection[str] = ()) -> int:
    """Remove the jobs of one run or pool, and count them."""
    jobs = await api.get("/v1/jobs", prefix=f"{id_prefix}-")
    unwanted = [job["ID"] for job in jobs if job["ID"] not in keep]
    await asyncio.gather(*(purge(api, job_id) for job_id in unwanted))
    return len(unwanted)
