"""A job's life under any order of events, with a stand-in for the scheduler."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yurt.model.reasons import causes, verdicts, waits
from yurt.model.reasons.reason import Reason, Why
from yurt.model.states import Status
from yurt.policy.jobs import lifecycle as life
from yurt.policy.jobs.lifecycle import (
    TRANSITIONS,
    IllegalTransition,
    JobCommand,
    JobPhase,
    Lifecycle,
)

RETRY = Reason(Why.RETRY, "retrying")
NODE = Reason(Why.NODE, "waits for a node")
EVENTS = [
    life.Submitted(),
    life.Submitted(not_before=5),
    life.Submitted(recovers=True),
    life.Waiting(waits.FILES),
    life.Waiting(NODE),
    life.GatesPassed(),
    life.DelayPassed(),
    life.Admitted(),
    life.Began(),
    life.Retried(RETRY),
    life.Retried(RETRY, not_before=5),
    life.Concluded(Status.SUCCEEDED),
    life.Concluded(Status.FAILED, verdicts.NOT_RETRIED),
    life.Stopped(causes.CANCELLED),
]
# What each command takes, and what gives it back: a command, or the event that answers it.
TAKES = {
    JobCommand.PASS_GATES: "wait",
    JobCommand.SLEEP: "wait",
    JobCommand.REQUEST_ROOM: "request",
    JobCommand.START_ATTEMPT: "attempt",
    JobCommand.RECOVER_ATTEMPT: "attempt",
}
FREES = {
    JobCommand.CANCEL_WAIT: "wait",
    life.GatesPassed: "wait",
    life.DelayPassed: "wait",
    JobCommand.WITHDRAW_REQUEST: "request",
    life.Admitted: "request",
    JobCommand.CLOSE_ATTEMPT: "attempt",
}
HOLDS = {
    JobPhase.BLOCKED: [],
    JobPhase.GATED: ["wait"],
    JobPhase.BACKING_OFF: ["wait"],
    JobPhase.QUEUED: ["request"],
    JobPhase.STARTING: ["attempt"],
    JobPhase.RUNNING: ["attempt"],
    JobPhase.ENDED: [],
}


def after(*events):
    job = Lifecycle()
    for event in events:
        job.handle(event, 0)
    return job


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_a_job_holds_just_what_its_phase_says_and_ends_once(random):
    job, held, seen, is_stopped, passed = Lifecycle(), Counter(), [], False, 0
    for _ in range(30):
        legal = [event for event in EVENTS if type(event) in TRANSITIONS[job.phase]]
        weights = [1 if isinstance(it, life.Concluded | life.Stopped) else 6 for it in legal]
        (event,) = random.choices(legal, weights)
        result = job.status if job.phase is JobPhase.ENDED else None
        commands = job.handle(event, 0)
        if result:
            assert (commands, job.status) == ([], result)
            continue
        is_stopped |= isinstance(event, life.Stopped)
        passed += isinstance(event, life.GatesPassed)
        for step in (type(event), *commands):
            held.subtract([FREES[step]] if step in FREES else [])
            held.update([TAKES[step]] if step in TAKES else [])
            assert all(0 <= count <= 1 for count in held.values())
            if step in (JobCommand.START_ATTEMPT, JobCommand.RECOVER_ATTEMPT):
                assert (passed, is_stopped) == (1, False)
                passed = 0
        seen += commands
        assert list(held.elements()) == HOLDS[job.phase]
        has_result = job.status not in (Status.PENDING, Status.RUNNING)
        assert seen.count(JobCommand.FINISH) == (job.phase is JobPhase.ENDED) == has_result


@pytest.mark.parametrize("event", [life.Admitted(), life.Began(), life.Retried(RETRY)])
def test_an_event_out_of_its_phase_is_a_bug(event):
    for job in after(), after(life.Stopped(causes.CANCELLED)), after(life.Submitted()):
        with pytest.raises(IllegalTransition):
            job.handle(event, 0)


def test_a_job_is_pending_while_it_waits_for_a_node():
    job = after(life.Submitted(), life.GatesPassed(), life.Admitted(), life.Waiting(NODE))
    assert job.status is Status.PENDING
    job.handle(life.Began(), 0)
    assert (job.status, job.reason) == (Status.RUNNING, None)


def test_a_result_in_the_grace_period_stands_but_a_retry_does_not():
    stopped = life.Submitted(), life.GatesPassed(), life.Admitted(), life.Stopped(causes.CANCELLED)
    assert after(*stopped, life.Concluded(Status.SUCCEEDED)).status is Status.SUCCEEDED
    job = after(*stopped, life.Retried(RETRY))
    assert (job.status, job.reason) == (Status.CANCELLED, causes.CANCELLED)


def test_a_retry_is_explained_by_its_verdict_once_it_has_passed_its_gates():
    first = life.Submitted(), life.GatesPassed(), life.Admitted()
    job = after(
        *first, life.Retried(RETRY, not_before=5), life.Waiting(waits.FILES), life.GatesPassed()
    )
    assert (job.phase, job.reason) == (JobPhase.BACKING_OFF, RETRY)
    job.handle(life.DelayPassed(), 5)
    assert job.reason == waits.ROOM
