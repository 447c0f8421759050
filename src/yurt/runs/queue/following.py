"""Waiting for runs, and steering them, from another process."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from yurt.base.errors import InputError, suggest
from yurt.model.results import RunResult
from yurt.model.states import Status
from yurt.runs.opening import enclosing_run
from yurt.store import owners
from yurt.store.queue import QueueFiles
from yurt.store.store import Store

POLL_SECONDS = 0.05


def to_wait_for(store: Store, workspaces: Iterable[Path]) -> list[int]:
    """The runs that are under way, and the detached ones whose end nobody has waited for.

    Detached runs count from the folders below too. In a job, only what its own run started counts,
    or two such jobs would wait for each other.
    """
    if outer := enclosing_run():
        return store.queue.started_by(outer)
    folders = set(workspaces)
    runs = {run for folder in folders for run in store.queue.unreported(folder)}
    live = (run for run in store.runs.without_end() if run.is_under_way)
    return sorted(runs | {int(run.run) for run in live if Path(run.workspace) in folders})


def is_over(store: Store, run: int) -> bool:
    """Its `--notify` command counts as part of a run, except for that command itself."""
    if store.runs.header(run).is_under_way:
        return False
    return run == enclosing_run() or not store.queue.has(run)


def until_over(store: Store, run: int) -> Iterator[None]:
    """Yield now and then, and last once the run is over. Restarts the background process."""
    files = QueueFiles(store.folder)
    while not is_over(store, run):
        if files.is_unattended():
            from yurt.runs.queue import starting

            with suppress(OSError):
                starting.attend_to(files)
        began = time.monotonic()
        yield
        time.sleep(max(POLL_SECONDS, 5 * (time.monotonic() - began)))
    yield


def set_priority(store: Store, run: RunResult, priority: int) -> None:
    with store.transaction():
        _refuse_if_ended(store.runs.header(run.run))
        store.runs.set_priority(int(run.run), priority)
    _wake(store, int(run.run))


def cancel_jobs(store: Store, run: RunResult, names: Sequence[str]) -> list[str]:
    """Each name is a job or a matrix. Gives the jobs that had not ended, once they have."""
    number = int(run.run)
    with store.transaction():
        _refuse_if_ended(store.runs.header(number))
        jobs = store.runs.jobs(number)
        known = dict.fromkeys([*jobs, *(job.family for job in jobs.values())])
        for name in names:
            if name not in known:
                raise InputError(f"run {number} has no job '{name}'; {suggest(name, list(known))}")
        store.runs.request_to_cancel_jobs(number, names)
    _wake(store, number)
    meant = [name for name, job in jobs.items() if name in names or job.family in names]
    left = unended = [name for name in meant if jobs[name].status in _UNENDED]
    while left and store.runs.header(number).status is Status.RUNNING:
        time.sleep(2 * POLL_SECONDS)
        left = [
            job.name for job in store.search.jobs_named(run, left[:100]) if job.status in _UNENDED
        ] + left[100:]
    return unended


_UNENDED = (Status.PENDING, Status.RUNNING)


def _refuse_if_ended(run: RunResult) -> None:
    if not run.is_under_way:
        raise InputError(f"run {run.run} has already ended: {run.status}")


def _wake(store: Store, run: int) -> None:
    owners.wake(store.owners / store.runs.live(run).owner)
    QueueFiles(store.folder).wake()
