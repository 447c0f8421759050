"""The background process. It starts when there is work, and ends when there is none.

It is two processes, since one that has SQLite open must not fork. The child decides what starts
(`dispatching.py`). The parent has yurt imported already, and forks a process for each run.
"""

import asyncio
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import yurt.engines.local.engine  # noqa: F401  Each run would import it again.
from yurt.runs.queue.carrying_out import carry_out
from yurt.runs.queue.dispatching import dispatch
from yurt.store.database import default_state_dir
from yurt.store.queue import QueueFiles

_MESSAGE_BYTES = 32


def main() -> None:
    lock, *session = map(int, sys.argv[1:])
    for descriptor in (lock, *session):
        os.set_inheritable(descriptor, False)
    # The caller may have ignored some. A shutdown must kill a run, which then goes on later.
    for number in signal.valid_signals() - {
        signal.SIGKILL,
        signal.SIGSTOP,
        signal.SIGPIPE,
        signal.SIGXFSZ,
    }:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sys.stdin.read()
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))  # Each run gets its submitter's.
    files, (ours, theirs) = (
        QueueFiles(default_state_dir()),
        socket.socketpair(type=socket.SOCK_SEQPACKET),
    )
    if not os.fork():
        ours.close()
        _only(lambda: asyncio.run(dispatch(files, lock, theirs, partial(_ask, theirs))))
    theirs.close()
    os.close(lock)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ConnectionError):
        while message := ours.recv(_MESSAGE_BYTES):
            _fork_for(files, ours, *map(int, message.split()))
            ours.send(b".")


def _ask(channel: socket.socket, run: int, is_hopeless: bool) -> None:
    """Return once a process has the run's lock. Raises ConnectionError."""
    channel.send(b"%d %d" % (run, is_hopeless))
    if not channel.recv(_MESSAGE_BYTES):
        raise ConnectionResetError


def _fork_for(files: QueueFiles, channel: socket.socket, run: int, is_hopeless: int) -> None:
    if (lock := files.take(run)) is None:
        return
    with suppress(BlockingIOError):  # With too few processes, it counts as a run that died.
        if not os.fork():
            channel.close()
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _only(partial(carry_out, files, run, lock, is_hopeless=bool(is_hopeless)))
    os.close(lock)


def _only(work: Callable[[], object]) -> NoReturn:
    """A forked process must never return into its parent's loop."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
