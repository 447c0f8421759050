"""yurt's exit statuses, and ending as a shell expects.

A shell stops its script only if the program died of the Ctrl-C.
"""

import atexit
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from yurt.model.states import Outcome

FAILED, BAD_INPUT, BROKEN, INTERRUPTED = 1, 2, 3, 130
EXEC_FAILED = 125  # `exec` and `build` pass their command's status on, so this stands apart.

_BY_OUTCOME = {Outcome.OOM: 137, Outcome.EVICTED: 137, Outcome.TIMEOUT: 124}


def status_of_command(
    outcome: Outcome | None, code: int | None, killed_by: int | None, received: dict[int, bool]
) -> int:
    """The status to exit with, or minus a signal that yurt must die of, as the command did.

    `received` has each signal that yurt got, and whether its whole process group did.
    """
    # Only a shell that got the INT as well needs to see a death, to stop its script.
    fatal = [number for number, to_group in received.items() if to_group or number != signal.SIGINT]
    if outcome is Outcome.CANCELLED:
        return -signal.SIGINT if signal.SIGINT in fatal else INTERRUPTED
    if outcome is Outcome.EXIT and killed_by and killed_by in fatal:
        return -killed_by
    if outcome is Outcome.EXIT and code is None:  # A service beside it has failed.
        return EXEC_FAILED
    if outcome in (Outcome.OK, Outcome.EXIT):
        return code or 0
    return _BY_OUTCOME.get(outcome or Outcome.LOST, EXEC_FAILED)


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
