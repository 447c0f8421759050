"""Gives each attempt of a step the whole of its stdin."""

import os
import select
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from yurt.base.kernel_files import read
from yurt.builds.channel import Shell, path_to

if TYPE_CHECKING:
    from yurt.runs.exec.replay import PipeInput

_SHOWN_AS = 9  # While it waits for a reply, step.sh has its stdin there.
_SHELLS_OWN = {0, 1, 2, 7, 8, _SHOWN_AS}


class Input:
    """One that is not read, or cannot be read twice and need not be, as a terminal."""

    #: A pipe or socket that is still open, and down which its caller may answer what it prints.
    is_open_ended = False

    def open(self) -> str:
        """Commands that make it the stdin of an attempt."""
        return ""

    def close(self) -> None:
        """The attempt has ended."""

    def release(self) -> None:
        """No attempt follows."""

    @property
    def obstacle(self) -> str | None:
        """Why another attempt could not have all of it."""
        return None


class _File(Input):
    def __init__(self, pid: int) -> None:
        self._facts = f"/proc/{pid}/fdinfo/{_SHOWN_AS}"
        self._start = self._position()

    def open(self) -> str:
        if self._position() == self._start:
            return ""
        # sh cannot seek, but it can open the file again and skip what came before.
        return f'exec </proc/self/fd/0; "$yurt_head" -c {self._start} >/dev/null; '

    def _position(self) -> int:
        with open(self._facts) as facts:
            return int(facts.readline().split()[1])


class _Pipe(Input):
    is_open_ended = True

    def __init__(self, source: int, scratch: Path, *, is_socket: bool) -> None:
        self._source, self._scratch, self._is_socket = source, scratch, is_socket
        self._replay: PipeInput | None = None
        self._is_open = False

    def open(self) -> str:
        from yurt.runs.exec.replay import PipeInput  # Most builds are spared this import.

        self._replay = self._replay or PipeInput(
            self._source, self._scratch, is_socket=self._is_socket
        )
        reader, self._is_open = self._replay.open(), True
        return f"exec <{path_to(reader)}; "

    def close(self) -> None:
        if self._replay and self._is_open:
            self._is_open = False
            self._replay.close()

    def release(self) -> None:
        if self._replay:
            self._replay.release()
        os.close(self._source)

    @property
    def obstacle(self) -> str | None:
        return self._replay.obstacle if self._replay else None


class _Socket(Input):
    is_open_ended = True

    @property
    def obstacle(self) -> str:
        return "its stdin is a socket, which yurt cannot replay; give it </dev/null or a file"


def stdin_of(shell: Shell, scratch: Path) -> Input:
    path = f"/proc/{shell.pid}/fd/{_SHOWN_AS}"
    facts = os.stat(path)
    if stat.S_ISREG(facts.st_mode):
        return _File(shell.pid)
    if stat.S_ISSOCK(facts.st_mode):  # It cannot be opened, but may be yurt's own.
        is_ours = os.path.samestat(facts, os.fstat(0))
        return _Pipe(os.dup(0), scratch, is_socket=True) if is_ours else _Socket()
    if not stat.S_ISFIFO(facts.st_mode):
        return Input()
    source, poller = os.open(path, os.O_RDONLY | os.O_NONBLOCK), select.poll()
    poller.register(source, select.POLLIN)
    if poller.poll(0) == [(source, select.POLLHUP)]:  # make gives most of its jobs such a one.
        os.close(source)
        return Input()
    return _Pipe(source, scratch, is_socket=False)


def other_positions(pid: int) -> dict[int, int]:
    """Of the files that a waiting shell passes on besides its streams, as after `3>FILE`."""
    positions = {}
    with suppress(OSError):
        for number in set(map(int, os.listdir(f"/proc/{pid}/fd"))) - _SHELLS_OWN:
            if os.path.isfile(f"/proc/{pid}/fd/{number}"):
                _, position, _, flags, *_ = read(f"/proc/{pid}/fdinfo/{number}").split() or [""] * 4
                if flags and not int(flags, 8) & os.O_CLOEXEC:
                    positions[number] = int(position)
    return positions
