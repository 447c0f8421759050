"""Which yurt processes live.

Each process keeps a folder with a locked file in it. The kernel drops the lock when it dies,
which holds across PID namespaces and reboots, as a stored PID would not.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from yurt.store import shared_folder

_LOCK = "alive"
_WAKE = "wake"


class Owner:
    """This process, as the others see it."""

    def __init__(self, root: Path, shared: Path | None = None) -> None:
        """`shared` is the folder in which other users see its claims."""
        self.id = os.urandom(6).hex()
        self.folder = root / self.id
        # Nobody may see the folder before its lock is held.
        draft = root / f".{self.id}"
        draft.mkdir(parents=True)
        lock = os.open(draft / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.rename(self.folder)
        self.locks = [lock]  # Whoever inherits these keeps the owner alive.
        if shared:
            self.locks.append(shared_folder.join(shared, self.folder, self.id))

    def leave(self) -> None:
        """Let go. The folder stays until the workers that it lists are gone."""
        for lock in self.locks:
            os.close(lock)


def is_alive(folder: Path | str) -> bool:
    try:
        with open(f"{folder}/{_LOCK}", "rb", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def heartbeat(folder: str, now: float | None = None) -> None:
    """Show progress, since a process that is stopped or frozen still keeps its lock."""
    now = time.monotonic() if now is None else now
    with suppress(OSError):
        os.utime(f"{folder}/{_LOCK}", (now, now))


def last_heartbeat(folder: str) -> float:
    with suppress(OSError):
        return os.stat(f"{folder}/{_LOCK}").st_mtime
    return 0.0


def listen(folder: Path) -> int:
    """A descriptor that turns readable on `wake`."""
    os.mkfifo(folder / _WAKE, 0o600)
    return os.open(folder / _WAKE, os.O_RDWR | os.O_NONBLOCK)


def wake(folder: Path) -> None:
    with suppress(OSError):  # The owner does not listen, or has yet to read the last call.
        descriptor = os.open(folder / _WAKE, os.O_RDWR | os.O_NONBLOCK)
        try:
            os.write(descriptor, b"!")
        finally:
            os.close(descriptor)


def continue_if_stopped(folder: Path) -> int | None:
    """Continue an owner that is stopped, and then return its process id."""
    from yurt.store import locks

    pid = locks.holder_of(folder / _LOCK)
    if not (pid and locks.is_stopped_yurt(pid, folder.parent.parent)):
        return None
    with suppress(OSError):
        os.kill(pid, signal.SIGCONT)
    return pid


def remove(folder: Path) -> None:
    if published := shared_folder.file_of(folder):
        with suppress(OSError):
            published.unlink()
    try:
        (folder / _WAKE).unlink(missing_ok=True)
        (folder / _LOCK).unlink()
        folder.rmdir()
    except OSError:
        import shutil  # Slow to import, and most owners leave only those two files.

        shutil.rmtree(folder, ignore_errors=True)


def dead_owners(root: Path) -> list[Path]:
    return [folder for folder in root.glob("[!.]*") if not is_alive(folder)]
