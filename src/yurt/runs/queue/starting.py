"""Starts the background process, so that it outlives the terminal and the login."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from yurt.machine import lifeline, placement
from yurt.machine.cgroups.mounts import hierarchies
from yurt.machine.nesting import enclosing_job
from yurt.store.queue import BACKGROUND, QueueFiles

MODULE = "yurt.runs.queue.background"
# It serves all of the user's later work too, so it must keep none of this caller's secrets.
_KEPT = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONPATH", "PYTHONHOME", "YURT_DEBUG")


def is_inside_a_job() -> bool:
    """A process that is started there ends with that job, and has only its share."""
    return enclosing_job(hierarchies()) is not None


def attend_to(files: QueueFiles) -> None:
    """Wake the background process, or start it if there is work. Raises OSError."""
    files.wake()
    if not files.is_unattended() or is_inside_a_job():
        return
    if (lock := files.take(BACKGROUND)) is None:
        return
    with ExitStack() as stack:
        kept = [lock]
        if placement.is_in_login_session():
            kept.append(lifeline.hold_session_open())
        for descriptor in kept:
            stack.callback(os.close, descriptor)
        env = {name: os.environ[name] for name in _KEPT if name in os.environ}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", MODULE, *map(str, kept)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=stack.enter_context((files.state / "queue.log").open("wb")),
            env=env | {"YURT_STATE_DIR": str(files.state)},
            pass_fds=kept,
            cwd="/",
            start_new_session=True,
        )
    assert process.stdin
    with (
        process.stdin
    ):  # It waits for the end of its input, and so forks nothing until it is moved.
        home = Path(f"queue-{os.urandom(6).hex()}")
        placement.place_lasting(process.pid, home, "yurt queue")
    process.returncode = 0  # Nobody is to wait for it.
