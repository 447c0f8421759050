"""Named locks, which keep jobs apart within a run and between runs."""

import asyncio
import fcntl
import hashlib
import os
from collections import defaultdict
from contextlib import ExitStack

from yurt.machine.ledger.storage import cleared
from yurt.model.jobs import Job
from yurt.model.reasons import waits
from yurt.scheduler.gates import Gate, Hold, TellWait, Waited
from yurt.store.database import explained
from yurt.store.runs import LiveRun
from yurt.store.store import Store

POLL_SECONDS = 0.1
HELD_VARIABLE = "YURT_LOCKS"


class Locks(Gate):
    """Each lock is a locked file in the state folder, which the kernel frees if yurt dies."""

    def __init__(self, store: Store, run: LiveRun) -> None:
        self._store, self._run, self._folder = store, run, store.folder / "locks"
        self._in_this_run: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_holders: dict[str, str] = {}
        self._held: dict[str, ExitStack] = {}
        self._of_outer_jobs = os.environ.get(HELD_VARIABLE, "").split()

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        if not job.control.lock or job.name in self._held:
            return None
        self._held[job.name] = held = ExitStack()
        return Hold(waits.locks(job.control.lock), self._acquire(job, held, tell))

    def leave(self, job: Job) -> None:
        if held := self._held.pop(job.name, None):
            held.close()

    async def _acquire(self, job: Job, held: ExitStack, tell: TellWait) -> Waited | None:
        """Gives the last lock that it waited for."""
        waited = None
        with explained(self._folder):
            self._folder.mkdir(exist_ok=True)
        for name in sorted(set(job.control.lock)):  # In one order, so that none deadlock.
            before = self._last_holders.get(name)
            await self._in_this_run[name].acquire()
            held.callback(self._in_this_run[name].release)
            held.callback(self._last_holders.update, {name: job.name})
            if (last := self._last_holders.get(name)) != before:
                waited = Waited(waits.turn_for_lock(name, job=last))
            path = self._folder / self._file_of(name)
            with explained(self._folder):
                lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, lock)
                # The next in line holds this, so that a run's next job cannot get ahead of it.
                with open(f"{path}.next", "wb") as line:
                    for descriptor in (line.fileno(), lock):
                        while not _try_lock(descriptor):
                            holder = _holder_of(lock)
                            tell(waits.lock_held(name, holder))
                            waited = Waited(waits.turn_for_lock(name, outsider=holder))
                            await asyncio.sleep(POLL_SECONDS)
                await self._outlast_dead_holder(lock)
                os.ftruncate(lock, 0)
                os.pwrite(lock, f"{self._run.owner} {job.name} of run {self._run.id}".encode(), 0)
                held.callback(os.ftruncate, lock, 0)
        return waited

    def variable_for(self, job: Job) -> dict[str, str]:
        """A yurt inside the job would otherwise wait for ever for the same lock."""
        files = [*self._of_outer_jobs, *map(self._file_of, job.control.lock)]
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
