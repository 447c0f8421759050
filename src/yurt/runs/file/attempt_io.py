"""Connects the attempts of a file's jobs to their files, their pools and the keyboard."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.model.jobs import Job
from yurt.model.results import AttemptResult
from yurt.model.states import Outcome
from yurt.model.worker import Ending, NodeNetwork, Terminal, Worker
from yurt.runs.file.files import JobFiles, Prepared
from yurt.runs.file.gates.locks import Locks
from yurt.scheduler.caller import AttemptIO
from yurt.scheduler.state import Attempt
from yurt.store import logs

if TYPE_CHECKING:
    from yurt.runs.file.keyboard import Keyboard

MOST_FAILED_CHARACTERS = 30_000


class FileJobIO(AttemptIO):
    def __init__(
        self,
        files: JobFiles,
        prepared: Mapping[str, Prepared],
        locks: Locks,
        peers: Mapping[str, str],
        log_folder: str | None,
        typed_to: str | None,
    ) -> None:
        """`typed_to` names the job that gets a terminal, and yurt's keyboard."""
        #: The jobs that failed in a way that no retry can mend.
        self.beyond_retry: set[str] = set()
        self.failed: list[str] = []  # The jobs that have failed, and were not allowed to.
        self.run_cancelled = asyncio.Event()
        self._files, self._prepared, self._locks, self._peers = files, prepared, locks, peers
        self._log_folder, self._typed_to = log_folder, typed_to
        self._keyboard: Keyboard | None = None

    async def open(self, attempt: Attempt, worker: Worker) -> Worker:
        job = attempt.job
        worker = await self._files.before_attempt(attempt.job_id, job, worker)
        if job.name in self._peers:
            worker = replace(worker, network=NodeNetwork(self._peers[job.name]))
        if job.control.outlasts_failure:
            worker = replace(worker, env=worker.env | {"YURT_FAILED": self._failed_before(job)})
        if job.control.lock:
            worker = replace(worker, env=worker.env | self._locks.variable_for(job))
        if job.name == self._typed_to and worker.log:
            from yurt.runs.file import keyboard

            if keyboard.has_keyboard():
                self._keyboard = keyboard.Keyboard(attempt)
                worker = replace(worker, io=Terminal(worker.log, self._keyboard.keys))
        return worker

    def _failed_before(self, job: Job) -> str:
        """One name on each line, as far as a variable can hold them."""
        before = {earlier.name for earlier in self._files.jobs_before(job)} if self.failed else ()
        names = "".join(f"{name}\n" for name in self.failed if name in before)
        return names[:MOST_FAILED_CHARACTERS].rpartition("\n")[0]

    async def close(self, attempt: Attempt, ending: Ending) -> Ending:
        keyboard = self._keyboard if attempt.job.name == self._typed_to else None
        if keyboard:
            self.close_keyboard()
        if ending.outcome is Outcome.OK:
            if not (fault := await self._files.check_success(attempt.job_id)):
                return ending
            if fault.is_final:
                self.beyond_retry.add(attempt.job.name)
            ending = replace(ending, outcome=Outcome.EXIT, detail=fault.text)
        if keyboard and keyboard.was_interrupted and ending.outcome is Outcome.EXIT:
            keyboard.interrupt_run()
            with suppress(asyncio.CancelledError):
                await self.run_cancelled.wait()  # Until then, the next job could start.
            return replace(ending, outcome=Outcome.CANCELLED)
        return ending

    def output_of(self, record: AttemptResult) -> str:
        return "\n".join(logs.tail(f"{self._log_folder}/{record.log}")[0])

    async def undo(self, attempt: Attempt) -> str | None:
        record = attempt.record
        return await self._files.undo(attempt.job_id, attempt.job, record.number, record.outcome)

    async def commit(self, attempt: Attempt) -> None:
        job, record = attempt.job, attempt.record
        log = record.log and f"{self._log_folder}/{record.log}"
        miss = await self._files.finish(attempt.job_id, job, record.number, record.outcome, log)
        if miss:
            self._prepared[job.name].cache_miss = miss

    def pause(self) -> None:
        if self._keyboard:
            self._keyboard.let_go()

    def close_keyboard(self) -> None:
        if self._keyboard:
            self._keyboard.close()
            self._keyboard = None
