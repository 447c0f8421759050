"""What keeps ready jobs apart: a matrix's `max_parallel`, and named locks."""

import asyncio
import fcntl
import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack

from yurt.machine.ledger.storage import cleared
from yurt.model.results import Turn
from yurt.model.states import Status
from yurt.scheduler.state import JobState
from yurt.store.database import explained
from yurt.store.runs import LiveRun
from yurt.store.store import Store

POLL_SECONDS = 0.1
HELD_VARIABLE = "YURT_LOCKS"


class Slots:
    """A job has one from when it is ready until its last attempt has ended."""

    def __init__(self) -> None:
        self._taken: dict[str, set[JobState]] = defaultdict(set)
        self._waiting: dict[str, deque[JobState]] = defaultdict(deque)

    def take(self, state: JobState, *, is_running: bool) -> bool:
        """If not now, then `release` will give it."""
        if not (most := state.job.control.max_parallel):
            return True
        if is_free := is_running or len(self._taken[state.job.family]) < most:
            self._taken[state.job.family].add(state)
        else:
            self._waiting[state.job.family].append(state)
        return is_free

    def release(self, state: JobState) -> list[JobState]:
        """Gives the job that has its slot now, if any."""
        if not state.job.control.max_parallel or state not in self._taken[state.job.family]:
            return []
        self._taken[state.job.family].remove(state)
        waiting = self._waiting[state.job.family]
        while waiting:
            if (first := waiting.popleft()).status is Status.PENDING:
                return [first] if self.take(first, is_running=False) else []
        return []


class Locks:
    """Each is a locked file in the state folder, which the kernel frees if yurt dies."""

    def __init__(self, store: Store, run: LiveRun) -> None:
        self._store, self._run, self._folder = store, run, store.folder / "locks"
        self._in_this_run: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_holders: dict[str, str] = {}
        self._held: dict[JobState, ExitStack] = {}
        self._of_outer_jobs = os.environ.get(HELD_VARIABLE, "").split()

    async def acquire(self, state: JobState, waiting: Callable[[str], None]) -> Turn | None:
        """Gives the last lock that it waited for. Call `release` even if this is cancelled."""
        held = self._held[state] = ExitStack()
        turn = None
        with explained(self._folder):
            self._folder.mkdir(exist_ok=True)
        for name in sorted(set(state.job.control.lock)):  # In one order, so that none deadlock.
            before = self._last_holders.get(name)
            await self._in_this_run[name].acquire()
            held.callback(self._in_this_run[name].release)
            held.callback(self._last_holders.update, {name: state.name})
            if (last := self._last_holders.get(name)) != before:
                turn = Turn(f"the lock {name}", last)
            path = self._folder / self._file_of(name)
            with explained(self._folder):
                lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, lock)
                # The next in line holds this, so that a run's next job cannot get ahead of it.
                with open(f"{path}.next", "wb") as line:
                    for each in (line.fileno(), lock):
                        while not _try_lock(each):
                            holder = _holder_of(lock)
                            waiting(f"waits for the lock {name}; {holder} holds it")
                            turn = Turn(f"the lock {name}, which {holder} held")
                            await asyncio.sleep(POLL_SECONDS)
                await self._outlast_dead_holder(lock)
                os.ftruncate(lock, 0)
                os.pwrite(lock, f"{self._run.owner} {state.name} of run {self._run.id}".encode(), 0)
                held.callback(os.ftruncate, lock, 0)
        return turn

    def release(self, state: JobState) -> None:
        if held := self._held.pop(state, None):
            held.close()

    def variable_for(self, state: JobState) -> dict[str, str]:
        """A yurt inside the job would otherwise wait for ever for the same lock."""
        files = [*self._of_outer_jobs, *map(self._file_of, state.job.control.lock)]
        return {HELD_VARIABLE: " ".join(files)}

    def _file_of(self, name: str) -> str:
        file = hashlib.sha256(os.fsencode(name)).hexdigest()[:24]
        while file in self._of_outer_jobs:
            file += "-inner"
        return file

    async def _outlast_dead_holder(self, lock: int) -> None:
        """The lock comes free a moment before the job of a killed yurt has been ended."""
        owner = os.pread(lock, 500, 0).partition(b" ")[0]
        if owner.isalnum():
            await asyncio.to_thread(cleared, self._store, [owner.decode()], patience=30)


def _holder_of(lock: int) -> str:
    return os.pread(lock, 500, 0).decode(errors="replace").partition(" ")[2] or "another run"


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
