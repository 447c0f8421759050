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
    return found


def remove(store: Store, runs: list[RunResult]) -> int:
    """Returns the bytes of logs freed."""
    reap_dead_owners(store)
    freed = 0
    # In batches, so that a run beside it never waits long for the store.
    for start in range(0, len(runs), 200):
        with store.transaction():
            freed += sum(store.runs.delete(int(run.run)) for run in runs[start : start + 200])
    return freed
