"""A job's life, as a state machine: events go in, and commands for the scheduler come out.

    BLOCKED -> GATED -> BACKING_OFF -> QUEUED -> STARTING -> RUNNING -> ENDED
                 ^                                              |
                 +------------------- retry --------------------+

A job passes its gates before each attempt. It backs off only if a retry has been given a delay.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any

from msgspec import Struct

from yurt.model.reasons import waits
from yurt.model.reasons.reason import Reason, Why
from yurt.model.states import Status


class JobPhase(StrEnum):
    BLOCKED = auto()  # Known to the run, but not submitted: it waits for its needs.
    GATED = auto()
    BACKING_OFF = auto()
    QUEUED = auto()  # It waits for room.
    STARTING = auto()  # Its attempt is stored, and the engine has yet to begin the command.
    RUNNING = auto()
    ENDED = auto()


# Events


class Submitted(Struct, frozen=True):
    not_before: float = 0.0
    recovers: bool = False  # A dead yurt started its attempt, which needs no admission.


class Waiting(Struct, frozen=True):
    reason: Reason | None  # None when a job that was held goes on.


class GatesPassed(Struct, frozen=True): ...


class DelayPassed(Struct, frozen=True): ...


class Admitted(Struct, frozen=True): ...


class Began(Struct, frozen=True): ...


class Retried(Struct, frozen=True):
    """An attempt has ended, and another is to follow."""

    reason: Reason
    not_before: float = 0.0


class Concluded(Struct, frozen=True):
    """The job's result is known, from its last attempt, from a gate or from its needs."""

    status: Status
    reason: Reason | None = None


class Stopped(Struct, frozen=True):
    reason: Reason
    at_once: bool = False


Event = (
    Submitted
    | Waiting
    | GatesPassed
    | DelayPassed
    | Admitted
    | Began
    | Retried
    | Concluded
    | Stopped
)


class JobCommand(StrEnum):
    PASS_GATES = auto()
    SLEEP = auto()
    CANCEL_WAIT = auto()  # At a gate, or asleep.
    REQUEST_ROOM = auto()
    WITHDRAW_REQUEST = auto()
    START_ATTEMPT = auto()
    RECOVER_ATTEMPT = auto()
    STOP_ATTEMPT = auto()
    CLOSE_ATTEMPT = auto()  # Store its ending, and release its room.
    FINISH = auto()  # Leave the gates, and tell the caller.


class IllegalTransition(Exception):
    """A bug in yurt: an event came in a phase in which it cannot happen."""


class Lifecycle(Struct, kw_only=True, gc=False):
    """Only `handle` changes the fields. Commands take their arguments from them."""

    reason: Reason | None = None
    phase: JobPhase = JobPhase.BLOCKED
    status: Status = Status.PENDING
    not_before: float = 0.0
    verdict: Reason = waits.RETRY  # Its reason while it backs off.
    queued_at: float = 0.0
    recovers: bool = False
    stop: Stopped | None = None
    ended_unrun: bool = False  # No attempt gave the result.

    @property
    def has_attempt(self) -> bool:
        return self.phase is JobPhase.STARTING or self.phase is JobPhase.RUNNING

    def handle(self, event: Event, now: float) -> list[JobCommand]:
        transition = TRANSITIONS[self.phase].get(type(event))
        if not transition:
            raise IllegalTransition(f"{event} in {self}")
        commands = transition(self, event, now)
        if self.phase is not JobPhase.ENDED:
            runs = self.has_attempt and not (self.reason and self.reason.kind is Why.NODE)
            self.status = Status.RUNNING if runs else Status.PENDING
        return commands


def _submit(job: Lifecycle, event: Submitted, now: float) -> list[JobCommand]:
    job.phase, job.not_before, job.recovers = JobPhase.GATED, event.not_before, event.recovers
    return [JobCommand.PASS_GATES]


def _note_wait(job: Lifecycle, event: Waiting, now: float) -> list[JobCommand]:
    job.reason = event.reason
    return []


