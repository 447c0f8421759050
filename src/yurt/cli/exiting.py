"""Ending as a shell expects: a shell stops its script only if the program died of the Ctrl-C."""

import atexit
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def shares_session_with_parent() -> bool:
    """Whether a Ctrl-C can have reached both this process and its parent."""
    with suppress(OSError):
        return os.getsid(os.getppid()) == os.getsid(0)
    return False


def is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def leave(status: int) -> NoReturn:
    """End the process. A negative status is a signal to die of."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # yurt's core would replace the job's.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status  # PID 1 does not die of its own signals.
    # Skip the interpreter's teardown, which only frees memory and takes a twentieth of a short run.
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
