"""Enters a new run in the store, or takes up an old one."""

import logging
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.model.engines import is_remote
from yurt.model.jobs import Job, first_wait
from yurt.model.reasons import causes
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult, RunResult
from yurt.model.states import Status
from yurt.store.database import explained
from yurt.store.jobs import PendingJob, write_off
from yurt.store.runs import LiveRun, NewRun, OpenAttempt, StoredJob, parse_id
from yurt.store.store import Store

if TYPE_CHECKING:  # `yurt exec` opens a run too, and has no use for these.
    from yurt.config.project import Project
    from yurt.runs.run_plan import RunPlan

_log = logging.getLogger(__name__)


class Opened(Struct):
    project: "Project"
    jobs: list[Job]
    run: LiveRun
    stored: dict[str, StoredJob]
    done: set[str] = set()
    recoverable: dict[str, AttemptResult] = {}

    def recoverable_workers(self) -> set[str]:
        attempts = self.recoverable.items()
        return {self.run.worker_id(self.stored[job].id, last.number) for job, last in attempts}


def enclosing_run() -> int | None:
    """The run in one of whose jobs this process is."""
    return parse_id(os.environ.get("YURT_RUN", ""))


def open_new(store: Store, new: NewRun, jobs: list[Job], owner: str) -> LiveRun:
    rows = [_pending(job) for job in jobs]
    with store.transaction():
        run = store.runs.create(new, owner, time.time(), enclosing_run())
        store.runs.put_jobs(run, rows)
        if new.file:
            with explained(store.folder):
                store.runs.make_folder(run)
    return store.runs.live(run)


def enter_queued(store: Store, new: NewRun, jobs: list[Job], wait: Reason) -> int:
    """Call in a transaction."""
    run = store.runs.create(new, "", time.time(), enclosing_run())
    rows = map(_pending, jobs)
    store.runs.put_jobs(run, (row if row.needs else replace(row, reason=wait) for row in rows))
    store.runs.make_folder(run)
    return run


def open_command(
    store: Store, queued: RunResult, job: Job, owner: str
) -> tuple[LiveRun, StoredJob, AttemptResult | None]:
    """Begin or resume a submitted command. Also gives an attempt that went on meanwhile."""
    run, recoverable = int(queued.run), None
    with store.transaction():
        store.runs.reopen(run, [], queued.engine, owner, time.time())
        if is_remote(queued.engine):
            recoverable = next((it.record for it in store.runs.open_attempts(run)), None)
        else:
            write_off_open_attempts(store, run)
        stored = store.runs.jobs(run)[job.name]
        if stored.status in (Status.PENDING, Status.RUNNING):
            store.runs.put_jobs(run, [_pending(job)])
    return store.runs.live(run), stored, recoverable


def close_queued(store: Store, run: int, reason: Reason) -> None:
    """End a run that has no process. If it may have workers left, it is one that died instead."""
    with store.transaction():
        if not store.runs.header(run).is_queued:
            return
        if reason.kind is Why.CANNOT_START and store.runs.open_attempts(run):
            store.queue.give_up(run)
            return
        write_off_open_attempts(store, run)
        store.runs.cancel_unfinished(run, reason)
        status = Status.CANCELLED if reason.kind is Why.CANCELLED else Status.FAILED
        store.runs.finish(run, status, time.time())


def resumed_selection(previous: RunResult, project: "Project", extra: Sequence[str]) -> list[str]:
    """What the run was asked for, less jobs that have left the file, plus any named now."""
    if extra:
        project.select(extra)
    if not previous.selection:
        return []
    kept = [name for name in previous.selection if project.knows(name)]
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


def open_again(
    store: Store, run: int, selection: list[str], left: "RunPlan", engine: str, owner: str
) -> Opened:
    from yurt.runs.resume.plan import does_the_same, left_a_matrix

    project, jobs, done = left.project, left.jobs, left.done
    rows = [_pending(job) for job in jobs if job.name not in done]
    by_name = {job.name: job for job in jobs}
    with store.transaction():
        refuse_if_alive(previous := store.runs.header(run))
        store.runs.reopen(run, selection, engine, owner, time.time())
        before = store.runs.jobs(run)
        store.runs.put_jobs(run, rows)
        gone = left_a_matrix(project, before)
        unmatched = {job.stands_for for job in jobs if job.stands_for}
        for name in before.keys() - by_name.keys():
            old = before[name]
            if (old.is_placeholder or name in project.late) and not old.attempts:
                store.runs.delete_job(old.id)  # The jobs that it stood for are known now.
            elif old.status is not Status.SUCCEEDED or name in gone or old.family in unmatched:
                store.runs.set_job(old.id, Status.SKIPPED, causes.REMOVED, time.time())
        recoverable = {}
        can_recover = previous.engine == engine and is_remote(engine)
        undone = {name for job in jobs if job.name not in done for name in (job.name, job.family)}
        for attempt in store.runs.open_attempts(run):
            may_stand = can_recover and attempt.job not in left.outdated
            job = by_name.get(attempt.job) if may_stand else None
            if job and does_the_same(job, before[job.name]) and undone.isdisjoint(job.needs):
                _log.debug("%s: its open attempt may be taken up", attempt.job)
                recoverable[attempt.job] = attempt.record
            else:
                _write_off(store, attempt)
    with explained(store.folder):
        store.runs.folder_of(run).mkdir(parents=True, exist_ok=True)
    return Opened(project, jobs, store.runs.live(run), store.runs.jobs(run), done, recoverable)


def enter_matched(store: Store, opened: Opened, placeholder: int, jobs: list[Job]) -> None:
    """Put the jobs of a late matrix in the place of its placeholder. Call in a transaction."""
    store.runs.delete_job(placeholder)
    store.runs.put_jobs(opened.run.id, map(_pending, jobs))
    stored = store.runs.jobs(opened.run.id)
    opened.stored |= {job.name: stored[job.name] for job in jobs}


def close_dead(store: Store, run: int, reason: Reason = causes.INTERRUPTED) -> None:
    """Store the end of a run whose process died."""
    with store.transaction():
        header = store.runs.header(run)
        if header.ended or header.is_under_way:
            return
        write_off_open_attempts(store, run)
        store.runs.cancel_unfinished(run, reason)
        status = Status.FAILED if reason.kind is Why.INTERRUPTED else Status.CANCELLED
        store.runs.finish(run, status, max(time.time(), header.started.timestamp()), killed=True)


def write_off_open_attempts(store: Store, run: int) -> None:
    for attempt in store.runs.open_attempts(run):
        _write_off(store, attempt)


def _write_off(store: Store, attempt: OpenAttempt) -> None:
    _log.debug("%s: its open attempt is lost", attempt.job)
    write_off(attempt.record)
    store.runs.put_attempt(attempt.job_id, attempt.record)


def _pending(job: Job) -> PendingJob:
    return PendingJob(
        job.name,
        job.stands_for or job.family,
        job.fingerprint(),
        job.work_fingerprint(),
        first_wait(job),
        job.waits_for,
        is_placeholder=bool(job.stands_for),
    )
