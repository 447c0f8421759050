"""Enters a new run in the store, or takes up an old one."""

import os
import time
from collections.abc import Sequence

from msgspec import Struct

from yurt.errors import InputError
from yurt.policy.graph import still_done
from yurt.runs.files import Changes
from yurt.scheduler.state import WAITS_FOR_ROOM
from yurt.spec.model import Job, Project
from yurt.spec.states import Outcome, Status
from yurt.store.database import explained
from yurt.store.results import AttemptResult, RunResult
from yurt.store.runs import INTERRUPTED, LiveRun, NewRun, OpenAttempt, StoredJob
from yurt.store.store import Store

AFTER_ITS_NEEDS = "a job that it needs runs again"


class Opened(Struct):
    project: Project
    jobs: list[Job]
    run: LiveRun
    stored: dict[str, StoredJob]
    done: set[str] = set()
    recoverable: dict[str, AttemptResult] = {}

    def recoverable_workers(self) -> set[str]:
        attempts = self.recoverable.items()
        return {self.run.worker_id(self.stored[job].id, each.number) for job, each in attempts}


class Remainder(Struct):
    """How much of an earlier run stands."""

    done: set[str]
    repeated: dict[str, str]  # The successes that do not, each with the reason.


def enclosing_run() -> int | None:
    """The run in one of whose jobs this process is."""
    number = os.environ.get("YURT_RUN", "")
    return int(number) if number.isascii() and number.isdigit() and len(number) < 19 else None


def open_new(store: Store, new: NewRun, jobs: list[Job], owner: str) -> LiveRun:
    rows = [_pending(job, _fingerprints(job)) for job in jobs]
    with store.transaction():
        run = store.runs.create(new, owner, time.time(), enclosing_run())
        store.runs.put_jobs(run, rows)
        if new.file:
            with explained(store.folder):
                store.runs.make_folder(run)
    return store.runs.live(run)


def resumed_selection(previous: RunResult, project: Project, extra: Sequence[str]) -> list[str]:
    """What the run was asked for, less jobs that have left the file, plus any named now."""
    if extra:
        project.select(extra)
    if not previous.selection:
        return []
    kept = [name for name in previous.selection if name in project.members]
    if not kept and not extra:
        raise InputError(
            f"run {previous.run} was of {', '.join(previous.selection)}, no longer in the file"
        )
    return list(dict.fromkeys([*kept, *extra]))


def refuse_if_alive(previous: RunResult) -> None:
    if previous.status is Status.RUNNING:
        raise InputError(
            f"run {previous.run} is still running; wait for it, or stop it with 'yurt cancel'"
        )


def remainder(store: Store, run: int, project: Project, jobs: list[Job]) -> Remainder:
    before = store.runs.jobs(run)
    changes = Changes(project, store.runs.folder_of(run), store.folder)
    succeeded, reasons = [], {}
    shrunk = {name.partition("[")[0]: name for name in _left_a_matrix(project, before)}
    for job in jobs:
        if (stored := before.get(job.name)) and stored.status is Status.SUCCEEDED:
            succeeded.append(job.name)
            if not _does_the_same(job, stored):
                reasons[job.name] = "its definition changed"
            elif lost := next((shrunk[need] for need in job.needs if need in shrunk), None):
                reasons[job.name] = f"{lost}, which it needed, has left the matrix"
            elif reason := changes.reason_to_repeat(job, stored.id):
                reasons[job.name] = reason
    done = still_done(jobs, (name for name in succeeded if name not in reasons))
    repeated = (name for name in succeeded if name not in done)
    return Remainder(done, {name: reasons.get(name, AFTER_ITS_NEEDS) for name in repeated})


def open_again(
    store: Store,
    run: int,
    project: Project,
    selection: list[str],
    done: set[str],
    engine: str,
    owner: str,
) -> Opened:
    jobs = project.select(selection)
    prints = {job.name: _fingerprints(job) for job in jobs}
    with store.transaction():
        refuse_if_alive(previous := store.runs.header(run))
        store.runs.reopen(run, selection, engine, owner, time.time())
        before = store.runs.jobs(run)
        for name in before.keys() & prints.keys():
            if prints[name].endswith(before[name].fingerprint):  # Unchanged, so it keeps its plan.
                prints[name] = before[name].fingerprint
        store.runs.put_jobs(
            run, (_pending(job, prints[job.name]) for job in jobs if job.name not in done)
        )
        gone = _left_a_matrix(project, before)
        for name in before.keys() - prints.keys():
            if before[name].status is not Status.SUCCEEDED or name in gone:
                store.runs.set_job(
                    before[name].id, Status.SKIPPED, "it is no longer part of the run"
                )
        recoverable = {}
        for attempt in store.runs.open_attempts(run):
            job = project.jobs[attempt.job] if attempt.job in prints else None
            valid = job and _does_the_same(job, before[job.name]) and previous.engine == engine
            if valid and all(
                need.name in done
                for name in project.jobs[attempt.job].needs
                for need in project.members[name]
            ):
                recoverable[attempt.job] = attempt.record
            else:
                _write_off(store, attempt)
    with explained(store.folder):
        store.runs.folder_of(run).mkdir(parents=True, exist_ok=True)
    return Opened(project, jobs, store.runs.live(run), store.runs.jobs(run), done, recoverable)


def close_dead(store: Store, run: int, reason: str = INTERRUPTED) -> None:
    """Store the end of a run whose process died."""
    with store.transaction():
        header = store.runs.header(run)
        if header.ended or header.status is Status.RUNNING:
            return
        for attempt in store.runs.open_attempts(run):
            _write_off(store, attempt)
        for job in store.runs.jobs(run).values():
            if job.status in (Status.PENDING, Status.RUNNING):
                store.runs.set_job(job.id, Status.CANCELLED, reason)
        store.runs.finish(
            run,
            Status.FAILED if reason == INTERRUPTED else Status.CANCELLED,
            max(time.time(), header.started.timestamp()),
        )


def _write_off(store: Store, attempt: OpenAttempt) -> None:
    attempt.record.outcome, attempt.record.detail = Outcome.LOST, INTERRUPTED
    store.runs.put_attempt(attempt.job_id, attempt.record)


def _left_a_matrix(project: Project, before: dict[str, StoredJob]) -> set[str]:
    """The successes that the file no longer has, of a matrix that it still has."""
    return {
        name
        for name in before.keys() - project.jobs.keys()
        if before[name].status is Status.SUCCEEDED and name.partition("[")[0] in project.members
    }


def _fingerprints(job: Job) -> str:
    """WORK:WHOLE. Runs from before format 3 have only the second."""
    return f"{job.work_fingerprint()}:{job.fingerprint()}"


def _does_the_same(job: Job, stored: StoredJob) -> bool:
    work, _, whole = stored.fingerprint.rpartition(":")
    return work == job.work_fingerprint() if work else whole == job.fingerprint()


def _pending(job: Job, fingerprint: str) -> tuple[str, str, str]:
    needs = ", ".join(job.needs[:5]) + (", ..." if len(job.needs) > 5 else "")
    return job.name, fingerprint, f"waits for {needs}" if needs else WAITS_FOR_ROOM
