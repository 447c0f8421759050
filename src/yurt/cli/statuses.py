"""yurt's own exit statuses."""

import signal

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
