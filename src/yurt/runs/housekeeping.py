"""Cancelling runs, and removing old ones."""

import asyncio

from yurt.base.errors import Say, YurtError
from yurt.base.units import counted, format_size
from yurt.machine.ledger.storage import reap_dead_owners
from yurt.model.reasons import causes
from yurt.runs.old_logs import collectable
from yurt.runs.opening import close_dead
from yurt.runs.queue import starting
from yurt.runs.session import stop_leftovers
from yurt.store import owners
from yurt.store.cache.settings import CacheSettings
from yurt.store.cache.trimming import trim
from yurt.store.database import explained
from yurt.store.queue import QueueFiles
from yurt.store.store import Store


async def cancel(store: Store, run: int, say: Say, patience: float = 120.0) -> None:
    """Return once nothing of the run is left."""
    with store.transaction():
        store.runs.request_cancel(run)
    owners.wake(home := store.owners / store.runs.live(run).owner)
    if pid := owners.continue_if_stopped(home):
        say(f"run {run} was suspended; its process {pid} goes on, to end its jobs")
    deadline = asyncio.get_running_loop().time() + patience
    while (header := store.runs.header(run)).is_under_way:
        if header.is_queued:
            starting.attend_to(QueueFiles(store.folder))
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
            settings = CacheSettings.of(store.folder)
            folders = [] if settings.is_read_only else settings.writable
            from_cache = sum(trim(folder, cache_size, dry_run=dry_run) for folder in folders)
        runs = [int(run.run) for run in collectable(store, keep=keep, older_than=older_than)]
        if not dry_run:
            unpinned = (run for run in runs if not store.runs.pins.has(run))
            logs = f" and {format_size(sum(map(store.runs.delete_folder, unpinned)))} of logs"
    say(f"{verb} {counted(len(runs), 'run')}{logs}")
    if from_cache:
        say(f"{verb} {format_size(from_cache)} from the cache")
    if settings.is_read_only:
        say("the cache stays as it is, since YURT_CACHE_READ_ONLY is set")
    if dry_run:
        return
    try:
        store = Store()
    except YurtError as error:
        raise YurtError(f"{error}\n'yurt gc --keep 0 --cache-size 0' frees the most") from error
    with store:
        _delete_rows(store, runs)


def _delete_rows(store: Store, runs: list[int]) -> None:
    reap_dead_owners(store)
    # Delete in batches, so that a run under way never waits long for the store.
    for start in range(0, len(runs), 200):
        with store.transaction():
            for run in runs[start : start + 200]:
                if not store.runs.pins.has(run):  # The run may have been resumed meanwhile.
                    store.runs.delete(run)