def _leave_gates(job: Lifecycle, event: GatesPassed, now: float) -> list[JobCommand]:
    if job.recovers:
        job.phase, job.reason, job.recovers = JobPhase.STARTING, None, False
        return [JobCommand.RECOVER_ATTEMPT]
    if now < job.not_before:
        job.phase, job.reason = JobPhase.BACKING_OFF, job.verdict
        return [JobCommand.SLEEP]
    return _queue(job, DelayPassed(), now)


def _queue(job: Lifecycle, event: DelayPassed, now: float) -> list[JobCommand]:
    job.phase, job.reason, job.queued_at = JobPhase.QUEUED, waits.ROOM, now
    return [JobCommand.REQUEST_ROOM]


def _start(job: Lifecycle, event: Admitted, now: float) -> list[JobCommand]:
    job.phase, job.reason = JobPhase.STARTING, None
    return [JobCommand.START_ATTEMPT]


def _run(job: Lifecycle, event: Began, now: float) -> list[JobCommand]:
    job.phase, job.reason = JobPhase.RUNNING, None
    return []


def _retry(job: Lifecycle, event: Retried, now: float) -> list[JobCommand]:
    if job.stop:
        return _conclude(job, Concluded(Status.CANCELLED), now)
    job.phase, job.verdict, job.not_before = JobPhase.GATED, event.reason, event.not_before
    return [JobCommand.CLOSE_ATTEMPT, JobCommand.PASS_GATES]


def _conclude(job: Lifecycle, event: Concluded, now: float) -> list[JobCommand]:
    commands = [*_ON_LEAVING[job.phase], JobCommand.FINISH]
    job.ended_unrun = not job.has_attempt
    job.phase, job.status, job.reason = JobPhase.ENDED, event.status, event.reason
    if job.stop and event.status is Status.CANCELLED:
        job.reason = job.stop.reason
    return commands


def _cancel(job: Lifecycle, event: Stopped, now: float) -> list[JobCommand]:
    return _conclude(job, Concluded(Status.CANCELLED, event.reason), now)


def _stop_attempt(job: Lifecycle, event: Stopped, now: float) -> list[JobCommand]:
    """The attempt may still succeed or fail in its grace period, and that result stands."""
    job.stop = event
    return [JobCommand.STOP_ATTEMPT]


def _ignore(job: Lifecycle, event: Event, now: float) -> list[JobCommand]:
    return []


_Transition = Callable[[Lifecycle, Any, float], list[JobCommand]]
_OF_AN_ATTEMPT: dict[type, _Transition] = {
    Waiting: _note_wait,
    Retried: _retry,
    Concluded: _conclude,
    Stopped: _stop_attempt,
}
TRANSITIONS: dict[JobPhase, dict[type, _Transition]] = {
    JobPhase.BLOCKED: {Submitted: _submit, Concluded: _conclude, Stopped: _cancel},
    JobPhase.GATED: {
        Waiting: _note_wait,
        GatesPassed: _leave_gates,
        Concluded: _conclude,
        Stopped: _cancel,
    },
    JobPhase.BACKING_OFF: {DelayPassed: _queue, Stopped: _cancel},
    JobPhase.QUEUED: {Waiting: _note_wait, Admitted: _start, Stopped: _cancel},
    JobPhase.STARTING: {Began: _run, **_OF_AN_ATTEMPT},
    JobPhase.RUNNING: _OF_AN_ATTEMPT,
    # These events may have been on their way when the job was cancelled.
    JobPhase.ENDED: dict.fromkeys(
        (Submitted, Waiting, GatesPassed, DelayPassed, Concluded, Stopped), _ignore
    ),
}
_ON_LEAVING: dict[JobPhase, list[JobCommand]] = {
    JobPhase.BLOCKED: [],
    JobPhase.GATED: [JobCommand.CANCEL_WAIT],
    JobPhase.BACKING_OFF: [JobCommand.CANCEL_WAIT],
    JobPhase.QUEUED: [JobCommand.WITHDRAW_REQUEST],
    JobPhase.STARTING: [JobCommand.CLOSE_ATTEMPT],
    JobPhase.RUNNING: [JobCommand.CLOSE_ATTEMPT],
}
