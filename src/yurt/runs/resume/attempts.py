"""Records the inputs and outputs of each attempt, for retries and for `--resume`."""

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
from yurt.files.globs import Globber, is_within, matches
from yurt.files.inputs import input_files, total_size, with_digests
from yurt.files.manifest import Manifest
from yurt.files.scanner import Scanner
from yurt.files.undo.copies import Copies, Copy
from yurt.files.undo.outputs import Ends, Outputs, file_time
from yurt.machine.sweep import SWEPT
from yurt.model.specs import Job
from yurt.model.states import Outcome, Status
from yurt.runs.resume.inputs import input_patterns
from yurt.runs.resume.records import BEAT_SECONDS, Record, Records, outputs_written
from yurt.runs.resume.undoing import KEEP_HINT, CannotUndo, Undoer, some
from yurt.store.runs import LiveRun, StoredJob
from yurt.store.store import Store

RUNS_WITH_COPIES = 3  # For each workspace.
_RUNS_LOOKED_AT = 100
_NOTHING_COMES_BACK = (Outcome.CANCELLED, Outcome.LOST, Outcome.START_FAILED)

T = TypeVar("T")


class Fault(Struct, frozen=True):
    """Why an attempt that exited with 0 has not left what one clean run would."""

    text: str
    is_final: bool = False  # A retry would only do the same.


class _Attempt(Struct):
    job_id: int
    job: Job
    record: Record
    ends: Ends = {}  # The ends of the leftovers, which it must not add to.
    has_added: bool = False
    copies: list[Copy] = []
    other_runs: list[Records] = []  # The runs that were under way in the workspace meanwhile.


