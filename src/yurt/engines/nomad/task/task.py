"""One Nomad job with one task, as seen through the API."""

import asyncio
import logging
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any, Literal

from yurt.base.errors import YurtError
from yurt.config.keys.nomad_keys import TASK
from yurt.engines.nomad.task import evidence, registry
from yurt.engines.nomad.task.evidence import Allocation
from yurt.engines.remote.protocol import DATA
from yurt.engines.remote.task import Listing, RemoteTask, Status, TaskUnusable
from yurt.model.starting import StartFailed
from yurt.model.worker import Ending
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import Api, NomadError
from yurt.net.nomad.nodes import NodeAgents

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5
_TAIL_BYTES = 1024
_LARGE_READ = 16 * 2**20


class Task(RemoteTask):
    system = "Nomad"

    def __init__(
        self, api: Api, job_id: str, changed: asyncio.Event, agents: NodeAgents | None = None
    ) -> None:
        super().__init__(job_id, changed)
        self.api, self._agents = api, agents
        self.allocation: Allocation | None = None
        self.exists = True
        self.driver = ""
        self._was_refused = False
        self._may_have_secrets = True  # False only if this process registered it with none.

    @property
    def status(self) -> Status:
        return evidence.status_of(self.allocation)

    @property
    def sees_node(self) -> bool:
        return self.driver == "raw_exec"

    @property
    def folder_name(self) -> str:
        return self.allocation["ID"] if self.allocation else ""

    async def register(self, job: dict[str, Any], secrets: dict[str, str]) -> None:
        """Submit the Nomad job, unless it exists."""
        self.driver = job["TaskGroups"][0]["Tasks"][0]["Driver"]
        self._may_have_secrets = bool(secrets)
        if secrets:
            await registry.store_secrets(self.api, self.name, secrets)
        log.debug("submitting the Nomad job %s, for the driver %s", self.name, self.driver)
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
            self._was_refused = "already exists" not in error.text
            if error.status == 403:
                raise YurtError(
                    f"the Nomad token lacks submit-job in '{self.api.namespace}'"
                ) from None
            if self._was_refused:
                raise StartFailed(f"Nomad refused the job: {error.text}") from None

    async def refresh(self) -> None:
        """Follow the job's first allocation, and never one that Nomad made to replace it."""
        self.changed.clear()
        allocations = await self.api.get(f"/v1/job/{self.name}/allocations") or []
        if self.allocation:
            allocations = [found for found in allocations if found["ID"] == self.allocation["ID"]]
            self.exists = bool(allocations)
        self.allocation = min(allocations, key=itemgetter("CreateIndex"), default=None)

    async def execute(
        self,
        command: list[str],
        stdin: AsyncIterable[bytes],
        received: Callable[[bytes], None],
        *,
        sidecar: str | None = None,
        is_quick: bool = False,
    ) -> tuple[int, str]:
        task, has_started = sidecar or TASK, not self.status.is_pending
        try:
            return await self.api.exec(self._id, task, command, stdin, received, is_quick=is_quick)
        except Unreachable as error:
            # A client that reads a task's state just as the task starts writes the old state back
            # (allocRunner.AllocState). It has told the servers of the start, but refuses each exec.
            if has_started and "not started yet" in str(error):
                raise TaskUnusable("Nomad's client has lost track of its task's start") from None
            raise

    @contextmanager
    def _file_api(self) -> Iterator[Api]:
        """The node's own agent, if that has been reached, or else the server."""
        agents, node = self._agents, self.status.node
        if not (agents and node and (agent := agents.reached(node))):
            yield self.api
            return
        try:
            yield agent
        except Unreachable:
            agents.give_up(node)  # The next try goes through the server.
            raise

    async def files(self, folder: str | None = None) -> Listing:
        url = f"/v1/client/fs/ls/{self._id}"
        with self._file_api() as api:
            listing = await api.send_once("GET", url, path=folder or self.box)
        return {entry["Name"]: entry for entry in listing}

    async def read(self, path: str, start: int, end: int, write: Callable[[bytes], object]) -> None:
        if self._agents and self.status.node and end - start > _LARGE_READ:
            await self._agents.try_to_reach(self.status.node)
        query, pending = {"path": path, "offset": str(start), "limit": str(end - start)}, b""

        def hold_back_tail(chunk: bytes) -> None:
            """Nomad reports a failure in the body of a 200, which must not be taken for data."""
            nonlocal start, pending
            pending += chunk
            if len(pending) > 4 * _TAIL_BYTES:
                write(pending[:-_TAIL_BYTES])
                start, pending = start + len(pending) - _TAIL_BYTES, pending[-_TAIL_BYTES:]

        with self._file_api() as api:
            await api.download(f"/v1/client/fs/readat/{self._id}", hold_back_tail, **query)
        if start + len(pending) != end:
            raise Unreachable(f"reading {path} from a task failed: {pending[-200:]!r}")
        write(pending)

    def ending_without_result(self, *, began: bool) -> Ending:
        return evidence.ending_without_result(self.allocation, began=began)

    def stopped_ending(self, ending: Ending) -> Ending:
        return evidence.stopped_ending(self.allocation, ending)

    def forbidden(self, call: Literal["execute", "read"]) -> YurtError:
        if call == "read":
            return YurtError("the Nomad token lacks the capability read-fs")
        needed = "alloc-exec"
        if self.driver in ("", "raw_exec"):
            needed += " (and for raw_exec, alloc-node-exec)"
        return YurtError(
            f"Nomad forbids exec, by which a job gets its command and files: the token needs "
            f"{needed} in '{self.api.namespace}', and {self.status.node_name or 'the node'} "
            "must not set disable_remote_exec"
        )

    async def was_reached(self) -> bool:
        """A task can be given a job before the servers know that it runs."""
        try:
            return "shells" in await self.files(DATA)
        except NomadError as error:
            # A server that has just started also answers 404, for a node that has yet to reconnect.
            if re.search("no such file|unknown alloc", error.text, re.IGNORECASE):
                return False
            raise

    async def patiently(self, call: Callable[[], Awaitable[None]]) -> None:
        await self.api.patiently(call)

    async def purge(self, *, is_room_wanted: bool = False) -> None:
        if self._may_have_secrets:
            await registry.delete_secrets(self.api, self.name)
        if self._was_refused:
            return
        if is_room_wanted and self.allocation:
            # A client tells at once of a task that has stopped, but late of one that was purged.
            with suppress(NomadError):
                await deregister(self.api, self.name)
            await asyncio.sleep(REPORT_SECONDS)
        await purge(self.api, self.name)

    @property
    def _id(self) -> str:
        if not self.allocation:  # A refresh may find it gone between two calls.
            raise Unreachable("its Nomad job was removed")
        return str(self.allocation["ID"])


async def deregister(api: Api, job_id: str, **query: str) -> None:
    try:
        await api.send("DELETE", f"/v1/job/{job_id}", **query)
    except NomadError:
        # Nomad accepts a job that is gone, but refuses one that another yurt purges meanwhile.
        if await api.get(f"/v1/job/{job_id}"):
            raise


async def purge(api: Api, job_id: str) -> None:
    log.debug("purging the Nomad job %s", job_id)
    await deregister(api, job_id, purge="true")


async def job_ids(api: Api, id_prefix: str) -> list[str]:
    return [job["ID"] for job in await api.get("/v1/jobs", prefix=f"{id_prefix}-")]


async def purge_all(api: Api, id_prefix: str, keep: Collection[str] = ()) -> int:
    """Remove the jobs of one run or pool, and count them."""
    await registry.delete_all_secrets(api, id_prefix, keep)
    unwanted = [job_id for job_id in await job_ids(api, id_prefix) if job_id not in keep]
    await asyncio.gather(*(purge(api, job_id) for job_id in unwanted))
    return len(unwanted)
