"""Keeps track of the inputs and outputs of a run's jobs, for retries and for `--resume`."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from yurt.base.errors import Say
from yurt.config.keys.patterns import ADD_REQUIRED_FALSE
from yurt.files.globs import matches
from yurt.files.inputs import Inputs, total_size
from yurt.files.listing import listing
from yurt.files.undo.copies import Copies, Copy
from yurt.files.undo.outputs import Outputs, file_time
from yurt.machine.sweep import SWEPT
from yurt.model.specs import Job
from yurt.model.states import Outcome, Status
from yurt.runs.resume.changes import watched
from yurt.runs.resume.records import BEAT_SECONDS, Record, Records
from yurt.runs.resume.undoing import KEEP_HINT, Undoer, some, written_by
from yurt.store.runs import LiveRun, StoredJob
from yurt.store.store import Store

RUNS_WITH_COPIES = 3  # Of one workspace.
_RUNS_LOOKED_AT = 100

T = TypeVar("T")


class Fault(Struct, frozen=True):
    """Why an attempt that exited with 0 has not left what one clean run would."""

    text: str
    is_final: bool = False  # A retry would only do the same.


class _Attempt(Struct):
    id: int
    job: Job
    record: Record
    ends: dict[bytes, tuple[int, bytes]] = {}  # Of the leftovers that it must not add to.
    has_added: bool = False
    copies: list[Copy] = []
    other_runs: list[Records] = []  # That were under way in the workspace meanwhile.


class Attempts:
    def __init__(
        self, run: LiveRun, recovered: set[str], store: Store, say: Say, *, is_remote: bool
    ) -> None:
        assert run.logs
        self._run, self._store, self._say, self._is_remote = run, store, say, is_remote
        self._workspace, self._records = run.workspace, Records(Path(run.logs))
        self._inputs = Inputs(self._workspace)
        self._outputs = Outputs(self._workspace, Copies(self._records.copies), store.folder)
        self._loop = asyncio.get_running_loop()
        self._undoer = Undoer(self._outputs, self._records, self._say_from_thread)
        self._manifests: dict[int, str] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._restoring: dict[int, list[bytes]] = {}
        self._leftovers: dict[str, dict[bytes, bytes]] = {}
        self._recovered = recovered
        self._beating: asyncio.TimerHandle | None = None
        self.outdated: dict[int, str] = {}  # An input that has changed since it was packed.
        self.obstacles: dict[str, str] = {}  # Why each of these jobs must not run again.

    async def undo_earlier_attempts(
        self, stored: Mapping[str, StoredJob], jobs: Mapping[str, Job], done: set[str]
    ) -> None:
        """Of the jobs that a resumed run does again, before anything reads the workspace."""
        again = [
            name
            for name, job in stored.items()
            if job.attempts and job.status is not Status.SUCCEEDED
            if name not in done and name not in self._recovered
        ]
        if again or self._recovered:
            records, self.obstacles = await _to_its_end(
                self._undoer.undo_run,
                stored,
                jobs,
                again,
                self._recovered,
                self._other_runs(self._run.started),
            )
            self._leftovers = {name: record.leftovers for name, record in records.items()}

    def close(self, *, succeeded: bool) -> None:
        if self._beating:
            self._beating.cancel()
        if not self._records.copies.exists():
            return
        runs = self._store.runs
        earlier = (
            int(run.run) for run in runs.recent([self._workspace], _RUNS_LOOKED_AT) if run.ended
        )
        folders = [Records(runs.folder_of(run)).copies for run in earlier]
        unwanted = [folder for folder in folders if folder.exists()][RUNS_WITH_COPIES - 1 :]
        for folder in [self._records.copies] if succeeded else unwanted:
            shutil.rmtree(folder, ignore_errors=True)

    def _other_runs(self, since: float) -> list[Records]:
        runs = self._store.runs
        return [Records(runs.folder_of(run)) for run in runs.beside(self._run, since)]

    def _note_other_runs(self, attempt: _Attempt) -> None:
        if attempt.record.baseline:
            attempt.other_runs = self._other_runs(attempt.record.began / 10**9)

    def _say_from_thread(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._say, text)

    def read_inputs(self, jobs: Mapping[int, Job]) -> dict[int, int]:
        known: dict[tuple[str, ...], tuple[str, int]] = {}
        sizes = {}
        for job_id, job in jobs.items():
            if patterns := watched(job):
                if patterns not in known:
                    manifest = self._inputs.record(patterns)
                    known[patterns] = self._records.put_manifest(manifest), total_size(manifest)
                self._manifests[job_id], size = known[patterns]
                if job.inputs:
                    sizes[job_id] = size
        return sizes

    def record_hit(self, job_id: int) -> None:
        """Its cache entry stands for its outputs, but does not tell its env files apart."""
        self._records.put_ended(job_id, Record(self._manifests.pop(job_id, None)))

    @contextmanager
    def restoring(self, jobs: Mapping[int, Job]) -> Iterator[None]:
        """The cache may write these jobs' outputs meanwhile, beside the running attempts."""
        writers = {job_id: [*map(os.fsencode, job.outputs)] for job_id, job in jobs.items()}
        self._restoring |= writers
        for attempt in self._attempts.values():
            attempt.record.neighbours |= writers
        try:
            yield
        finally:
            for job in writers:
                del self._restoring[job]

    def neighbours_of(self, job_id: int) -> list[str]:
        """The outputs of the jobs that ran beside its attempt."""
        groups = (
            list(attempt.record.neighbours.values())
            if (attempt := self._attempts.get(job_id))
            else []
        )
        return list({os.fsdecode(pattern) for group in groups for pattern in group})

    # Around each attempt

    async def begin(self, job_id: int, job: Job) -> None:
        outdated = self.outdated.get(job_id)
        record = Record(
            inputs=self._manifests.get(job_id),
            outdated=os.fsencode(outdated) if outdated else None,
            patterns=[*map(os.fsencode, job.outputs)],
            is_remote=self._is_remote and job.worker.transfer,
            began=file_time(),
            leftovers=self._leftovers.pop(job.name, {}),
        )
        if job.name in self._recovered and (earlier := self._records.begun(job_id)):
            record.leftovers = earlier.leftovers
            record = record if record.is_remote else earlier
        self._recovered.discard(job.name)
        attempt = _Attempt(job_id, job, record)
        record.neighbours |= self._restoring
        for other, running in self._attempts.items():
            if job.outputs:
                running.record.neighbours[job_id] = record.patterns
            if running.job.outputs:
                record.neighbours[other] = running.record.patterns
        if job.outputs and not self._beating:
            self._start_beating()
        self._attempts[job_id] = attempt
        # Without outputs, only an attempt that may outlive yurt needs a record.
        if job.outputs or self._is_remote:
            await _to_its_end(self._begin, attempt)

    def _begin(self, attempt: _Attempt) -> None:
        record, job = attempt.record, attempt.job
        if job.outputs and not job.keep_outputs and not record.baseline:
            record.patterns += map(os.fsencode, self._outputs.linked_files(job.outputs))
            record.baseline = self._outputs.baseline([*map(os.fsdecode, record.patterns)])
            attempt.copies = record.baseline.copies
            attempt.ends = self._outputs.ends_of(record.leftovers)
            record.leftovers = {path: record.leftovers[path] for path in attempt.ends}
        self._records.put_begun(attempt.id, record)

    async def fault_of_success(self, job_id: int) -> Fault | None:
        if not (attempt := self._attempts.get(job_id)):
            return None
        job = attempt.job
        required = (pattern for pattern in job.outputs if pattern not in job.optional)
        # Most outputs are plain paths, which are not worth a thread.
        unseen = [each for each in required if not os.path.lexists(f"{self._workspace}/{each}")]
        if unseen and (missing := await asyncio.to_thread(self._unmatched, unseen)):
            return Fault(
                f"it did not make its output {some(missing)}; correct it, {ADD_REQUIRED_FALSE}"
            )
        if not attempt.ends:
            return None
        if not (paths := await asyncio.to_thread(self._outputs.extended, attempt.ends)):
            return None
        attempt.has_added = True
        return Fault(
            f"it may have added to what an earlier attempt wrote in {some(paths)}, which another "
            f"job or an edit kept yurt from putting back; remove that, or {KEEP_HINT}",
            is_final=True,
        )

    def _unmatched(self, patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if not matches(self._workspace, [pattern])]

    def has_added_to_leftovers(self, job_id: int) -> bool:
        return bool((attempt := self._attempts.get(job_id)) and attempt.has_added)

    async def undo(self, job_id: int, number: int, outcome: Outcome | None) -> str | None:
        """Before a retry. Gives the reason if it cannot be done."""
        if not (attempt := self._attempts.get(job_id)):
            return None
        self._note_other_runs(attempt)
        if obstacle := await _to_its_end(self._undo, attempt, number, outcome):
            return obstacle
        self._leftovers[attempt.job.name] = attempt.record.leftovers
        del self._attempts[job_id]
        return None

    def _undo(self, attempt: _Attempt, number: int, outcome: Outcome | None) -> str | None:
        self._end(attempt, outcome)
        is_required = not attempt.has_added
        if is_required and (obstacle := self._undoer.consumed_inputs(attempt.record)):
            return obstacle
        _, obstacle = self._undoer.undo(
            attempt.job.name, attempt.id, number, attempt.record, is_required=is_required
        )
        if not obstacle:
            self._outputs.copies.release(attempt.copies)
        return obstacle

    async def finish(self, job_id: int, number: int, outcome: Outcome | None) -> None:
        self._manifests.pop(job_id, None)
        if not (attempt := self._attempts.get(job_id)):
            return
        if outcome is not Outcome.OK:
            self._note_other_runs(attempt)
        try:
            await _to_its_end(self._finish, attempt, number, outcome)
        finally:
            del self._attempts[job_id]

    def _finish(self, attempt: _Attempt, number: int, outcome: Outcome | None) -> None:
        record = attempt.record
        if attempt.has_added:
            self._undo(attempt, number, outcome)
            return
        if outcome is not Outcome.OK:
            self._end(attempt, outcome)
            return
        named = {each: matches(self._workspace, [each]) for each in attempt.job.outputs}
        patterns = [*map(os.fsdecode, record.patterns)]
        present = listing(self._workspace, patterns)
        # Leave out what a job that ran at the same time may own, but never a literal output.
        made = present - listing(self._workspace, self.neighbours_of(attempt.id))
        made.update(each for each in named if each in named[each])
        record.outputs, record.leftovers = sorted(map(os.fsencode, made)), {}
        self._end(attempt, outcome, present | self._outputs.journals(patterns))
        self._outputs.copies.release(attempt.copies)

    def _end(
        self,
        attempt: _Attempt,
        outcome: Outcome | None,
        present: set[str] | None = None,
    ) -> None:
        record = attempt.record
        baseline, record.baseline = record.baseline, None
        brings_nothing_back = outcome in (Outcome.CANCELLED, Outcome.LOST, Outcome.START_FAILED)
        if baseline and not (record.is_remote and brings_nothing_back):
            if present is None:
                present = self._outputs.listing([*map(os.fsdecode, record.patterns)])
            record.changes = self._outputs.changes(present, baseline)
            record.other_runs = written_by(attempt.other_runs, record.began, time.time_ns())
        record.succeeded = outcome is Outcome.OK
        may_be_undone = record.changes or not record.succeeded
        if attempt.job.inputs and not attempt.job.keep_outputs and may_be_undone:
            self._undoer.note_consumed(record, time.time_ns())
        self._records.put_ended(attempt.id, record)

    # Evidence of when yurt died, by which `--resume` tells an attempt's writes from later edits

    def _start_beating(self) -> None:
        with suppress(OSError):
            self._records.swept.unlink(missing_ok=True)
            (self._store.owners / self._run.owner / SWEPT).symlink_to(self._records.swept)
        self._beat()

    def _beat(self) -> None:
        with suppress(OSError):
            self._records.heartbeat.touch()
        self._beating = self._loop.call_later(BEAT_SECONDS, self._beat)


async def _to_its_end(function: Callable[..., T], *args: object) -> T:
    """In a thread. A cancellation waits for it, since the next step uses what it changes."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await work
        raise
