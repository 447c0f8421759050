"""Which yurt processes live.

Each keeps a folder with a locked file in it. The kernel drops the lock when the process dies,
which holds across PID namespaces and reboots, as a stored PID would not.
"""

import fcntl
import os
import shutil
from pathlib import Path

_LOCK = "alive"


class Owner:
    """This process, as the others see it."""

    def __init__(self, root: Path) -> None:
        self.id = os.urandom(6).hex()
        self.folder = root / self.id
        # Nobody may see the folder before its lock is held.
        draft = root / f".{self.id}"
        draft.mkdir(parents=True)
        self.lock = os.open(draft / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        draft.rename(self.folder)

    def leave(self) -> None:
        """Let go, and leave the folder for the next process to clear."""
        os.close(self.lock)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.leave()


def is_alive(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def dead_owners(root: Path) -> list[Path]:
    return [folder for folder in root.glob("[!.]*") if not is_alive(folder)]
