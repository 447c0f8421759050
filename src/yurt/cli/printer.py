"""Copies jobs' logs to stderr, in a thread.

Stored logs are read a piece at a time. So a job that floods, or a reader that is slow,
holds up no job and takes no memory.
"""

import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from yurt.base.units import MIB, format_size
from yurt.cli import terminal

CHUNK = 1 << 16
MOST_BEHIND = 16 * MIB  # Output further behind is skipped on a terminal, where it is unreadable.
_CHUNKS_BEFORE_A_LINE = 16


class Followed(Struct, eq=False):
    path: str
    prefix: bytes
    position: int = 0
    last_words: str | None = None  # The line to print after the log, set once the log is whole.


class Printer:
    """The methods return at once, and what they are given is printed in order."""

    def __init__(self) -> None:
        self._is_terminal = terminal.is_terminal(sys.stderr)
        self._tasks = deque[Callable[[], object]]()
        self._followed: list[Followed] = []
        self._wake = threading.Event()
        self._is_closing, self._is_line_open = False, False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks or self._followed)

    def line(self, text: str) -> None:
        self._soon(partial(self._line_after_logs, text))

    def whole(self, path: str, before: str, after: str, most_bytes: int | None = None) -> None:
        """Print a log in one piece, between two texts that are printed as they are."""
        self._soon(partial(self._whole, path, before, after, most_bytes))

    def follow(self, path: str, prefix: str) -> Followed:
        log = Followed(path, terminal.encoded(sys.stderr, prefix))
        self._soon(partial(self._followed.append, log))
        return log

    def finish(self, log: Followed, last_words: str) -> None:
        self._soon(partial(setattr, log, "last_words", last_words))

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join()

    def _soon(self, task: Callable[[], object]) -> None:
        self._tasks.append(task)
        self._wake.set()

    def _work(self) -> None:
        while True:
            self._wake.clear()
            is_last = self._is_closing
            while self._tasks:
                self._tasks[0]()
                self._tasks.popleft()
            if self._copy_some():
                continue
            if is_last:
                self._write_on_new_line(b"")
                return
            self._wake.wait((0.02 if self._is_terminal else 0.1) if self._followed else None)

    def _copy_some(self) -> bool:
        """Copy a piece of each log, so that none holds up the others."""
        has_copied = False
        for log in list(self._followed):
            if self._copy_piece(log):
                has_copied = True
            elif log.last_words is not None:
                self._write_line(log.last_words)
                self._followed.remove(log)
        return has_copied

    def _copy_piece(self, log: Followed) -> bool:
        data = b""
        with suppress(OSError), open(log.path, "rb", buffering=0) as file:
            behind = os.fstat(file.fileno()).st_size - log.position
            if self._is_terminal and behind > MOST_BEHIND:
                log.position += behind - CHUNK
                self._write_line(_left_out(behind - CHUNK))
            data = os.pread(file.fileno(), CHUNK, log.position)
        if log.prefix and (b"\n" in data or (log.last_words is None and len(data) < CHUNK)):
            data = data[: data.rfind(b"\n") + 1]  # The rest waits for the end of its line.
        log.position += len(data)
        if log.prefix and data:
            lines = data.removesuffix(b"\n").replace(b"\n", b"\n" + log.prefix)
            data = log.prefix + lines + b"\n"
        self._write(data)
        return bool(data)

    def _line_after_logs(self, text: str) -> None:
        for _ in range(_CHUNKS_BEFORE_A_LINE):
            if not self._copy_some():
                break
        self._write_line(text)

    def _whole(self, path: str, before: str, after: str, most_bytes: int | None) -> None:
        self._write_on_new_line(before.encode(errors="replace"))
        log = Followed(path, b"")
        with suppress(OSError):
            if most_bytes and (excess := os.path.getsize(path) - most_bytes) > 0:
                log.position = excess
                self._write_line(_left_out(excess))
        while self._copy_piece(log):
            pass
        self._write_on_new_line(after.encode(errors="replace"))

    def _write_line(self, text: str) -> None:
        self._write_on_new_line(terminal.encoded(sys.stderr, text + "\n"))

    def _write_on_new_line(self, data: bytes) -> None:
        self._write(b"\n" + data if self._is_line_open else data)

    def _write(self, data: bytes) -> None:
        self._is_line_open = not data.endswith(b"\n") if data else self._is_line_open
        while data:
            try:
                data = data[os.write(2, data) :]
            except BlockingIOError:
                select.select([], [2], [])
            except OSError:  # The reader has left.
                return


def _left_out(size: int) -> str:
    return f"yurt: left out {format_size(size)}; 'yurt logs' has it all"
