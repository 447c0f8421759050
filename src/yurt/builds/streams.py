"""Gives each attempt of a step its whole stdin, and holds back what it prints until the last."""

import asyncio
import os
import re
import select
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from yurt.base import procfs
from yurt.base.streams.captures import HELD_BYTES
from yurt.base.streams.pump import CHUNK, Pump
from yurt.base.streams.replays import Replay, replay_for
from yurt.base.streams.spool import Spool
from yurt.base.tails import read_tail
from yurt.base.units import format_size
from yurt.builds.channel import ScratchFiles, Shell

_STDIN = 9  # Where step.sh has its stdin while it waits for a reply.
_SHELLS_OWN = {0, 1, 2, 7, 8, _STDIN}
_TAIL_BYTES = 4096
_TOO_LARGE = (
    f"it is over {format_size(HELD_BYTES)}; redirect it inside the step, as in "
    "yurt-step sh -c 'COMMAND >FILE'"
)
_DIFFERS = "its caller had read part of it before it was killed, and it then printed something else"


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
        """Whether the caller may still write input, perhaps in answer to what the step prints."""
        return self._is_socket or self._source is not None

    @property
    def obstacle(self) -> str | None:
        """Why another attempt could not have the whole input."""
        if self._is_socket and self._source is None:
            return "its stdin is a socket, which yurt cannot replay; give it </dev/null or a file"
        return self._replay.obstacle if self._replay else None

    def open(self) -> str:
        """The shell commands that set up the stdin of the next attempt."""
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


class HeldOutput:
    """A file for each of the step's streams, or one for both if they lead to the same place."""

    def __init__(
        self,
        files: ScratchFiles,
        shell: Shell,
        *,
        may_reopen: bool,
        may_talk: bool,
        announcement: re.Pattern[bytes] | None,
    ) -> None:
        """`may_reopen` says that the step may write to /dev/stdout, which would truncate a file."""
        self.problem: str | None = None
        self._stdout = 2 if "joined" in shell.flags else 1
        # yurt cannot write to another process's socket, and its reader may be waiting to answer.
        self.is_live = may_talk and _is_callers_socket(shell.pid, self._stdout)
        self._streams = {
            number: _Stream(
                files,
                is_terminal=f"tty{number}" in shell.flags,
                # A stream that is a file stays one, since the step may seek in it.
                is_piped=may_reopen and not os.path.isfile(_shown(shell.pid, number)),
            )
            for number in sorted({self._stdout, 2})
            if not (self.is_live and number == self._stdout)
        }
        if may_talk and not self.is_live:
            self._streams[self._stdout].connect(shell.pid, self._stdout)
        if announcement and 2 in self._streams:
            self._streams[2].connect(shell.pid, 2, announcement)

    def open(self) -> str:
        """The redirections for an attempt."""
        if not self._streams:
            return "2>&1"
        targets = " ".join(f"{number}>{stream.open()}" for number, stream in self._streams.items())
        return f"{targets} >&2" if self._stdout == 2 else targets

    def let_through(self) -> None:
        """Stop holding back stdout, since the step's caller may need it in order to answer."""
        if stream := self._streams.get(self._stdout):
            stream.let_through()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
            self.problem = self.problem or stream.problem

    def tail(self) -> bytes:
        """The end of the step's stderr."""
        stderr = self._streams.get(2)
        return read_tail(stderr.path, _TAIL_BYTES).data if stderr else b""

    def check_whole(self) -> None:
        """Check that the last attempt printed all that the caller has already had."""
        if any(stream.has_fallen_short for stream in self._streams.values()):
            self.problem = self.problem or _DIFFERS

    def discard(self) -> None:
        while self._streams:
            self._streams.popitem()[1].discard()

    def pass_on(self, *, only_stderr: bool = False) -> str:
        """The commands with which the step prints what was held."""
        commands = ""
        for number, stream in self._streams.items():
            if number == 2 or not only_stderr:
                commands += stream.pass_on(number)
            else:
                stream.discard()
        self._streams = {}
        return commands


