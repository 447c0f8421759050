"""Enters a new run in the store, or takes up an old one."""

import os
import time
from collections.abc import Sequence

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.config.names import family_among
from yurt.config.project import LATE_MARK, Project
from yurt.model.capabilities import capabilities_of
from yurt.model.results import AttemptResult, RunResult
from yurt.model.specs import Job
from yurt.model.states import Status
from yurt.runs.resume.remainder import Remainder, does_the_same, left_a_matrix
from yurt.scheduler.state import WAITS_FOR_ROOM
from yurt.store.database import explained
from yurt.store.jobs import INTERRUPTED, write_off
from yurt.store.runs import LiveRun, NewRun, OpenAttempt, PendingJob, StoredJob
from yurt.store.store import Store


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


def enclosing_run() -> int | None:
    """The run in one of whose jobs this process is."""
    number = os.environ.get("YURT_RUN", "")
    return int(number) if number.isascii() and number.isdigit() and len(number) < 19 else None


def open_new(store: Store, new: NewRun, jobs: list[Job], owner: str) -> LiveRun:
    rows = [_pending(job) for job in jobs]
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
    store: Store,
    run: int,
    selection: list[str],
    left: Remainder,
    engine: str,
    owner: str,
) -> Opened:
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
            if (name in project.late or name.endswith(LATE_MARK)) and not before[name].attempts:
                # A placeholder, whose jobs are known now.
                store.runs.delete_job(before[name].id)
            elif (
                before[name].status is not Status.SUCCEEDED
                or name in gone
                or family_among(unmatched, name)
            ):
                store.runs.set_job(
                    before[name].id, Status.SKIPPED, "it is no longer part of the run"
                )
        recoverable = {}
        can_recover = previous.engine == engine and capabilities_of(engine).jobs_outlive_yurt
        undone = {name for job in jobs if job.name not in done for name in (job.name, job.family)}
        for attempt in store.runs.open_attempts(run):
            may_stand = can_recover and attempt.job not in left.outdated
            job = by_name.get(attempt.job) if may_stand else None
            if job and does_the_same(job, before[job.name]) and undone.isdisjoint(job.needs):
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
            killed=True,
        )


def _write_off(store: Store, attempt: OpenAttempt) -> None:
    write_off(attempt.record)
    store.runs.put_attempt(attempt.job_id, attempt.record)


def _pending(job: Job) -> PendingJob:
    reason = "waits for its needs" if job.waits_for else WAITS_FOR_ROOM
    return PendingJob(job.name, job.fingerprint(), job.work_fingerprint(), reason, job.waits_for)
