"""The process that ends a run's workers if yurt dies."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from yurt.machine import sweep

log = logging.getLogger(__name__)

# Only a shell waits, so that a run that ends properly never pays for a second Python.
_WAIT = 'trap "" HUP INT TERM; read -r _; exec "$@"'


class CleanupProcess:
    """Holds one end of a pipe, which the kernel closes however this process dies."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._cgroups: list[str] = []
        self._leftovers: dict[str, object] = {"cgroups": self._cgroups}
        theirs, self._lifeline = os.pipe()
        self._pid = os.posix_spawn(
            "/bin/sh",
            [
                "sh",
                "-c",
                _WAIT,
                "yurt-cleanup",
                sys.executable,
                "-I",
                "-S",
                sweep.__file__,
                str(home),
            ],
            os.environ,
            setsid=True,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
        )
        os.close(theirs)
        log.debug("started the cleanup process %d", self._pid)

    def register(self, *, cgroups: Sequence[str] = (), **leftovers: object) -> None:
        """Add to what must be ended; `sweep` gives the keys their meaning."""
        self._cgroups += cgroups
        self._leftovers |= leftovers
        draft = self._home / f"{sweep.MANIFEST}.new"
        draft.write_text(json.dumps(self._leftovers))
        draft.replace(self._home / sweep.MANIFEST)

    def dismiss(self) -> None:
        os.kill(self._pid, 9)
        os.waitpid(self._pid, 0)
        os.close(self._lifeline)
