import signal
from typing import Any

import click
from msgspec.structs import replace

from yurt.cli import one_command, options, terminal
from yurt.cli.exiting import EXEC_FAILED, status_of_command
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult
from yurt.model.states import Outcome, Status
from yurt.runs import wording
from yurt.runs.exec.command import execute
from yurt.scheduler.observer import Observer
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import JobState
from yurt.store.store import Store


@click.command("exec", context_settings={"allow_interspersed_args": False})
@one_command.flags
@click.option(
    "--hold-output/--live-output",
    default=None,
    help="Pass on only the last attempt's stdout and stderr; or hold nothing back, though a retry "
    "may then repeat it. Default: with --memory-max, stdout is held if it is a pipe or a "
    "shared file.",
)
@options.engine_flags
def command(hold_output: bool | None, **flags: Any) -> int:
    """Run one command in one worker.

    It has the caller's streams, signals and environment. With --memory-max it gets more memory
    while it runs, and is retried if it is killed all the same. Otherwise it runs once.
    A retry gets the whole of stdin again, and only the last attempt's stdout is kept.
    On Nomad, what it changes below the current folder comes back.

    Exits with the command's status, or 137 out of memory, 124 timed out, 125 bad usage or yurt's
    own failure.

    \b
    Examples:
      yurt exec --memory 2GB -- make -j4
      yurt exec --name link --memory 4GB --memory-max 16GB -- ninja app
    """
    request = replace(one_command.request_from(**flags), holds_output=hold_output)
    signals = Signals()
    try:
        with Store() as store:
            result = execute(store, request, _Remarks(retries=request.retries), signals)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    if result.status is Status.CANCELLED:
        return status_of_command(Outcome.CANCELLED, None, None, signals.received)
    last = result.jobs[0].attempts[-1]
    if last.outcome is Outcome.EXIT and last.exit_code == 0 and last.detail:
        return EXEC_FAILED  # The command succeeded, but its files did not come back.
    return status_of_command(last.outcome, last.exit_code, last.signal, signals.received)


class _Remarks(Observer):
    """Speaks only of what the command cannot say itself."""

    def __init__(self, *, retries: bool) -> None:
        self._retries = retries
        self._told: set[Why] = set()

    def notice(self, message: str) -> None:
        terminal.notice(message)

    def held_up(self, state: JobState, reason: Reason) -> None:
        # Speak once of a wait, again if no job's end will help, and once of a hold.
        topic = reason.kind if reason.kind in (Why.ROOM_NEVER_FREED, Why.MEMORY) else Why.ROOM
        if topic not in self._told:
            self._told.add(topic)
            self.notice(f"{state.name} {reason}")

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None:
        if attempt.left_behind:
            self.notice(f"{state.name}: {wording.leftovers(attempt.left_behind)}")
        is_plain = not self._retries or attempt.decision_kind in (None, Why.NOT_RETRIED)
        if attempt.outcome is Outcome.EXIT and (attempt.exit_code is None or attempt.detail):
            is_plain = False
        if is_plain and attempt.outcome in (Outcome.OK, Outcome.EXIT, Outcome.CANCELLED):
            return
        text = wording.ending(attempt if self._retries else replace(attempt, decision=None))
        if attempt.outcome is Outcome.OOM and not (self._retries or attempt.failed_service):
            text += "; raise --memory, or give --memory-max to retry with more"
        elif attempt.outcome is Outcome.EVICTED and not self._retries:
            text += ", as memory ran out around it; give --memory-max to run it again"
        self.notice(f"{state.name}: {text}")
