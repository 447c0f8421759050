"""One task that runs the wrapper. A transport gives it four calls, and the rest builds on those."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Literal, TypedDict

from msgspec import Struct

from yurt.base.errors import YurtError
from yurt.engines.remote.announcement import Announcement
from yurt.engines.remote.protocol import DATA, HOME
from yurt.engines.remote.session import Session
from yurt.model.states import Outcome
from yurt.model.worker import Ending
from yurt.net.failures import Unreachable

EXEC_TRIES = 5
_HANDSHAKE = "echo; read -r _ || exit"


class TaskUnusable(Unreachable):
    """The call ran nothing, and no later call to this task will."""


class Entry(TypedDict):
    Size: int
    ModTime: str  # In ISO 8601.


Listing = dict[str, Entry]


class Status(Struct, frozen=True, kw_only=True):
    """What the cluster last said of a task."""

    node: str | None = None  # Its id, once the task has been placed.
    node_name: str | None = None
    is_pending: bool = False
    is_over: bool = False  # It has ended, or is not there.
    is_lost: bool = False  # It is gone or out of reach, and may yet run on.
    is_stopped: bool = False  # The cluster ends it, and has said why.
    saw_oom: bool = False


class RemoteTask(ABC):
    #: The cluster's kind, for messages.
    system = "the cluster"

    def __init__(self, name: str, changed: asyncio.Event) -> None:
        """`changed` is set when a `refresh` would bring news."""
        self.name, self.changed = name, changed
        self.is_blocked = False  # No node has room for the task.
        self.placed_at: float | None = None  # By the monotonic clock.
        self.has_gzip: bool | None = None
        self.pieces: dict[str, int] = {}  # The sizes of those it holds, the last used last.
        self.jobs_given = 0
        self.is_busy = False  # The latest job may be running.
        self.box = DATA  # The folder of the latest job.
        self.has_result = asyncio.Event()
        self.announced: dict[str, bytes] = {}  # Its files that came with the word of its end.
        self.seen_running = -math.inf  # When a job last had no result, by the monotonic clock.
        self._session: Session | None = None

    # The transport. Each call tries once, and raises Refused or Unreachable.

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `status` up to date, and clear `changed`. Waits out an outage."""

    @abstractmethod
    async def execute(
        self,
        command: list[str],
        stdin: AsyncIterable[bytes],
        received: Callable[[bytes], None],
        *,
        sidecar: str | None = None,
        is_quick: bool = False,
    ) -> tuple[int, str]:
        """Run a command in the task. Gives its status and the end of its output."""

    @abstractmethod
    async def files(self, folder: str | None = None) -> Listing:
        """List a folder by name; by default the latest job's."""

    @abstractmethod
    async def read(self, path: str, start: int, end: int, write: Callable[[bytes], object]) -> None:
        """Pass on that part of a file. A failure may leave out its end."""

    @property
    @abstractmethod
    def status(self) -> Status: ...

    @property
    @abstractmethod
    def sees_node(self) -> bool:
        """Whether it sees its node's files, and so those of other tasks."""

    # What a transport may know better.

    @property
    def folder_name(self) -> str:
        """The name of its top folder, which lies beside those of its node's other tasks."""
        return self.name

    def ending_without_result(self, *, began: bool) -> Ending:
        """The ending of a task that ended, or vanished, before the wrapper could report."""
        return Ending(outcome=Outcome.LOST, detail="its task ended before it had a result")

    def stopped_ending(self, ending: Ending) -> Ending:
        """Amend the ending of a job that was ended because the cluster stopped its task."""
        return ending

    def forbidden(self, call: Literal["execute", "read"]) -> YurtError:
        return YurtError(f"{self.system} does not let you {call} in a task")

    async def was_reached(self) -> bool:
        """Whether a task that is still pending can have been given a job."""
        return True

    async def patiently(self, call: Callable[[], Awaitable[None]]) -> None:
        """Repeat the call for as long as an outage is waited out."""
        await call()

    # Jobs

    def assign(self, name: str | None) -> str | None:
        """Take a job, or with no name a pool member. Return the name of the last job."""
        last = None if self.box == DATA else self.box.removeprefix(f"{HOME}/")
        self.jobs_given = self.jobs_given + 1 if name else 1
        self.box = f"{HOME}/{name}" if name else DATA
        self.is_busy = True
        self.has_result.clear()
        self.announced = {}
        return last

    @property
    def box_path(self) -> str:
        """The latest job's folder, as shell code."""
        return f'"$NOMAD_ALLOC_DIR"/{self.box.removeprefix("alloc/")}'

    @property
    def is_listening(self) -> bool:
        return bool(self._session and self._session.is_open)

    def session(self) -> Session:
        if not (self._session and self._session.is_open):
            self._session = Session(partial(self.execute, ["/bin/sh"]), self._job_ended)
        return self._session

    def close_session(self) -> None:
        if self._session:
            self._session.close()

    def _job_ended(self, announcement: Announcement) -> None:
        if self.box == f"{HOME}/{announcement.job}":
            self.announced = announcement.files
            self.has_result.set()

    async def pause(self, seconds: float) -> None:
        """Wait that long, or until the task changes or the wrapper tells of a result."""
        events = [self.changed] if self.has_result.is_set() else [self.changed, self.has_result]
        waits = [asyncio.create_task(event.wait()) for event in events]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def copy(
        self,
        name: str,
        start: int,
        end: int,
        write: Callable[[bytes], object],
        folder: str | None = None,
    ) -> None:
        """Read part of a file; by default one of the latest job's."""

        def received(data: bytes) -> None:
            nonlocal start
            write(data)
            start += len(data)

        if not folder and name in self.announced:
            write(self.announced[name][start:end])
            return
        while (offset := start) < end:
            try:
                await self.read(f"{folder or self.box}/{name}", offset, end, received)
                return
            except Unreachable:
                if start == offset:  # Otherwise another connection takes over.
                    raise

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
        sidecar: str | None = None,
        is_quick: bool = False,
        on_output: Callable[[], None] = lambda: None,
    ) -> tuple[int, str]:
        """Return a script's status and the end of its output. Raises Refused or Unreachable.

        Nomad's docker driver may look at an exec before Docker has started it. It then reports
        status 0, and closes the input of a command that is yet to run. So a script first says that
        it is there, and does nothing until yurt has answered.
        """
        command = ["/bin/sh", "-c", f"{_HANDSHAKE}\n{script}", "yurt", *arguments]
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
            status, output = await self.execute(
                command, answer(), received, sidecar=sidecar, is_quick=is_quick
            )
            if status or (is_there.is_set() and not is_unsent):
                return status, output
            if is_there.is_set():
                break  # Some of the input is spent.
        raise Unreachable(f"{self.system} ended an exec before its command had its input")

    async def tell(self, script: str, *arguments: str) -> None:
        """Run a short script, which finds the latest job's folder in $box."""
        await self.shell(f"box={self.box_path}; {script}", *arguments, is_quick=True)