class Attempts:
    """The attempts of one run. A job is known by its row's id."""

    def __init__(
        self, run: LiveRun, store: Store, scanner: Scanner, say: Say, *, is_remote: bool
    ) -> None:
        assert run.logs
        self._run, self._store, self._scanner, self._is_remote = run, store, scanner, is_remote
        self._workspace, self._records = run.workspace, Records(Path(run.logs))
        self._outputs = Outputs(self._workspace, Copies(self._records.copies), store.folder)
        self._loop = asyncio.get_running_loop()

        def say_from_thread(text: str) -> None:
            self._loop.call_soon_threadsafe(say, text)

        self._undoer = Undoer(self._outputs, scanner, self._records, say_from_thread)
        self._manifests: dict[int, str] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._restoring: dict[int, list[str]] = {}
        self._leftovers: dict[str, dict[str, bytes]] = {}
        self._recovered: set[str] = set()
        self._beating: asyncio.TimerHandle | None = None
        self.outdated: dict[int, str] = {}  # An input that has changed since it was packed.
        self.obstacles: dict[str, str] = {}  # Why each of these jobs must not run again.

    async def undo_earlier(
        self,
        stored: Mapping[str, StoredJob],
        jobs: Mapping[str, Job],
        done: set[str],
        recovered: set[str],
    ) -> None:
        """Undo the jobs that a resumed run does again, before anything reads the workspace."""
        self._recovered = set(recovered)
        again = [
            name
            for name, job in stored.items()
            if job.attempts and job.status is not Status.SUCCEEDED
            if name not in done and name not in recovered
        ]
        if again or recovered:
            others = self._other_runs(self._run.started)
            await _to_its_end(self._undoer.end_killed, stored, jobs, again, recovered, others)
            records, self.obstacles = await _to_its_end(self._undoer.undo_run, stored, jobs, again)
            self._leftovers = {name: record.leftovers for name, record in records.items()}

    def close(self, *, succeeded: bool) -> None:
        if self._beating:
            self._beating.cancel()
        if not self._records.copies.exists():
            return
        runs = self._store.runs
        earlier = (run for run in runs.recent([self._workspace], _RUNS_LOOKED_AT) if run.ended)
        folders = [Records(runs.folder_of(int(run.run))).copies for run in earlier]
        unwanted = [folder for folder in folders if folder.exists()][RUNS_WITH_COPIES - 1 :]
        for folder in [self._records.copies] if succeeded else unwanted:
            shutil.rmtree(folder, ignore_errors=True)

    # Before a job's first attempt

    def read_inputs(self, jobs: Mapping[int, Job]) -> dict[int, int]:
        """Store a manifest for each job. Gives the total sizes. Call this in a thread."""
        known: dict[tuple[str, ...], tuple[str, int]] = {}
        sizes = {}
        for job_id, job in jobs.items():
            if patterns := input_patterns(job):
                if patterns not in known:
                    files = with_digests(self._scanner, input_files(self._workspace, patterns))
                    known[patterns] = self._records.put_manifest(files), total_size(files)
                self._manifests[job_id], sizes[job_id] = known[patterns]
        return {job_id: size for job_id, size in sizes.items() if jobs[job_id].inputs}

    def record_hit(self, job_id: int) -> None:
        """A cache entry stands for a job's outputs, but does not tell its env files apart."""
        self._records.put_ended(job_id, Record(self._manifests.pop(job_id, None)))

    @contextmanager
    def restoring(self, jobs: Mapping[int, Job]) -> Iterator[None]:
        """The cache may write these jobs' outputs meanwhile, beside the running attempts."""
        writers = {job_id: list(job.outputs) for job_id, job in jobs.items() if job.outputs}
        self._restoring |= writers
        for attempt in self._attempts.values():
            attempt.record.neighbours |= writers
        try:
            yield
        finally:
            for job_id in writers:
                del self._restoring[job_id]

    # Around each attempt

    async def begin(self, job_id: int, job: Job) -> None:
        record = Record(
            inputs=self._manifests.get(job_id),
            outdated=self.outdated.get(job_id),
            patterns=list(job.outputs),
            is_remote=self._is_remote and job.worker.transfer,
            began=file_time(),
            leftovers=self._leftovers.pop(job.name, {}),
        )
        if job.name in self._recovered and (earlier := self._records.begun(job_id)):
            record.leftovers = earlier.leftovers
            record = record if record.is_remote else earlier
        self._recovered.discard(job.name)
        record.neighbours |= self._restoring
        for other in self._attempts.values():
            if job.outputs:
                other.record.neighbours[job_id] = record.patterns
            if other.job.outputs:
                record.neighbours[other.job_id] = other.record.patterns
        if job.outputs and not self._beating:
            self._start_beating()
        attempt = self._attempts[job_id] = _Attempt(job_id, job, record)
        # Without outputs, only an attempt that may outlive yurt needs a record.
        if job.outputs or self._is_remote:
            await _to_its_end(self._begin, attempt)

    def _begin(self, attempt: _Attempt) -> None:
        record, job = attempt.record, attempt.job
        if job.outputs and not job.keep_outputs and not record.baseline:
            record.patterns += self._outputs.linked_files(job.outputs)
            record.baseline = self._outputs.baseline(record.patterns)
            attempt.copies = list(record.baseline.copies.values())
            attempt.ends = self._outputs.ends_of(record.leftovers)
            record.leftovers = {path: record.leftovers[path] for path in attempt.ends}
        self._records.put_begun(attempt.job_id, record)

    def neighbours_of(self, job_id: int) -> set[str]:
        """The declared outputs of the jobs that ran beside this job's attempt."""
        attempt = self._attempts.get(job_id)
        return attempt.record.written_beside() if attempt else set()

    async def check_success(self, job_id: int) -> Fault | None:
        if not (attempt := self._attempts.get(job_id)):
            return None
        required = (output for output in attempt.job.outputs if output not in attempt.job.optional)
        # Most outputs are plain paths, which are not worth a thread.
        unseen = [path for path in required if not os.path.lexists(f"{self._workspace}/{path}")]
        if unseen and (missing := await asyncio.to_thread(self._unmatched, unseen)):
            return Fault(
                f"it did not make its output {some(missing)}; correct it, {ADD_REQUIRED_FALSE}"
            )
        if attempt.ends and (
            paths := await asyncio.to_thread(self._outputs.extended, attempt.ends)
        ):
            attempt.has_added = True
            return Fault(
                f"it may have added to what an earlier attempt wrote in {some(paths)}, which "
                f"another job or an edit kept yurt from putting back; remove that, or {KEEP_HINT}",
                is_final=True,
            )
        return None

    def _unmatched(self, patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if not matches(self._workspace, [pattern])]

    async def undo(self, job_id: int, number: int, outcome: Outcome | None) -> str | None:
        """Undo an attempt before a retry. Gives the reason if that cannot be done."""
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
        record, is_required = attempt.record, not attempt.has_added
        if is_required and (obstacle := self._undoer.consumed_inputs(record)):
            return obstacle
        try:
            self._undoer.undo(
                attempt.job.name, attempt.job_id, number, record, is_required=is_required
            )
        except CannotUndo as error:
            return str(error)
        self._outputs.copies.release(attempt.copies)
        return None

    async def finish(self, job_id: int, number: int, outcome: Outcome | None) -> None:
        self._manifests.pop(job_id, None)
        if not (attempt := self._attempts.get(job_id)):
            return
        if outcome is not Outcome.OK:
            self._note_other_runs(attempt)
        try:
            if attempt.has_added:
                await _to_its_end(self._undo, attempt, number, outcome)
            elif outcome is Outcome.OK:
                await _to_its_end(self._end_success, attempt)
            else:
                await _to_its_end(self._end, attempt, outcome)
        finally:
            del self._attempts[job_id]

    def _end_success(self, attempt: _Attempt) -> None:
        record, globber = attempt.record, Globber(self._workspace)
        present = self._outputs.scan(record.patterns)
        # Leave out what a job that ran at the same time may own, but never a literal output.
        theirs = matches(self._workspace, record.written_beside())
        made = {path for path in present if not is_within(path, theirs)}
        made.update(output for output in attempt.job.outputs if output in globber.match(output))
        record.outputs, record.leftovers = sorted(map(os.fsencode, made)), {}
        self._end(attempt, Outcome.OK, present)
        self._outputs.copies.release(attempt.copies)

    def _end(
        self, attempt: _Attempt, outcome: Outcome | None, present: Manifest | None = None
    ) -> None:
        record, job = attempt.record, attempt.job
        baseline, record.baseline = record.baseline, None
        # A file's time may be ahead of `file_time`, so the end is read from the fine clock.
        ended = time.time_ns()
        if baseline and not (record.is_remote and outcome in _NOTHING_COMES_BACK):
            now = (present or self._outputs.scan(record.patterns)) | self._outputs.journals(
                record.patterns
            )
            record.changes = self._outputs.changes(now, baseline)
            record.other_runs = outputs_written(attempt.other_runs, record.began, ended)
        record.succeeded = outcome is Outcome.OK
        may_be_undone = record.changes or not record.succeeded
        if job.inputs and not job.keep_outputs and may_be_undone:
            self._undoer.note_consumed(record, ended)
        self._records.put_ended(attempt.job_id, record)

    def _other_runs(self, since: float) -> list[Records]:
        runs = self._store.runs
        return [Records(runs.folder_of(run)) for run in runs.beside(self._run, since)]

    def _note_other_runs(self, attempt: _Attempt) -> None:
        if attempt.record.baseline:
            attempt.other_runs = self._other_runs(attempt.record.began / 10**9)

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
    """Call it in a thread. A cancellation waits, since the next step uses what the call changes."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await work
        raise
