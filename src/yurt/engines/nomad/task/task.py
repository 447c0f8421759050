"""One Nomad job with one task, as seen through the API."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection
from contextlib import suppress
from operator import itemgetter
from typing import Any

from yurt.base.errors import YurtError
from yurt.config.keys.nomad_keys import TASK
from yurt.engines.nomad.task import registry
from yurt.engines.nomad.task.evidence import Allocation
from yurt.engines.nomad.task.session import Session
from yurt.model.starting import StartFailed
from yurt.net.nomad.api import Api, NomadError, Unreachable

log = logging.getLogger(__name__)

DATA = "alloc/data"
HOME = f"{DATA}/yurt"
REPORT_SECONDS = 0.5
EXEC_TRIES = 5
_HANDSHAKE = "echo; read -r _ || exit"

Listing = dict[str, dict[str, Any]]  # A folder's entries by name, as Nomad describes them.


class Task:
    def __init__(self, api: Api, job_id: str, changed: asyncio.Event) -> None:
        self.api = api
        self.job_id = job_id
        self.changed = changed
        self.allocation: Allocation | None = None
        self.exists = True
        self.driver = ""
        self.is_blocked = False  # No node has room for the task.
        self.placed_at: float | None = None  # By the monotonic clock.
        self.has_gzip: bool | None = None
        self.packs: set[str] = set()
        self.jobs_given = 0
        self.is_busy = False  # The latest job may be running.
        self.box = DATA  # The folder of the latest job.
        self.has_result = asyncio.Event()
        self._was_refused = False
        self._may_have_secrets = True  # False only if this process registered it with none.
        self._session: Session | None = None

    def assign(self, name: str | None) -> list[str]:
        """Take a job, or with no name a pool member. Return the paths that the last job left."""
        last, unwanted = self.box.removeprefix(f"{HOME}/"), []
        if self.box != DATA:
            unwanted = [last] if last in self.packs else [last, f"packs/{last}"]
        self.jobs_given = self.jobs_given + 1 if name else 1
        self.box = f"{HOME}/{name}" if name else DATA
        self.is_busy = True
        self.has_result.clear()
        return unwanted

    @property
    def box_path(self) -> str:
        """The latest job's folder, as shell code."""
        return f'"$NOMAD_ALLOC_DIR"/{self.box.removeprefix("alloc/")}'

    @property
    def is_listening(self) -> bool:
        return bool(self._session and self._session.is_open)

    def session(self) -> Session:
        if not (self._session and self._session.is_open):
            self._session = Session(self.api, self._id, self._job_ended)
        return self._session

    def close_session(self) -> None:
        if self._session:
            self._session.close()

    def _job_ended(self, name: str) -> None:
        if self.box == f"{HOME}/{name}":
            self.has_result.set()

    async def register(self, job: dict[str, Any], secrets: dict[str, str]) -> None:
        """Submit the Nomad job, unless it exists."""
        self.driver = job["TaskGroups"][0]["Tasks"][0]["Driver"]
        self._may_have_secrets = bool(secrets)
        if secrets:
            await registry.store_secrets(self.api, self.job_id, secrets)
        log.debug("submitting the Nomad job %s, for the driver %s", self.job_id, self.driver)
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
        allocations = await self.api.get(f"/v1/job/{self.job_id}/allocations") or []
        if self.allocation:
            allocations = [found for found in allocations if found["ID"] == self.allocation["ID"]]
            self.exists = bool(allocations)
        self.allocation = min(allocations, key=itemgetter("CreateIndex"), default=None)

    async def pause(self, seconds: float) -> None:
        """Wait that long, or until the Nomad job changes or the wrapper tells of a result."""
        events = [self.changed] if self.has_result.is_set() else [self.changed, self.has_result]
        waits = [asyncio.create_task(event.wait()) for event in events]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def files(self, folder: str | None = None) -> Listing:
        """List a folder by name; by default the latest job's."""
        url = f"/v1/client/fs/ls/{self._id}"
        listing = await self.api.send_once("GET", url, path=folder or self.box)
        return {entry["Name"]: entry for entry in listing}

    async def copy(
        self,
        name: str,
        start: int,
        end: int,
        write: Callable[[bytes], object],
        folder: str | None = None,
    ) -> None:
        """Read part of a file; by default one of the latest job's."""
        url, path = f"/v1/client/fs/readat/{self._id}", f"{folder or self.box}/{name}"
        pending = b""

        def hold_back_tail(chunk: bytes) -> None:
            """Nomad reports a failure in the body of a 200, which must not be taken for data."""
            nonlocal start, pending
            pending += chunk
            if len(pending) > 4096:
                write(pending[:-1024])
                start, pending = start + len(pending) - 1024, pending[-1024:]

        while start < end:
            offset, pending = start, b""
            query = {"path": path, "offset": str(offset), "limit": str(end - offset)}
            try:
                await self.api.download(url, hold_back_tail, **query)
            except Unreachable:
                if start == offset:
                    raise
                continue  # Another connection takes over where this one broke.
            if start + len(pending) != end:
                raise Unreachable(f"reading {name} from a task failed: {pending[-200:]!r}")
            write(pending)
            return

    async def text(self, name: str, files: Listing, folder: str | None = None) -> str:
        """The start of a file in that listing. A file that is not listed counts as empty."""
        data, size = bytearray(), files[name]["Size"] if name in files else 0
        await self.copy(name, 0, min(size, 65536), data.extend, folder)
        return data.decode(errors="replace")

    async def shell(
        self,
        script: str,
        *arguments: str,
        stdin: AsyncIterable[bytes] | None = None,
        task: str = TASK,
        is_quick: bool = False,
        on_output: Callable[[], None] = lambda: None,
    ) -> tuple[int, str]:
        """Return a script's status and the end of its output. Raises NomadError or Unreachable.

        Nomad's docker driver may look at an exec before Docker has started it. It then reports
        status 0, and closes the input of a command that is yet to run. So a script first says that
        it is there, and does nothing until yurt has answered.
        """
        command = ["/bin/sh", "-c", f"{_HANDSHAKE}\n{script}", "yurt", *arguments]
        allocation = self._id  # A refresh may find it gone between two tries.
        is_there, is_unsent = asyncio.Event(), stdin is not None

        def received(_: bytes) -> None:
            is_there.set()
            on_output()

        async def answer() -> AsyncIterator[bytes]:
            nonlocal is_unsent
            await is_there.wait()
            yield b"\n"
            if stdin:
                async for chunk in stdin:
                    yield chunk
            is_unsent = False

        for _ in range(EXEC_TRIES):
            status, output = await self.api.exec(
                allocation, task, command, answer(), received, is_quick=is_quick
            )
            if status or (is_there.is_set() and not is_unsent):
                return status, output
            if is_there.is_set():
                break  # Some of the input is spent.
        raise Unreachable("Nomad ended an exec before its command had its input")

    async def tell(self, script: str, *arguments: str) -> None:
        """Run a short script, which finds the latest job's folder in $box."""
        await self.shell(f"box={self.box_path}; {script}", *arguments, is_quick=True)

    async def purge(self, *, is_room_wanted: bool = False) -> None:
        if self._may_have_secrets:
            await registry.delete_secrets(self.api, self.job_id)
        if self._was_refused:
            return
        if is_room_wanted and self.allocation:
            # A client tells at once of a task that has stopped, but late of one that was purged.
            with suppress(NomadError):
                await deregister(self.api, self.job_id)
            await asyncio.sleep(REPORT_SECONDS)
        await purge(self.api, self.job_id)

    @property
    def _id(self) -> str:
        assert self.allocation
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
