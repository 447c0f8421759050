"""Where the stdout and stderr of `yurt exec` go, when an attempt may have to be taken back."""

import fcntl
import os
import select
import shutil
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from yurt.base.units import MIB, format_size
from yurt.store.logs import TAIL_BYTES

#: Without a bound, a command that writes until its reader leaves would fill the disk.
HELD_BYTES = 1024 * MIB
_CHUNK = 1 << 16


class Outlet:
    """The caller's own descriptor, which yurt does not watch: a terminal, or /dev/null."""

    def __init__(self, target: int) -> None:
        self._target = target
        #: Why the output did not all arrive.
        self.error: OSError | None = None
        #: Why another attempt's output cannot take the place of this one's.
        self.obstacle: str | None = None

    def open(self) -> int:
        """The descriptor for the next attempt."""
        return self._target

    def close(self) -> None:
        """The attempt has ended. Blocks until its output has been taken."""

    @property
    def is_holding(self) -> bool:
        """Whether there is output that the reader has yet to get."""
        return False

    def tail(self) -> bytes:
        return b""

    def undo(self) -> bool:
        """False if some of the attempt's output stays where a program may read it."""
        return True

    def commit(self) -> None:
        """No attempt follows. Blocks until the output has been taken."""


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
                    self._take(data)
                except OSError as error:
                    self.error = error
                    return

    def _take(self, data: bytes) -> None:
        _write(self._target, data)


class Unrepeatable(Relay):
    """Passes output on as it comes, and so allows no retry once there has been any."""

    def _take(self, data: bytes) -> None:
        self.obstacle = f"what it wrote to descriptor {self._target} cannot be taken back"
        super()._take(data)


class Held(Relay):
    """Keeps each attempt's output in a temporary file, and passes on only the last one's.

    When it can keep no more, it passes on what it has, and that attempt is the last.
    """

    def __init__(self, target: int, scratch: Path) -> None:
        super().__init__(target)
        self._file = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._size, self._room = 0, min(HELD_BYTES, shutil.disk_usage(scratch).free // 2)
        self._hang_up = select.poll()
        self._hang_up.register(target, select.POLLHUP | select.POLLERR)

    @property
    def is_holding(self) -> bool:
        return self._size > 0

    def undo(self) -> bool:
        self._size = 0
        self._file.truncate(0)
        return True

    def commit(self) -> None:
        with self._file:
            try:
                if not self.error:
                    self._pass_on()
            except OSError as error:
                self.error = error

    def _take(self, data: bytes) -> None:
        if self._hang_up.poll(0):
            raise BrokenPipeError
        if not self.obstacle:
            data = self._keep(data)
        if data:
            self._pass_on()
            super()._take(data)

    def _keep(self, data: bytes) -> bytes:
        """Gives what could not be kept."""
        if self._size + len(data) > self._room:
            self.obstacle = (
                f"it has written over {format_size(self._room)}, which is more than yurt holds "
                "back; send its output to a file of its own"
            )
        try:
            while data and not self.obstacle:
                written = os.pwrite(self._file.fileno(), data, self._size)
                self._size, data = self._size + written, data[written:]
        except OSError as error:
            self.obstacle = f"its output could not be held back: {error.strerror}"
        return data

    def _pass_on(self) -> None:
        """In atomic writes of whole lines, which other writers to the same pipe cannot split."""
        start = 0
        while piece := os.pread(self._file.fileno(), select.PIPE_BUF, start):
            piece = piece[: piece.rfind(b"\n") + 1] or piece
            _write(self._target, piece)
            start += len(piece)
        if start:
            self.undo()


def outlet_for(target: int, scratch: Path, *, is_live: bool) -> Outlet:
    """Unless it is live, output is held wherever it could not be taken back."""
    if stat.S_ISCHR(os.fstat(target).st_mode):
        return Outlet(target)
    # Any process may open a file and append to it, unseen.
    appends = fcntl.fcntl(target, fcntl.F_GETFL) & os.O_APPEND
    if not appends and _end_of(target) is not None and not _is_open_elsewhere(target):
        return SoleFile(target)
    return Relay(target) if is_live else Held(target, scratch)


def _write(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:  # The caller made it so.
            select.select([], [target], [])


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
