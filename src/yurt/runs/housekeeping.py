"""Cancelling runs, and removing old ones."""

import asyncio
import logging
import os
from datetime import UTC, datetime, timedelta

from yurt.base.errors import Say, YurtError
from yurt.base.units import counted, format_size
from yurt.machine.ledger.storage import reap_dead_owners
from yurt.model.engines import is_remote
from yurt.model.reasons import causes
from yurt.model.results import RunResult
from yurt.model.states import Status
from yurt.runs.opening import close_dead
from yurt.runs.session import stop_leftovers
from yurt.store import owners
from yurt.store.cache import Cache
from yurt.store.database import explained
from yurt.store.store import Store

_log = logging.getLogger(__name__)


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
        close_dead(store, run, causes.CANCELLED)


def collect(say: Say, *, keep: int, older_than: float, cache_size: int, dry_run: bool) -> None:
    """Remove old runs, and trim the cache."""
    verb, logs = "would remove" if dry_run else "removed", ""
    try:
        store = Store()
    except YurtError:  # On a full disk, SQLite cannot create the files beside its database.
        store = Store(in_memory=True)
    with store:
        # The cache and the logs go before any row, since deleting rows takes room.
        with explained(store.folder):
            from_cache = Cache(store.folder).shrink(cache_size, dry_run=dry_run)
        runs = [int(run.run) for run in collectable(store, keep=keep, older_than=older_than)]
        if not dry_run:
            unpinned = (run for run in runs if not store.runs.pins.has(run))
            logs = f" and {format_size(sum(map(store.runs.delete_folder, unpinned)))} of logs"
    say(f"{verb} {counted(len(runs), 'run')}{logs}")
    if from_cache:
        say(f"{verb} {format_size(from_cache)} from the cache")
    if dry_run:
        return
    try:
        store = Store()
    except YurtError as error:
        raise YurtError(f"{error}\n'yurt gc --keep 0 --cache-size 0' frees the most") from error
    with store:
        _delete_rows(store, runs)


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
        may_have_jobs = run.ended is None and is_remote(run.engine)
        is_needed = resumable or may_have_jobs or run.status is Status.RUNNING
        if rank > keep and (run.ended or run.started) <= cutoff and not is_needed:
            _log.debug("run %s is old, and not needed", run.run)
            found.append(run)
    return [run for run in found if not store.runs.pins.has(int(run.run))]


def _delete_rows(store: Store, runs: list[int]) -> None:
    reap_dead_owners(store)
    # Delete in batches, so that a run under way never waits long for the store.
    for start in range(0, len(runs), 200):
        with store.transaction():
            for run in runs[start : start + 200]:
                if not store.runs.pins.has(run):  # The run may have been resumed meanwhile.
                    store.runs.delete(run)
