"""The process that ends a run's workers if yurt dies."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from yurt.base.atomic import write_atomically
from yurt.machine import sweep
from yurt.machine.lifeline import WaitingShell

log = logging.getLogger(__name__)

# Only a shell waits, so that a run that ends properly never pays for a second Python.
_WAIT = 'trap "" HUP INT TERM; read -r _; exec "$@"'


class CleanupProcess(WaitingShell):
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
