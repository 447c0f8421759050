"""Enters a new run in the store, or takes up an old one."""

import time
from collections.abc import Sequence

from msgspec import Struct

from yurt.errors import InputError
from yurt.policy.graph import still_done
from yurt.spec.model import Job, Project
from yurt.spec.states import Outcome, Status
from yurt.store.database import explained
from yurt.store.results import AttemptResult, RunResult
from yurt.store.runs import INTERRUPTED, OpenAttempt, StoredJob
from yurt.store.store import Store

WAITS_FOR_ROOM = "waits for room"


class Opened(Struct):
    project: Project
    jobs: list[Job]
    run: int
    owner: str
    token: str
    stored: dict[str, StoredJob]
    done: set[str] = set()
    recoverable: dict[str, AttemptResult] = {}
    learns: bool = True

    def worker_id(self, job_id: int, attempt: int) -> str:
        return f"{self.token}-{job_id}-{attempt}"

    def recoverable_workers(self) -> set[str]:
        attempts = self.recoverable.items()
        return {self.worker_id(self.stored[job].id, record.number) for job, record in attempts}


def open_new(
    store: Store, project: Project, selection: Sequence[str], engine: str, owner: str
) -> Opened:
    jobs = project.select(selection)
    rows = [_pending(job, job.fingerprint()) for job in jobs]
    with store.transaction():
        run = store.runs.create(project, list(selection), engine, owner, time.time())
        store.runs.put_jobs(run, rows)
        if project.file:
            with explained(store.folder):
                store.runs.make_folder(run)
    return Opened(project, jobs, run, owner, store.runs.token(run), store.runs.jobs(run))


def resumed_selection(previous: RunResult, project: Project, extra: Sequence[str]) -> list[str]:
    """What the run was asked for, less jobs that have left the file, plus any named now."""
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


def open_again(
    store: Store, run: int, project: Project, selection: list[str], engine: str, owner: str
) -> Opened:
    jobs = project.select(selection)
    prints = {job.name: job.fingerprint() for job in jobs}
    with store.transaction():
        refuse_if_alive(previous := store.runs.header(run))
        store.runs.reopen(run, selection, engine, owner)
        before = store.runs.jobs(run)
        same = {name for name, job in before.items() if job.fingerprint == prints.get(name)}
        done = still_done(jobs, (name for name in same if before[name].status is Status.SUCCEEDED))
        store.runs.put_jobs(
            run, (_pending(job, prints[job.name]) for job in jobs if job.name not in done)
        )
        for name in before.keys() - prints.keys():
            if before[name].status is not Status.SUCCEEDED:
                store.runs.set_job(
                    before[name].id, Status.SKIPPED, "it is no longer part of the run"
                )
        recoverable = {}
        for attempt in store.runs.open_attempts(run):
            valid = attempt.job in same and previous.engine == engine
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
    token, stored = store.runs.token(run), store.runs.jobs(run)
    return Opened(project, jobs, run, owner, token, stored, done, recoverable)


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


def _pending(job: Job, fingerprint: str) -> tuple[str, str, str]:
    needs = ", ".join(job.needs[:5]) + (", ..." if len(job.needs) > 5 else "")
    return job.name, fingerprint, f"waits for {needs}" if needs else WAITS_FOR_ROOM
