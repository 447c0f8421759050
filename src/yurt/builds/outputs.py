"""Holds back what a step prints until its last attempt, so that it appears once."""

import asyncio
import os
from contextlib import suppress

from yurt.builds.channel import Files, path_to
from yurt.engines.terminals import open_terminal
from yurt.spec.units import GIB, format_size

MOST_BYTES = GIB  # Or a step that prints for ever would fill the disk.
_TAIL_BYTES = 4096


class HeldOutput:
    """In a file for each of the step's streams, or in one if they are the same."""

    def __init__(self, files: Files, flags: list[str], *, may_reopen: bool) -> None:
        """`may_reopen` says that it may write to /dev/stdout, which would truncate a file."""
        self.problem: str | None = None
        self._files, self._flags, self._may_reopen = files, flags, may_reopen
        self._names: dict[int, str] = {}
        self._relays: list[_Relay] = []

    def open(self) -> str:
        """The redirections for an attempt."""
        targets = []
        for number in (2,) if "joined" in self._flags else (1, 2):
            self._names[number] = name = self._files.take()
            if (is_terminal := f"tty{number}" in self._flags) or self._may_reopen:
                self._relays.append(relay := _Relay(self._path(name), is_terminal=is_terminal))
                targets.append(f"{number}>{relay.path}")
            else:
                targets.append(f'{number}>>"$yurt_folder/{name}"')
        return " ".join(targets) + ("" if 1 in self._names else " >&2")

    def close(self) -> None:
        while self._relays:
            self.problem = self._relays.pop().close() or self.problem

    def tail(self) -> bytes:
        """Of its stderr."""
        with suppress(OSError, KeyError), open(self._path(self._names[2]), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read()
        return b""

    def discard(self) -> None:
        while self._names:
            with suppress(FileNotFoundError):
                os.unlink(self._path(self._names.popitem()[1]))

    def pass_on(self, *, only_stderr: bool = False) -> str:
        """The commands with which the step prints it."""
        commands = ""
        for number, name in self._names.items():
            with suppress(FileNotFoundError):
                if not os.stat(self._path(name)).st_size:
                    self._files.give_back(name)
                elif number == 2 or not only_stderr:
                    commands += f"yurt_pass_on {name} {number}; "
        self._names.clear()
        return commands

    def _path(self, name: str) -> str:
        return f"{self._files.folder}/{name}"


class _Relay:
    """From a pipe to a file; or from a pseudo-terminal, in which a compiler uses colours."""

    def __init__(self, file: str, *, is_terminal: bool) -> None:
        self._file = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._outlet, self._inlet = open_terminal() if is_terminal else os.pipe()
        self.path = os.ttyname(self._inlet) if is_terminal else path_to(self._inlet)
        self._problem: str | None = None
        self._room = MOST_BYTES
        os.set_blocking(self._outlet, False)
        asyncio.get_running_loop().add_reader(self._outlet, self._pump)

    def close(self) -> str | None:
        """Gives why the file is not whole, if it is not."""
        for _ in range(64):  # Bounded, in case something has escaped and writes on.
            if self._problem or not self._pump():
                break
        if not self._problem:
            self._stop_reading()
        os.close(self._inlet)
        os.close(self._file)
        return self._problem

    def _pump(self) -> bool:
        try:
            data = os.read(self._outlet, 1 << 16)
            self._room -= len(data)
            while data:
                data = data[os.write(self._file, data) :]
        except BlockingIOError:
            return False
        except OSError as error:
            self._problem = error.strerror
        if self._room < 0:
            self._problem = (
                f"it is over {format_size(MOST_BYTES)}; redirect it inside the step, as in "
                "yurt-step sh -c 'COMMAND >FILE'"
            )
        if self._problem:
            self._stop_reading()  # The step's next write fails.
        return True

    def _stop_reading(self) -> None:
        asyncio.get_running_loop().remove_reader(self._outlet)
        os.close(self._outlet)
