"""Who holds a lock, and getting it back from a yurt that was stopped with it."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yurt.base import procfs

_WRITE_LOCK_BYTE = 120  # The byte of the -shm file that SQLite's writer locks.
_log = logging.getLogger(__name__)


def writer_of(database: Path) -> int | None:
    """The process that holds the write lock, if it can be seen from here."""
    return holder_of(Path(f"{database}-shm"), _WRITE_LOCK_BYTE)


def holder_of(file: Path, byte: int = 0) -> int | None:
    # Avoid fcntl: closing a second descriptor of the file would drop this process's own locks.
    with suppress(OSError), open("/proc/locks") as locks:
        inode = file.stat().st_ino
        # A process that waits for a lock has an arrow in its line, as a ninth field.
        held = (fields for fields in map(str.split, locks) if len(fields) == 8)
        for *_, mode, pid, where, first, last in held:
            covers = int(first) <= byte and (last == "EOF" or byte <= int(last))
            if mode == "WRITE" and where.endswith(f":{inode}") and covers:
                return int(pid) if int(pid) > 0 else None
    return None


@contextmanager
def continued(pid: int | None, state_folder: Path) -> Iterator[None]:
    """Let a stopped yurt run for the length of the block, which takes the lock from it.

    Ctrl-Z stops yurt between transactions. This is for SIGSTOP, which cannot be caught.
    """
    if not (pid and is_stopped_yurt(pid, state_folder)):
        yield
        return
    _log.debug("letting the stopped process %d finish its transaction", pid)
    with suppress(OSError):
        os.kill(pid, signal.SIGCONT)
    try:
        yield
    finally:
        with suppress(OSError):
            os.kill(pid, signal.SIGSTOP)


def work_done(pid: int | None, state_folder: Path) -> int | None:
    """The CPU time of a yurt, which will let go of its lock as long as that grows."""
    if pid and pid != os.getpid() and _is_yurt(pid, state_folder):
        return stat.cpu if (stat := procfs.stat_of(pid)) else None
    return None


def is_stopped_yurt(pid: int, state_folder: Path) -> bool:
    return procfs.is_stopped(pid) and _is_yurt(pid, state_folder)


def _is_yurt(pid: int, state_folder: Path) -> bool:
    with suppress(OSError):
        if "yurt" in map(os.path.basename, procfs.arguments_of(pid)[:3]):
            return True
        owners = f"{state_folder.resolve()}/owners/"  # A program that calls `yurt.run` has one.
        return any(path.startswith(owners) for path in procfs.open_files(pid))
    return False
