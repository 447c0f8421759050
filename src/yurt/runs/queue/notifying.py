"""`--notify`: a command that hears of a run's end, however that came."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec

from yurt.base.errors import Say
from yurt.base.units import format_duration
from yurt.engines.masking import masker_of
from yurt.files import codec
from yurt.machine.lifeline import WaitingShell
from yurt.model.results import RunResult
from yurt.runs.queue.work import Submission
from yurt.store.queue import QueueFiles
from yurt.store.store import Store

PATIENCE_SECONDS = 600.0
MOST_OUTPUT_BYTES = 2**20
_AFTER_DEATH = 'trap "" HUP INT TERM; read -r _; sleep 1; exec "$@"'
_ATTEND = (
    "import pathlib, sys; from yurt.runs.queue import starting;"
    "starting.attend_to(starting.QueueFiles(pathlib.Path(sys.argv[1])))"
)


def notify(command: str, result: RunResult, secrets: set[str], say: Say) -> None:
    """Its output goes to this process's stderr, once it has ended."""
    text = json.dumps(msgspec.to_builtins(result), indent=2) + "\n"
    with (
        open(os.memfd_create("notify"), "w+b") as output,  # It must work on a full disk too.
        subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"YURT_RUN": result.run, "YURT_STATUS": result.status.value},
            start_new_session=True,
        ) as process,
    ):
        try:
            process.communicate(text.encode(), timeout=PATIENCE_SECONDS)
            problem = process.returncode and f"failed, with status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            problem = f"was killed after {format_duration(PATIENCE_SECONDS)}"
        printed, masker = os.pread(output.fileno(), MOST_OUTPUT_BYTES, 0), masker_of(secrets)
    with suppress(OSError):
        os.write(2, masker.mask(printed) if masker else printed)
    if problem:
        say(f"the --notify command {problem}")


def forget(store: Store, files: QueueFiles, run: int) -> None:
    """Remove all that was kept for the run. Hold its lock."""
    with store.transaction():
        store.queue.remove(run)
        files.remove(run)


class Promise:
    """A foreground run's notice. If this process dies, the background process sends it."""

    def __init__(self, store: Store, command: str, secrets: set[str], say: Say) -> None:
        self._store, self._files, self._say = store, QueueFiles(store.folder), say
        self._command, self._secrets = command, secrets
        self._made: tuple[int, int, WaitingShell] | None = None

    def make(self, run: int) -> None:
        # The process of an earlier try may still be sending its notice.
        if (lock := self._files.take(run)) is None:
            return
        submission = Submission.from_here()
        submission.notify, submission.secrets = self._command, self._secrets
        with self._store.transaction():
            self._store.queue.add(run, None)
            self._files.write(run, codec.encode(submission))
        command = [sys.executable, "-P", "-c", _ATTEND, str(self._store.folder)]
        self._made = run, lock, WaitingShell(_AFTER_DEATH, "yurt-notify", *command, env=os.environ)

    def keep(self, run: int) -> None:
        notify(self._command, self._store.runs.result(run), self._secrets, self._say)
        if self._made:
            forget(self._store, self._files, run)
            os.close(self._made[1])
            self._made[2].dismiss()
