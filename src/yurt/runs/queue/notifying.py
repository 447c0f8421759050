"""`--notify`: a command that hears of a run's end, however that came."""

import json
import os
import signal
import subprocess
import sys

import msgspec

from yurt.base.errors import Say
from yurt.base.units import format_duration
from yurt.files import codec
from yurt.machine.lifeline import WaitingShell
from yurt.model.results import RunResult
from yurt.runs.queue.work import Submission
from yurt.store.queue import QueueFiles
from yurt.store.store import Store

PATIENCE_SECONDS = 600.0
_AFTER_DEATH = 'trap "" HUP INT TERM; read -r _; sleep 1; exec "$@"'
_ATTEND = (
    "import pathlib, sys; from yurt.runs.queue import starting;"
    "starting.attend_to(starting.QueueFiles(pathlib.Path(sys.argv[1])))"
)


def notify(command: str, result: RunResult, say: Say) -> None:
    """Its output goes to this process's stderr."""
    text = json.dumps(msgspec.to_builtins(result), indent=2) + "\n"
    with subprocess.Popen(
        ["/bin/sh", "-c", command],
        stdin=subprocess.PIPE,
        stdout=2,
        env=os.environ | {"YURT_RUN": result.run, "YURT_STATUS": result.status.value},
        start_new_session=True,
    ) as process:
        try:
            process.communicate(text.encode(), timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            say(f"the --notify command was killed after {format_duration(PATIENCE_SECONDS)}")
            return
    if process.returncode:
        say(f"the --notify command failed, with status {process.returncode}")


def forget(store: Store, files: QueueFiles, run: int) -> None:
    """Remove all that was kept for the run. Hold its lock."""
    with store.transaction():
        store.queue.remove(run)
        files.remove(run)


class Promise:
    """A foreground run's notice. If this process dies, the background process sends it."""

    def __init__(self, store: Store, command: str, say: Say) -> None:
        self._store, self._files, self._say = store, QueueFiles(store.folder), say
        self._command = command
        self._made: tuple[int, int, WaitingShell] | None = None

    def make(self, run: int) -> None:
        # The process of an earlier try may still be sending its notice.
        if (lock := self._files.take(run)) is None:
            return
        submission = Submission.from_here()
        submission.notify = self._command
        with self._store.transaction():
            self._store.queue.add(run, None)
            self._files.write(run, codec.encode(submission))
        command = [sys.executable, "-P", "-c", _ATTEND, str(self._store.folder)]
        self._made = run, lock, WaitingShell(_AFTER_DEATH, "yurt-notify", *command, env=os.environ)

    def keep(self, run: int) -> None:
        notify(self._command, self._store.runs.result(run), self._say)
        if self._made:
            forget(self._store, self._files, run)
            os.close(self._made[1])
            self._made[2].dismiss()