class _Stream:
    """What a step has printed to one stream, and how much of that its caller has had."""

    def __init__(self, files: ScratchFiles, *, is_terminal: bool, is_piped: bool) -> None:
        self._name = files.take()
        self.path = f"{files.folder}/{self._name}"
        #: Why the file is not whole.
        self.problem: str | None = None
        self._files, self._is_terminal, self._is_piped = files, is_terminal, is_piped
        self._pump: Pump | None = None
        self._spool: Spool | None = None  # Open only once yurt itself has to write to the file.
        self._caller: int | None = None
        self._announcement: re.Pattern[bytes] | None = None
        self._announced: set[bytes] = set()
        self._line = b""
        self._is_let_through = self._is_used = False
        self._sent = 0

    @property
    def has_fallen_short(self) -> bool:
        return self._spool is not None and self._spool.size < self._sent

    def connect(self, pid: int, number: int, announcement: re.Pattern[bytes] | None = None) -> None:
        """Open the step's own stream, if that is a pipe with a reader."""
        path = _shown(pid, number)
        with suppress(OSError):
            if self._caller is None and stat.S_ISFIFO(os.stat(path).st_mode):
                self._caller = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                self._announcement = announcement

    def open(self) -> str:
        """The path for the next attempt to write to, as a word for the shell."""
        if self._is_used:
            # Keep what the caller has had, to check that the new attempt prints the same.
            with suppress(FileNotFoundError):
                os.truncate(self.path, self._sent)
        self._is_used, self._line = True, b""
        if self._spool:
            self._spool.size = 0
        if not (self._is_terminal or self._is_piped or self._caller is not None):
            return f'"$yurt_folder/{self._name}"'
        # A compiler uses colours only on a terminal.
        self._pump = pump = Pump(self._take, is_terminal=self._is_terminal)
        pump.start()
        return os.ttyname(pump.writer) if self._is_terminal else procfs.path_to(pump.writer)

    def close(self) -> None:
        """End the attempt."""
        if self._pump:
            self._pump.close()
            self._pump = None
            if not self.problem:
                self._keep(self._line)

    def _take(self, data: bytes) -> None:
        if self._announcement:
            data = self._without_announcements(data, self._announcement)
        self._keep(data)
        if self.problem and self._pump:
            self._pump.hang_up()

    def _keep(self, data: bytes) -> None:
        if not data:
            return
        try:
            if not self._spool:
                file = FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
                self._spool = Spool(file, HELD_BYTES, too_large=_TOO_LARGE)
            repeated = data[: max(0, self._sent - self._spool.size)]
            if repeated and self._spool.read(self._spool.size, len(repeated)) != repeated:
                self.problem = _DIFFERS
            elif self._spool.append(data):
                self.problem = self._spool.problem
            elif self._is_let_through:
                self._send()
        except OSError as error:
            self.problem = error.strerror

    def _without_announcements(self, data: bytes, announcement: re.Pattern[bytes]) -> bytes:
        """Send announcements to the caller at once, but none that an earlier attempt has made."""
        assert self._caller is not None
        *lines, self._line = (self._line + data).split(b"\n")
        held = b""
        for line in lines:
            if line not in self._announced and announcement.fullmatch(line):
                with suppress(BlockingIOError, BrokenPipeError):
                    os.write(self._caller, line + b"\n")
                    self._announced.add(line)
            if line not in self._announced:
                held += line + b"\n"
        return held

    def let_through(self) -> None:
        if self._caller is not None and not self._is_let_through:
            self._is_let_through = True
            self._send()

    def _send(self) -> None:
        assert self._caller is not None
        loop = asyncio.get_running_loop()
        try:
            while self._spool and self._sent < self._spool.size:
                self._sent += os.write(self._caller, self._spool.read(self._sent, CHUNK))
        except BlockingIOError:
            loop.add_writer(self._caller, self._send)
            return
        except BrokenPipeError:  # The step's shell meets that too, when it passes on the rest.
            pass
        loop.remove_writer(self._caller)

    def pass_on(self, number: int) -> str:
        self._release()
        with suppress(FileNotFoundError):
            if os.stat(self.path).st_size:
                return f"yurt_pass_on {self._name} {number} {self._sent + 1}; "
        self._files.give_back(self._name)
        return ""

    def discard(self) -> None:
        self._release()
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def _release(self) -> None:
        self.close()
        if self._caller is not None:
            asyncio.get_running_loop().remove_writer(self._caller)
            os.close(self._caller)
        if self._spool:
            self._spool.close()


def _shown(pid: int, number: int) -> str:
    """Where step.sh has the step's stream while it waits for a reply."""
    return f"/proc/{pid}/fd/{7 if number == 1 else number}"


def _is_callers_socket(pid: int, number: int) -> bool:
    """Whether the stream is a socket other than yurt's own, which leads to a log."""
    with suppress(OSError):
        facts = os.stat(_shown(pid, number))
        return stat.S_ISSOCK(facts.st_mode) and not os.path.samestat(facts, os.fstat(number))
    return False
