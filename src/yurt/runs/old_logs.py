"""Chooses the old runs that may go, and keeps their folders to a size."""

import logging
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from yurt.model.engines import is_remote
from yurt.model.results import RunResult
from yurt.store.store import Store
from yurt.store.tally import TRIMMED_TO, Tally, limit_from

_log = logging.getLogger(__name__)


def most_log_bytes() -> int:
    """Raises InputError."""
    return limit_from("YURT_LOGS_SIZE", "2GB")


def collectable(store: Store, *, keep: int, older_than: float) -> list[RunResult]:
    """Runs that are old, not among their workspace's newest, and of no use to `--resume`."""
    cutoff = datetime.now(UTC) - timedelta(seconds=min(older_than, 1e10))
    newer: dict[str, int] = {}
    files_seen, queued = set(), {row.run for row in store.queue.all()}
    unreported = set(store.queue.unreported(Path("/")) if keep else ())
    found = []
    for run in store.runs.recent(None, -1):
        newer[run.workspace] = rank = newer.get(run.workspace, 0) + 1
        is_latest = run.file is not None and run.file not in files_seen
        files_seen.add(run.file)
        resumable = is_latest and (not run.ok or os.path.exists(run.file or ""))
        # Without a dead run's row, the jobs that it left on a cluster could not be found.
        may_have_jobs = run.ended is None and is_remote(run.engine)
        is_needed = resumable or may_have_jobs or run.is_under_way or int(run.run) in queued
        is_needed |= not run.ok and int(run.run) in unreported  # `yurt wait` must still tell of it.
        if rank > keep and (run.ended or run.started) <= cutoff and not is_needed:
            _log.debug("run %s is old, and not needed", run.run)
            found.append(run)
    return [run for run in found if not store.runs.pins.has(int(run.run))]


def trim_if_grown(store: Store, run: int, most_bytes: int) -> None:
    """Count a run that has just ended, and make room if the runs' folders have become too large."""
    folder = store.runs.folder_of(run)
    with suppress(OSError):
        tally = Tally(store.folder / "runs.size")
        if tally.is_over(most_bytes, added=_size_of(folder)):
            tally.set(_trim(store, most_bytes))


def _trim(store: Store, most_bytes: int) -> int:
    """The oldest go first. Gives the size of what could go but stays."""
    runs = [run for run in collectable(store, keep=0, older_than=0) if run.kind.has_logs]
    sizes = {run.run: _size_of(store.runs.folder_of(int(run.run))) for run in runs}
    if (left := sum(sizes.values())) <= most_bytes:
        return left
    for run in reversed(runs):
        if left <= most_bytes * TRIMMED_TO:
            break
        left -= sizes[run.run]
        if store.runs.pins.has(number := int(run.run)):  # It has been resumed meanwhile.
            continue
        if run.ok:
            store.runs.delete_folder(number)
            with store.transaction():
                store.runs.delete(number)
        else:  # `--resume --run` needs all but its logs.
            for log in store.runs.folder_of(number).glob("*.log"):
                log.unlink(missing_ok=True)
    return left


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with suppress(FileNotFoundError):
                size += os.lstat(f"{parent}/{name}").st_size
    return size
