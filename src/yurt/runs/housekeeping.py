"""Cancelling runs, and removing old ones."""

import asyncio
import os
from datetime import UTC, datetime, timedelta

from yurt.capacity.ledger import reap_dead_owners
from yurt.engines.base import Say
from yurt.errors import YurtError
from yurt.runs.opening import close_dead
from yurt.runs.session import stop_leftovers
from yurt.spec.capabilities import capabilities_of
from yurt.spec.states import Status
from yurt.store import owners
from yurt.store.results import RunResult
from yurt.store.store import Store


async def cancel(store: Store, run: int, say: Say, patience: float = 120.0) -> None:
    """Return once nothing of the run is left."""
    with store.transaction():
        store.runs.request_cancel(run)
    owners.wake(home := store.owners / store.runs.live(run).owner)
    if pid := owners.continue_if_stopped(home):
        say(f"run {run} was suspended; its process {pid} goes on, to end its jobs")
    deadline = asyncio.get_running_loop().time() + patience
    while (header := store.runs.header(run)).status is Status.RUNNING:
        if asyncio.get_running_loop().time() > deadline:
            raise YurtError(f"run {run} was told to stop, but has not answered; is it suspended?")
        await asyncio.sleep(0.05)
    if header.ended is None:
        reap_dead_owners(store)
        if not await stop_leftovers(store, header, say):
            raise YurtError(f"run {run} could not be cancelled")
        close_dead(store, run, "the run was cancelled")


def collect(*, keep: int, older_than: float, dry_run: bool) -> tuple[int, int]:
    """Remove old runs. Gives their number, and the bytes of logs freed."""
    freed = 0
    try:
        store = Store()
    except YurtError:  # On a full disk, SQLite cannot create the files beside its database.
        with Store(in_memory=True) as copy:
            runs = collectable(copy, keep=keep, older_than=older_than)
            if dry_run:
                return len(runs), 0
            freed = _remove_logs(copy, runs)
        store = Store()
    with store:
        runs = collectable(store, keep=keep, older_than=older_than)
        return len(runs), 0 if dry_run else freed + _remove(store, runs)


def collectable(store: Store, *, keep: int, older_than: float) -> list[RunResult]:
    """Runs that are old, not among their workspace's newest, and of no use to `--resume`."""
    cutoff = datetime.now(UTC) - timedelta(seconds=min(older_than, 1e10))
    newer: dict[str, int] = {}
    files_seen = set()
    found = []
    for run in store.runs.recent(None, -1):
        newer[run.workspace] = rank = newer.get(run.workspace, 0) + 1
        is_latest = run.file is not None and run.file not in files_seen
        files_seen.add(run.file)
        resumable = is_latest and (not run.ok or os.path.exists(run.file or ""))
        # Without a dead run's row, the jobs that it left on a cluster could not be found.
        may_have_jobs = run.ended is None and capabilities_of(run.engine).jobs_outlive_yurt
        is_needed = resumable or may_have_jobs or run.status is Status.RUNNING
        if rank > keep and (run.ended or run.started) <= cutoff and not is_needed:
            found.append(run)
    return [run for run in found if not store.runs.pins.has(int(run.run))]


def _remove_logs(store: Store, runs: list[RunResult]) -> int:
    """Gives the bytes freed. It writes nothing, so it works on a full disk."""
    numbers = (int(run.run) for run in runs)
    return sum(store.runs.delete_folder(run) for run in numbers if not store.runs.pins.has(run))


def _remove(store: Store, runs: list[RunResult]) -> int:
    """Gives the bytes of logs freed. Those go first, since deleting rows takes room."""
    freed = _remove_logs(store, runs)
    reap_dead_owners(store)
    # In batches, so that a run beside it never waits long for the store.
    for start in range(0, len(runs), 200):
        with store.transaction():
            for run in runs[start : start + 200]:
                if not store.runs.pins.has(int(run.run)):  # It may have been resumed meanwhile.
                    store.runs.delete(int(run.run))
    return freed
