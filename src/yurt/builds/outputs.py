"""Holds back what a step prints until its last attempt, so that it appears once."""

import asyncio
import os
import re
import stat
from contextlib import suppress

from yurt.base.terminals import open_terminal
from yurt.base.units import GIB, format_size
from yurt.builds.channel import Files, Shell, path_to

MOST_BYTES = GIB  # Or a step that prints for ever would fill the disk.
_TAIL_BYTES = 4096
_CHUNK = 1 << 16
_DIFFERS = "its caller had read part of it before it was killed, and it then printed something else"


class HeldOutput:
    """In a file for each of the step's streams, or in one if they are the same."""

    def __init__(
        self,
        files: Files,
        shell: Shell,
        *,
        may_reopen: bool,
        may_talk: bool,
        announcement: re.Pattern[bytes] | None,
    ) -> None:
        """`may_reopen` says that it may write to /dev/stdout, which would truncate a file."""
        self.problem: str | None = None
        self._flags = shell.flags
        self._stdout = 2 if "joined" in shell.flags else 1
        # yurt cannot write to another process's socket, and its reader may be waiting to answer.
        self.is_live = may_talk and _is_callers_socket(shell.pid, self._stdout)
        numbers = {self._stdout, 2} - ({self._stdout} if self.is_live else set())
        self._streams = {number: _Stream(files) for number in sorted(numbers)}
        self._relays: list[_Relay] = []
        # A stream that is a file stays one, since the step may seek in it.
        self._piped = {
            n for n in numbers if may_reopen and not os.path.isfile(_shown(shell.pid, n))
        }
        if may_talk and not self.is_live:
            self._streams[self._stdout].connect(shell.pid, self._stdout)
        if announcement and 2 in self._streams:
            self._streams[2].connect(shell.pid, 2, announcement)

    def open(self) -> str:
        """The redirections for an attempt."""
        if not self._streams:
            return "2>&1"
        targets = []
        for number, stream in self._streams.items():
            stream.begin()
            is_terminal = f"tty{number}" in self._flags
            if is_terminal or number in self._piped or stream.is_connected:
                self._relays.append(relay := _Relay(stream, is_terminal=is_terminal))
                targets.append(f"{number}>{relay.path}")
            else:
                targets.append(f'{number}>"$yurt_folder/{stream.name}"')
        return " ".join(targets) + (" >&2" if self._stdout == 2 else "")

    def let_through(self) -> None:
        """Stop holding back its stdout, since its caller may be waiting for that to answer."""
        if (stream := self._streams.get(self._stdout)) and stream.is_connected:
            stream.let_through()

    def close(self) -> None:
        while self._relays:
            self.problem = self._relays.pop().close() or self.problem

    def tail(self) -> bytes:
        """Of its stderr."""
        with suppress(OSError, KeyError), open(self._streams[2].path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read()
        return b""

    def check_whole(self) -> None:
        """After its last attempt."""
        if any(stream.has_fallen_short for stream in self._streams.values()):
            self.problem = self.problem or _DIFFERS

    def discard(self) -> None:
        while self._streams:
            self._streams.popitem()[1].discard()

    def pass_on(self, *, only_stderr: bool = False) -> str:
        """The commands with which the step prints it."""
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

    def __init__(self, files: Files) -> None:
        self.name = files.take()
        self.path = f"{files.folder}/{self.name}"
        self._files = files
        self._file: int | None = None  # Open only once yurt itself has to write there.
        self._caller: int | None = None
        self._announcement: re.Pattern[bytes] | None = None
        self._announced: set[bytes] = set()
        self._line = b""
        self._is_let_through = self._is_used = False
        self._written = self._sent = 0

    @property
    def is_connected(self) -> bool:
        return self._caller is not None

    @property
    def has_fallen_short(self) -> bool:
        return self._written < self._sent

    def connect(self, pid: int, number: int, announcement: re.Pattern[bytes] | None = None) -> None:
        """To the step's own stream, if that is a pipe with a reader."""
        path = _shown(pid, number)
        with suppress(OSError):
            if self._caller is None and stat.S_ISFIFO(os.stat(path).st_mode):
                self._caller = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                self._announcement = announcement

    def begin(self) -> None:
        """Keep what the caller has had, to check that the new attempt prints the same."""
        if self._is_used:
            with suppress(FileNotFoundError):
                os.truncate(self.path, self._sent)
        self._is_used, self._written, self._line = True, 0, b""

    def write(self, data: bytes) -> str | None:
        """Gives what is wrong, if anything. Empty data ends the attempt's output."""
        if self._announcement:
            data = self._without_announcements(data, self._announcement)
        if not data:
            return None
        if self._file is None:
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        repeated = data[: max(0, self._sent - self._written)]
        if repeated and os.pread(self._file, len(repeated), self._written) != repeated:
            return _DIFFERS
        while data:
            self._written += (count := os.pwrite(self._file, data, self._written))
            data = data[count:]
        if self._is_let_through:
            self._send()
        if self._written > MOST_BYTES:
            return (
                f"it is over {format_size(MOST_BYTES)}; redirect it inside the step, as in "
                "yurt-step sh -c 'COMMAND >FILE'"
            )
        return None

    def _without_announcements(self, data: bytes, announcement: re.Pattern[bytes]) -> bytes:
        """They go to the caller at once, each only the first time that an attempt makes it."""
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
        return held if data else held + self._line

    def let_through(self) -> None:
        if not self._is_let_through:
            self._is_let_through = True
            self._send()

    def _send(self) -> None:
        assert self._caller is not None
        loop = asyncio.get_running_loop()
        try:
            while self._file is not None and self._sent < self._written:
                self._sent += os.write(self._caller, os.pread(self._file, _CHUNK, self._sent))
        except BlockingIOError:
            loop.add_writer(self._caller, self._send)
            return
        except BrokenPipeError:  # The step's shell meets that too, when it passes on the rest.
            pass
        loop.remove_writer(self._caller)

    def pass_on(self, number: int) -> str:
        self._close()
        with suppress(FileNotFoundError):
            if os.stat(self.path).st_size:
                return f"yurt_pass_on {self.name} {number} {self._sent + 1}; "
        self._files.give_back(self.name)
        return ""

    def discard(self) -> None:
        self._close()
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def _close(self) -> None:
        if self._caller is not None:
            asyncio.get_running_loop().remove_writer(self._caller)
            os.close(self._caller)
        if self._file is not None:
            os.close(self._file)


class _Relay:
    """From a pipe to a stream's file; or from a pseudo-terminal, where a compiler uses colours."""

    def __init__(self, stream: _Stream, *, is_terminal: bool) -> None:
        self._stream = stream
        self._outlet, self._inlet = open_terminal() if is_terminal else os.pipe()
        self.path = os.ttyname(self._inlet) if is_terminal else path_to(self._inlet)
        self._problem: str | None = None
        os.set_blocking(self._outlet, False)
        asyncio.get_running_loop().add_reader(self._outlet, self._pump)

    def close(self) -> str | None:
        """Gives why the file is not whole, if it is not."""
        for _ in range(64):  # Bounded, in case something has escaped and writes on.
            if self._problem or not self._pump():
                break
        if not self._problem:
            self._stop_reading()
            self._write(b"")
        os.close(self._inlet)
        return self._problem

    def _pump(self) -> bool:
        try:
            self._write(os.read(self._outlet, _CHUNK))
        except BlockingIOError:
            return False
        if self._problem:
            self._stop_reading()  # The step's next write fails.
        return True

    def _write(self, data: bytes) -> None:
        try:
            self._problem = self._stream.write(data)
        except OSError as error:
            self._problem = error.strerror

    def _stop_reading(self) -> None:
        asyncio.get_running_loop().remove_reader(self._outlet)
        os.close(self._outlet)


def _shown(pid: int, number: int) -> str:
    """Where step.sh has the step's stream while it waits for a reply."""
    return f"/proc/{pid}/fd/{7 if number == 1 else number}"


def _is_callers_socket(pid: int, number: int) -> bool:
    """As opposed to yurt's own stream, which leads to a log."""
    with suppress(OSError):
        facts = os.stat(_shown(pid, number))
        return stat.S_ISSOCK(facts.st_mode) and not os.path.samestat(facts, os.fstat(number))
    return False
