"""A bounded file that keeps a command's input or output for later."""

import os
from io import FileIO
from pathlib import Path


class Spool:
    def __init__(self, file: FileIO, limit: int, *, too_large: str, failed: str = "") -> None:
        """`too_large` is the problem at the limit. `failed` comes before the system's errors."""
        self.size = 0
        #: Why the spool takes no more.
        self.problem: str | None = None
        self._file, self._limit = file, limit
        self._too_large, self._failed = too_large, failed

    def append(self, data: bytes) -> bytes:
        """Return the part that could not be kept."""
        if self.size + len(data) > self._limit:
            self.problem = self.problem or self._too_large
        try:
            while data and not self.problem:
                written = os.pwrite(self._file.fileno(), data, self.size)
                self.size, data = self.size + written, data[written:]
        except OSError as error:
            self.problem = f"{self._failed}{error.strerror}"
        return data

    def read(self, start: int, most: int) -> bytes:
        return os.pread(self._file.fileno(), most, start)

    def clear(self) -> None:
        self.size = self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


def unnamed_file(folder: Path) -> FileIO:
    import tempfile  # Most builds are spared this import.

    return tempfile.TemporaryFile(dir=folder, buffering=0)
