"""yurt's side of the talk with step.sh."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from shutil import which

from yurt.base import procfs

_log = logging.getLogger(__name__)


class Shell:
    """One process that runs step.sh."""

    def __init__(self, pid: int, words: list[str]) -> None:
        """Raises OSError if the process has gone."""
        self.pid = pid
        self._word_count, self.flags = int(words[0]), words[1:]
        self.on_end: Callable[[int], None] | None = None
        self._pipe: int | None = None
        self.prepare_reply()

    def command(self) -> list[str]:
        return procfs.arguments_of(self.pid)[-self._word_count :]

    def is_alive(self) -> bool:
        try:
            procfs.folder_of(self.pid)
        except OSError:
            return False
        return True

    def prepare_reply(self) -> None:
        """Open the shell's pipe as soon as it has asked: later its id may be another process's."""
        self._pipe = os.open(f"/proc/{self.pid}/fd/8", os.O_WRONLY | os.O_NONBLOCK)

    def reply(self, line: str) -> bool:
        """Return False if the shell has gone."""
        _log.debug("to the step in process %d: %s", self.pid, line)
        pipe, self._pipe = self._pipe, None
        if pipe is None:
            return False
        try:
            return bool(os.write(pipe, os.fsencode(line + "\n")))
        except BrokenPipeError:
            return False
        finally:
            os.close(pipe)


class ScratchFiles:
    """Names for files in a build's folder. Most stay empty, and are used again to save time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._empty: list[str] = []
        self._count = 0

    def take(self) -> str:
        if self._empty:
            return self._empty.pop()
        self._count += 1
        return f"file-{self._count}"

    def give_back(self, name: str) -> None:
        self._empty.append(name)

    def sourcing(self, name: str, script: str) -> str:
        """A command that runs the script from a file, since a reply can hold no line break."""
        (self.folder / name).write_bytes(os.fsencode(script))
        return f'. "$yurt_folder/{name}"; '


class Channel:
    """The pipe on which steps ask. Reached through /proc, it outlasts the removal of any folder."""

    def __init__(
        self,
        folder: Path,
        on_new: Callable[[Shell], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        folder.mkdir()
        self.files = ScratchFiles(folder)
        self._requests, self._writer = os.pipe()
        values = {"folder": str(folder), "requests": procfs.path_to(self._writer)}
        for name in ("head", "mkfifo", "rm", "tail"):  # A step may have any PATH.
            values[name] = which(name, path=os.defpath) or which(name) or name
        settings = "".join(f"yurt_{name}={quote(value)}\n" for name, value in values.items())
        #: Shell code that defines the function `yurt_step`.
        self.script = settings + Path(__file__).with_name("step.sh").read_text()
        self._on_new, self.on_error = on_new, on_error
        self._shells: dict[int, Shell] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._requests, self._read)

    def forget(self, shell: Shell) -> None:
        if self._shells.get(shell.pid) is shell:
            del self._shells[shell.pid]

    def close(self) -> None:
        self._loop.remove_reader(self._requests)
        os.close(self._requests)
        os.close(self._writer)

    def _read(self) -> None:
        # Ask for more than a pipe holds. Each line was written whole, so none is split.
        for line in os.read(self._requests, 1 << 17).decode().splitlines():
            try:
                self._take(*line.split())
            except (FileNotFoundError, ProcessLookupError):
                _log.debug("the step that sent '%s' has been killed", line)
            except Exception as error:
                self.on_error(error)

    def _take(self, pid: str, news: str, *words: str) -> None:
        if news == "new":
            self._shells[int(pid)] = shell = Shell(int(pid), list(words))
            self._on_new(shell)
        elif (known := self._shells.get(int(pid))) and known.on_end:
            known.prepare_reply()
            known.on_end(int(words[0]))
