"""Shells that notice this process's end, by a pipe that the kernel closes however it dies."""

import asyncio
import json
import logging
import os
import select
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from yurt.base.atomic import write_atomically
from yurt.base.procfs import descriptors_of
from yurt.machine import sweep

log = logging.getLogger(__name__)

# Only a shell waits, so that a run that ends properly never pays for a second Python.
_WAIT = 'trap "" HUP INT TERM; read -r _; exec "$@"'
# A trapped signal interrupts `read` just as the end of its input does.
_FORWARD = """
for name in HUP INT QUIT TERM; do trap "again=1; kill -$name $1" $name; done
while again=; read -r _; [ "$again" ]; do :; done
"""
_IGNORE = 'trap "" HUP INT QUIT TERM; read -r _'


class WaitingShell:
    def __init__(
        self,
        script: str,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        closed: Iterable[int] = (),
    ) -> None:
        """Start a script with the pipe as its stdin. `arguments` begin with $0."""
        theirs, self.lifeline = os.pipe()
        actions = [
            (os.POSIX_SPAWN_DUP2, theirs, 0),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 2 if stdout is None else stdout, 1),
            *((os.POSIX_SPAWN_CLOSE, number) for number in closed),
        ]
        command = ["sh", "-c", script, *arguments]
        # A session of its own keeps the terminal's signals from the shell.
        self.pid = os.posix_spawn("/bin/sh", command, env or {}, setsid=True, file_actions=actions)
        os.close(theirs)

    def dismiss(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self.lifeline)


class CleanupProcess(WaitingShell):
    """Ends a run's workers if yurt dies."""

    def __init__(self, home: Path) -> None:
        command = [sys.executable, "-I", "-S", sweep.__file__, str(home)]
        super().__init__(_WAIT, "yurt-cleanup", *command, env=os.environ)
        log.debug("started the cleanup process %d", self.pid)
        self._manifest = home / sweep.MANIFEST
        self._cgroups: list[str] = []
        self._leftovers: dict[str, object] = {"cgroups": self._cgroups}

    def register(self, *, cgroups: Sequence[str] = (), **leftovers: object) -> None:
        """Add to what must be ended; `sweep` gives the keys their meaning."""
        self._cgroups += cgroups
        self._leftovers |= leftovers
        write_atomically(self._manifest, json.dumps(self._leftovers).encode())

    def dismiss(self) -> None:
        """End the leftovers here, from memory, since the state folder may have been removed."""
        sweep.end_leftovers(str(self._manifest.parent), self._leftovers)
        super().dismiss()


class UnitRelay(WaitingShell):
    """A shell that stays in the systemd unit that yurt leaves, for as long as yurt lives.

    The shell passes on the signals by which that unit is stopped. By keeping the unit from being
    empty, it also keeps a login session open, and with it the user's manager that holds yurt's new
    scope. A dependency between the units could do neither, since they may have different managers.
    """

    def __init__(self) -> None:
        # systemd signals the process that it started wherever that is, and once is enough.
        is_main = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
        script = _IGNORE if is_main else _FORWARD
        self._ended, alive = os.pipe()
        super().__init__(script, "relay", str(os.getpid()), stdout=alive, closed=_inherited())
        os.close(alive)

    def die_with_it(self) -> None:
        """SIGKILL cannot be passed on, so while the loop runs, the relay's death stands for it."""
        ended = select.poll()
        ended.register(self._ended)
        if not ended.poll(0):
            asyncio.get_running_loop().add_reader(self._ended, _die)

    def dismiss(self) -> None:
        super().dismiss()
        os.close(self._ended)


def hold_session_open() -> int:
    """Keep a process in this cgroup until every copy of the descriptor is closed."""
    # Read in the background, so that nobody has a child to wait for.
    shell = WaitingShell("cd /; exec 3<&0; read -r _ <&3 &", "relay", closed=_inherited())
    os.waitpid(shell.pid, 0)
    return shell.lifeline


def _inherited() -> list[int]:
    """The descriptors that yurt's caller may have passed down, which a shell must not keep open."""
    return [number for number in descriptors_of("self") if number > 2]


def _die() -> None:
    log.debug("the unit that yurt was started in has been killed")
    os.kill(os.getpid(), signal.SIGKILL)
