"""The ways to give each attempt of a command the whole of one input, such as stdin."""

import array
import fcntl
import mmap
import os
import select
import socket
import stat
import termios
import threading
from pathlib import Path

from yurt.base.streams.spool import Spool, unnamed_file
from yurt.base.units import MIB, format_size

REPLAYED_BYTES = 256 * MIB
_SPLICE_F_NONBLOCK = 2


class Replay:
    """Hands the command the caller's descriptor as it is, which suits a terminal or /dev/null."""

    #: Why another attempt could not have the whole input.
    obstacle: str | None = None

    def __init__(self, source: int) -> None:
        self._source = source

    def open(self) -> int:
        """The descriptor for the next attempt."""
        return self._source

    def close(self) -> None:
        """End the attempt."""

    def release(self) -> None:
        """Let go of the input, after the last attempt."""


class FileReplay(Replay):
    def __init__(self, source: int) -> None:
        super().__init__(source)
        self._start = os.lseek(source, 0, os.SEEK_CUR)

    def open(self) -> int:
        os.lseek(self._source, self._start, os.SEEK_SET)
        return self._source


class PipeReplay(Replay):
    """Keeps what the command reads from a pipe or a socket, for the next attempt to read first.

    Nothing is taken from the source until the command has read it. Reading ahead would eat the
    input of whatever comes next, as in `while read name; do yurt exec ...; done`.
    """

    def __init__(self, source: int, scratch: Path, *, is_socket: bool) -> None:
        super().__init__(source)
        self._spool = Spool(
            unnamed_file(scratch),
            REPLAYED_BYTES,
            too_large=f"it has read over {format_size(REPLAYED_BYTES)} from a pipe, which is more "
            "than yurt keeps to replay; give it a file instead",
            failed="its input could not be kept to replay: ",
        )
        self._thread: threading.Thread | None = None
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
        thread, self._thread = self._thread, None
        if thread:
            os.eventfd_write(self._stop, 1)
            thread.join()
            os.close(self._stop)
            os.close(self._reader)

    def release(self) -> None:
        self._spool.close()
        self._peek.close()

    def _feed(self, writer: int) -> None:
        with open(writer, "wb", buffering=0):  # Closing it tells the command of the end.
            for start in range(0, self._spool.size, mmap.PAGESIZE):
                piece = self._spool.read(start, mmap.PAGESIZE)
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
                    self._spool.append(os.read(self._source, taken))
                    self.obstacle = self._spool.problem
                if not piece or taken != len(piece):
                    return

    def _offer(self, writer: int, piece: bytes) -> int:
        """Return how much of the piece the command has read."""
        os.write(writer, piece)
        if self._await([], [writer]):
            return len(piece)
        fcntl.ioctl(writer, termios.FIONREAD, unread := array.array("i", [0]))
        return len(piece) - unread[0]

    def _await(self, readable: list[int], writable: list[int]) -> bool:
        """Wait for one of these descriptors. Return False once the attempt has ended."""
        return self._stop not in select.select([self._stop, *readable], writable, [])[0]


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


def replay_for(source: int, scratch: Path) -> Replay:
    mode = os.fstat(source).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        return PipeReplay(source, scratch, is_socket=stat.S_ISSOCK(mode))
    return FileReplay(source) if stat.S_ISREG(mode) or stat.S_ISBLK(mode) else Replay(source)
