"""Where the stdout and stderr of `yurt exec` go, when an attempt may have to be taken back."""

import fcntl
import os
import select
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from yurt.store.logs import TAIL_BYTES

_CHUNK = 1 << 16


class Outlet:
    """The caller's own descriptor, which yurt does not watch: a terminal, or /dev/null."""

    def __init__(self, target: int) -> None:
        self._target = target
        #: Why the output did not all arrive.
        self.error: OSError | None = None

    def open(self) -> int:
        """The descriptor for the next attempt."""
        return self._target

    def close(self) -> None:
        """The attempt has ended. Blocks until its output has been taken."""

    def tail(self) -> bytes:
        return b""

    def undo(self) -> bool:
        """False if some of the attempt's output stays."""
        return not os.isatty(self._target)

    def commit(self) -> None:
        """No attempt follows. Blocks until the output has been taken."""

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:  # The caller made it so.
                select.select([], [self._target], [])


class SoleFile(Outlet):
    """A file that nothing else writes to. The command has it as it is, and so can seek."""

    def open(self) -> int:
        self._start = os.lseek(self._target, 0, os.SEEK_CUR)
        return self._target

    def tail(self) -> bytes:
        with suppress(OSError), open(f"/proc/self/fd/{self._target}", "rb") as file:
            file.seek(max(self._start, os.fstat(self._target).st_size - TAIL_BYTES))
            return file.read(TAIL_BYTES)
        return b""

    def undo(self) -> bool:
        return _cut(self._target, self._start)


class Relay(Outlet):
    """Passes output on as it comes, and counts it. A file that grew by just that is cut back."""

    def open(self) -> int:
        self._start, self._count, self._tail = _end_of(self._target), 0, b""
        reader, self._writer = os.pipe()
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._relay, args=[reader], daemon=True)
        self._thread.start()
        return self._writer

    def close(self) -> None:
        os.close(self._writer)
        os.eventfd_write(self._stop, 1)  # The pipe may have been handed to a daemon.
        self._thread.join()
        os.close(self._stop)

    def tail(self) -> bytes:
        return self._tail

    def undo(self) -> bool:
        if not self._count:
            return True
        if self._start is None or _end_of(self._target) != self._start + self._count:
            return False
        return _cut(self._target, self._start)

    def _relay(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as pipe:  # Closing it gives the command SIGPIPE.
            while reader in select.select([reader, self._stop], [], [])[0]:
                if not (data := pipe.read(_CHUNK)):
                    return
                self._count, self._tail = self._count + len(data), (self._tail + data)[-TAIL_BYTES:]
                try:
                    self._write(data)
                except OSError as error:
                    self.error = error
                    return


class Held(Relay):
    """Keeps each attempt's output in a temporary file, and passes on only the last one's."""

    def __init__(self, target: int, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._destination = target
        super().__init__(self._file.fileno())

    def commit(self) -> None:
        self._target = self._destination
        with self._file:
            self._file.seek(0)
            try:
                while data := self._file.read(_CHUNK):
                    self._write(data)
            except OSError as error:
                self.error = error


def outlet_for(target: int) -> Outlet:
    if stat.S_ISCHR(os.fstat(target).st_mode):
        return Outlet(target)
    # Any process may open a file and append to it, unseen.
    appends = fcntl.fcntl(target, fcntl.F_GETFL) & os.O_APPEND
    if not appends and _end_of(target) is not None and not _is_open_elsewhere(target):
        return SoleFile(target)
    return Relay(target)


def _end_of(target: int) -> int | None:
    """The size of a file, if the next write to it will go to its end."""
    if not stat.S_ISREG((facts := os.fstat(target)).st_mode):
        return None
    appends = fcntl.fcntl(target, fcntl.F_GETFL) & os.O_APPEND
    return facts.st_size if appends or os.lseek(target, 0, os.SEEK_CUR) == facts.st_size else None


def _cut(target: int, size: int) -> bool:
    with suppress(OSError):
        os.ftruncate(target, size)
        os.lseek(target, size, os.SEEK_SET)
        return True
    return False


def _is_open_elsewhere(target: int) -> bool:
    """A parent that cannot be looked into, such as sudo, is taken to have it."""
    if not os.access(f"/proc/{os.getppid()}/fd", os.R_OK):
        return True
    # By name, since a `stat` of another process's file may hang on a dead mount.
    name = os.readlink(f"/proc/self/fd/{target}")
    for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{number}") == name:
                        return True
    return False
