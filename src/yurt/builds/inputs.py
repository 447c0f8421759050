"""Gives each attempt of a step the whole of its stdin."""

import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from yurt.base import procfs
from yurt.base.streams.replays import Replay, replay_for

_STDIN = 9  # Where step.sh has its stdin while it waits for a reply.
_SHELLS_OWN = {0, 1, 2, 7, 8, _STDIN}


class StepInput:
    """A file is rewound, and a pipe is replayed. A terminal or /dev/null needs neither."""

    def __init__(self, pid: int, scratch: Path, *, is_read: bool) -> None:
        self._pid, self._scratch = pid, scratch
        self._start: int | None = None  # A file's position at the first attempt.
        self._source: int | None = None  # yurt's own descriptor of a pipe or socket.
        self._replay: Replay | None = None
        self._is_socket = False
        if not is_read:
            return
        path = f"/proc/{pid}/fd/{_STDIN}"
        facts = os.stat(path)
        self._is_socket = stat.S_ISSOCK(facts.st_mode)
        if stat.S_ISREG(facts.st_mode):
            self._start = self._position()
        elif stat.S_ISFIFO(facts.st_mode):
            self._source = _open_unless_ended(path)
        elif self._is_socket and os.path.samestat(facts, os.fstat(0)):
            self._source = os.dup(0)  # A socket cannot be opened, but this one is yurt's own.

    @property
    def is_open_ended(self) -> bool:
        """Whether the caller may still write to it, perhaps in answer to what the step prints."""
        return self._is_socket or self._source is not None

    @property
    def obstacle(self) -> str | None:
        """Why another attempt could not have all of it."""
        if self._is_socket and self._source is None:
            return "its stdin is a socket, which yurt cannot replay; give it </dev/null or a file"
        return self._replay.obstacle if self._replay else None

    def open(self) -> str:
        """The shell commands that make it the stdin of the next attempt."""
        if self._source is not None:
            # Made late, so that a step holds no more descriptors while it waits for room.
            self._replay = self._replay or replay_for(self._source, self._scratch)
            return f"exec <{procfs.path_to(self._replay.open())}; "
        if self._start is not None and self._position() != self._start:
            # sh cannot seek, but it can open the file again and skip what came before.
            return f'exec </proc/self/fd/0; "$yurt_head" -c {self._start} >/dev/null; '
        return ""

    def close(self) -> None:
        """End the attempt."""
        if self._replay:
            self._replay.close()

    def release(self) -> None:
        """Let go of the input, after the last attempt."""
        if self._replay:
            self._replay.release()
        if self._source is not None:
            os.close(self._source)

    def _position(self) -> int:
        return procfs.descriptor_info(self._pid, _STDIN).position


def _open_unless_ended(pipe: str) -> int | None:
    """Pass over a pipe that is empty and has no writer, as make gives to most of its jobs."""
    source, poller = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), select.poll()
    poller.register(source, select.POLLIN)
    if poller.poll(0) != [(source, select.POLLHUP)]:
        return source
    os.close(source)
    return None


def other_positions(pid: int) -> dict[int, int]:
    """The positions in files that a waiting shell passes on besides its streams, as by `3>FILE`."""
    positions = {}
    with suppress(OSError):
        for number in set(procfs.descriptors_of(pid)) - _SHELLS_OWN:
            with suppress(OSError):
                info = procfs.descriptor_info(pid, number)
                if os.path.isfile(f"/proc/{pid}/fd/{number}") and not info.flags & os.O_CLOEXEC:
                    positions[number] = info.position
    return positions
