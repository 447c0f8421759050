"""The ways to capture one output of a command, whose attempts may have to be taken back."""

import os
import select
import shutil
import stat
import threading
from contextlib import suppress
from pathlib import Path

from yurt.base.streams.descriptors import appends, is_open_elsewhere
from yurt.base.streams.pump import CHUNK
from yurt.base.streams.spool import Spool, unnamed_file
from yurt.base.tails import TAIL_BYTES, read_tail
from yurt.base.units import GIB, format_size

#: Without a bound, a command that writes until its reader leaves would fill the disk.
HELD_BYTES = GIB


class Capture:
    """Hands the command the caller's descriptor unwatched, which suits a terminal or /dev/null."""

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
        """End the attempt, and block until its output has been taken."""

    @property
    def is_holding(self) -> bool:
        """Whether there is output that the reader has yet to get."""
        return False

    def tail(self) -> bytes:
        return b""

    def undo(self) -> bool:
        """Take back the attempt's output. Return False if a program may still read some of it."""
        return True

    def commit(self) -> None:
        """Pass on the last attempt's output, and block until it has been taken."""


class FileCapture(Capture):
    """A file that nothing else writes to. The command gets the file itself, and so can seek."""

    def open(self) -> int:
        self._start = os.lseek(self._target, 0, os.SEEK_CUR)
        return self._target

    def tail(self) -> bytes:
        return read_tail(f"/proc/self/fd/{self._target}", not_before=self._start).data

    def undo(self) -> bool:
        return _truncate(self._target, self._start)


class LiveCapture(Capture):
    """Passes output on as it comes, and counts it. A file that grew by just that is cut back.

    A thread does the copying, since a write to the caller's descriptor may block.
    """

    def open(self) -> int:
        self._start, self._count, self._tail = _end_of(self._target), 0, b""
        reader, self._writer = os.pipe()
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._copy, args=[reader], daemon=True)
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
        return _truncate(self._target, self._start)

    def _copy(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as pipe:  # Closing it gives the command SIGPIPE.
            while reader in select.select([reader, self._stop], [], [])[0]:
                if not (data := pipe.read(CHUNK)):
                    return
                self._count += len(data)
                self._tail = (self._tail + data)[-TAIL_BYTES:]
                try:
                    self._take(data)
                except OSError as error:
                    self.error = error
                    return

    def _take(self, data: bytes) -> None:
        _write(self._target, data)


class OneShotCapture(LiveCapture):
    """Passes output on as it comes, and allows no retry once there has been any."""

    def _take(self, data: bytes) -> None:
        self.obstacle = f"what it wrote to descriptor {self._target} cannot be taken back"
        super()._take(data)


class HeldCapture(LiveCapture):
    """Spools each attempt's output, and passes on only the last one's.

    When the spool is full, its contents are passed on, and that attempt is the last.
    """

    def __init__(self, target: int, scratch: Path) -> None:
        super().__init__(target)
        room = min(HELD_BYTES, shutil.disk_usage(scratch).free // 2)
        self._spool = Spool(
            unnamed_file(scratch),
            room,
            too_large=f"it has written over {format_size(room)}, which is more than yurt holds "
            "back; send its output to a file of its own",
            failed="its output could not be held back: ",
        )
        self._hang_up = select.poll()
        self._hang_up.register(target, select.POLLHUP | select.POLLERR)

    @property
    def is_holding(self) -> bool:
        return self._spool.size > 0

    def undo(self) -> bool:
        self._spool.clear()
        return True

    def commit(self) -> None:
        try:
            if not self.error:
                self._pass_on()
        except OSError as error:
            self.error = error
        self._spool.close()

    def _take(self, data: bytes) -> None:
        if self._hang_up.poll(0):
            raise BrokenPipeError
        if overflow := self._spool.append(data):
            self.obstacle = self._spool.problem
            self._pass_on()
            super()._take(overflow)

    def _pass_on(self) -> None:
        """Write whole lines atomically, so that other writers to the pipe cannot split them."""
        start = 0
        while piece := self._spool.read(start, select.PIPE_BUF):
            piece = piece[: piece.rfind(b"\n") + 1] or piece
            _write(self._target, piece)
            start += len(piece)
        if start:
            self._spool.clear()


def capture_for(target: int, scratch: Path, *, is_live: bool) -> Capture:
    """Hold output wherever it could not be taken back, unless it has to be live."""
    if stat.S_ISCHR(os.fstat(target).st_mode):
        return Capture(target)
    # A file in append mode counts as shared: any process may open it and append, unseen.
    if not appends(target) and _end_of(target) is not None and not is_open_elsewhere(target):
        return FileCapture(target)
    return LiveCapture(target) if is_live else HeldCapture(target, scratch)


def _write(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:  # The caller has made its descriptor non-blocking.
            select.select([], [target], [])


def _end_of(target: int) -> int | None:
    """The size of a file, if the next write to it will go to its end."""
    facts = os.fstat(target)
    if not stat.S_ISREG(facts.st_mode):
        return None
    is_at_end = appends(target) or os.lseek(target, 0, os.SEEK_CUR) == facts.st_size
    return facts.st_size if is_at_end else None


def _truncate(target: int, size: int) -> bool:
    with suppress(OSError):
        os.ftruncate(target, size)
        os.lseek(target, size, os.SEEK_SET)
        return True
    return False
