"""A helper that notices this process's end, by a pipe that the kernel closes however it dies."""

import os
import signal
from collections.abc import Iterable, Mapping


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
