"""Gives each attempt of `yurt exec` the whole of its input: stdin, and others such as `<(...)`."""

import array
import fcntl
import mmap
import os
import select
import socket
import stat
import tempfile
import termios
import threading
from pathlib import Path

from yurt.base.units import MIB, format_size

REPLAYED_BYTES = 256 * MIB
_SPLICE_F_NONBLOCK = 2


class Input:
    """One that cannot be read twice, and need not be: a terminal, or /dev/null."""

    #: Why another attempt could not have all of it.
    obstacle: str | None = None

    def __init__(self, source: int) -> None:
        self._source = source

    def open(self) -> int:
        """The descriptor for the next attempt."""
        return self._source

    def close(self) -> None:
        """The attempt has ended."""

    def release(self) -> None:
        """No attempt follows."""


class FileInput(Input):
    def __init__(self, source: int) -> None:
        super().__init__(source)
        self._start = os.lseek(source, 0, os.SEEK_CUR)

    def open(self) -> int:
        os.lseek(self._source, self._start, os.SEEK_SET)
        return self._source


class PipeInput(Input):
    """Keeps what the command reads from a pipe or a socket, for the next attempt to read first.

    It takes nothing from the source until the command has read it. Reading ahead would eat the
    input of whatever comes next, as in `while read name; do yurt exec ...; done`.
    """

    def __init__(self, source: int, scratch: Path, *, is_socket: bool) -> None:
        super().__init__(source)
        self._kept = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._size = 0
        self._peek = _SocketPeek(source) if is_socket else _PipePeek(source)

    def open(self) -> int:
        self._reader, writer = os.pipe()
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        # With room for one piece, the pipe turns writable exactly when that has been read.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
        self._thread = threading.Thread(target=self._feed, args=[writer], daemon=True)
        self._thread.start()
        return self._reader

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        os.close(self._reader)

    def release(self) -> None:
        self._kept.close()
        self._peek.close()

    def _feed(self, writer: int) -> None:
        with open(writer, "wb", buffering=0):  # Closing it tells the command of the end.
            for start in range(0, self._size, mmap.PAGESIZE):
                piece = os.pread(self._kept.fileno(), mmap.PAGESIZE, start)
                if self._offer(writer, piece) < len(piece):
                    return
            while self._await([self._source], []):
                try:
                    piece = self._peek(mmap.PAGESIZE)
                except BlockingIOError:
                    continue
                except OSError:
                    return
                if taken := piece and self._offer(writer, piece):
                    self._keep(os.read(self._source, taken))
                if not piece or taken != len(piece):
                    return

    def _offer(self, writer: int, piece: bytes) -> int:
        """How much of it the command read."""
        os.write(writer, piece)
        if self._await([], [writer]):
            return len(piece)
        fcntl.ioctl(writer, termios.FIONREAD, unread := array.array("i", [0]))
        return len(piece) - unread[0]

    def _await(self, readable: list[int], writable: list[int]) -> bool:
        """False once the attempt has ended."""
        return self._stop not in select.select([self._stop, *readable], writable, [])[0]

    def _keep(self, data: bytes) -> None:
        if self._size + len(data) > REPLAYED_BYTES:
            self.obstacle = (
                f"it has read over {format_size(REPLAYED_BYTES)} from a pipe, which is more than "
                "yurt keeps to replay; give it a file instead"
            )
        try:
            while data and not self.obstacle:
                written = self._kept.write(data)
                self._size, data = self._size + written, data[written:]
        except OSError as error:
            self.obstacle = f"its input could not be kept to replay: {error.strerror}"


class _PipePeek:
    """Reads without consuming, through tee(2), for which Python has no call."""

    def __init__(self, source: int) -> None:
        import ctypes

        self._source = source
        self._tee, self._errno = ctypes.CDLL(None, use_errno=True).tee, ctypes.get_errno
        self._reader, self._writer = os.pipe()

    def __call__(self, most: int) -> bytes:
        if (size := self._tee(self._source, self._writer, most, _SPLICE_F_NONBLOCK)) < 0:
            raise OSError(self._errno(), "cannot read the input")
        return os.read(self._reader, size) if size else b""

    def close(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


class _SocketPeek:
    def __init__(self, source: int) -> None:
        self._socket = socket.socket(fileno=os.dup(source))

    def __call__(self, most: int) -> bytes:
        return self._socket.recv(most, socket.MSG_PEEK | socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._socket.close()


def replayable(source: int, scratch: Path) -> Input:
    mode = os.fstat(source).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        return PipeInput(source, scratch, is_socket=stat.S_ISSOCK(mode))
    return FileInput(source) if stat.S_ISREG(mode) or stat.S_ISBLK(mode) else Input(source)
