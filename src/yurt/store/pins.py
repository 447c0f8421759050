"""Keeps `yurt gc` from removing a run that has ended, while its process still reports on it.

A pin is a lock on the byte of one file that has the run's number, so it ends with its process.
"""

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

_FILE_NAME = "runs.lock"
_FLOCK = struct.Struct("hhqqi")  # Kind, whence, start, length and process.
# The summary and the reports read a run's logs after its store has been closed.
_of_last_closed_store: list[int] = []


class Pins:
    def __init__(self, state: Path) -> None:
        self._path = state / _FILE_NAME
        self._descriptor: int | None = None

    def add(self, run: int) -> None:
        with suppress(OSError):  # The run itself will say what is wrong with the folder.
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _byte(fcntl.F_RDLCK, run))

    def has(self, run: int) -> bool:
        with suppress(FileNotFoundError), self._path.open("rb", buffering=0) as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _byte(fcntl.F_WRLCK, run))
            return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
        return False

    def close(self) -> None:
        """The pins last until the process ends, or closes another store that has some."""
        if self._descriptor is not None:
            _of_last_closed_store.append(self._descriptor)
            self._descriptor = None
            if len(_of_last_closed_store) > 1:
                os.close(_of_last_closed_store.pop(0))


def _byte(kind: int, run: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, run, 1, 0)
