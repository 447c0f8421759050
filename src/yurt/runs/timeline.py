"""Where a run's time went: what each job did when, and the chain of jobs that set its length."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from yurt.model.engines import is_remote
from yurt.model.reasons.reason import ROOM_WAITS, Why
from yurt.model.results import AttemptResult, JobResult, Kind, RunResult, Waits
from yurt.model.states import Outcome, Status

MOST_RANKED = 500


class Phase(StrEnum):
    NEEDS = "needs"
    TURN = "turn"  # A wait for a lock, max_parallel, a pool or a retry.
    ROOM = "room"
    STARTUP = "startup"
    RUN = "run"
    HELD = "held"  # Its command stood still, until there was memory for it.


class Span(Struct, frozen=True, gc=False):
    phase: Phase
    start: float
    end: float
    outcome: Outcome | None = None  # Only a `run` that has ended has one.
    attempt: int | None = None  # For `run` and `held`, its index among the job's attempts.


class Timeline(Struct, kw_only=True):
    """A run since it was last begun or resumed. Times are Unix times."""

    start: float
    end: float
    critical_path: list[str]
    """The job that ended last, after the job that it last waited for, and so on."""
    seconds: dict[Phase, float]
    """How the jobs of the critical path spent their time."""
    turns: list[str]
    """The locks and the like that they waited for, the most frequent first."""
    retry_seconds: float
    """The part of their running that was in attempts which were then repeated."""
    held_seconds: float
    """The time for which any of the run's jobs were held, summed."""
    thrown_away_seconds: float
    """The running of all the attempts that were killed for memory."""
    longest_on_path: list[tuple[str, float]]
    longest: list[str]
    largest: list[str]
    """The jobs with the highest peaks."""


def timeline_of(run: RunResult, now: float) -> Timeline:
    start = (run.resumed or run.started).timestamp()
    end = now
    if run.ended:
        end = run.ended.timestamp()
    elif run.killed:  # Draw up to its last sign of life.
        end = max([start, *(_end_of(attempt) for job in run.jobs for attempt in job.attempts)])

    def once_ready(job: JobResult) -> list[Span]:
        return [span for span in spans_of(job, run, start, end) if span.phase is not Phase.NEEDS]

    ends: dict[str, float] = {}
    durations: dict[str, float] = {}
    held = thrown_away = 0.0
    for job in run.jobs:
        spans = once_ready(job)
        for span in spans:
            if span.phase is Phase.HELD:
                held += span.end - span.start
            elif span.outcome in (Outcome.OOM, Outcome.EVICTED):
                thrown_away += span.end - span.start
        if spans or (job.ready and job.ready.timestamp() >= start):
            ends[job.name] = spans[-1].end if spans else _ready(job, start)
        if ran := _seconds_run(spans):
            durations[job.name] = ran
    path = _critical_path(run, ends)
    seconds, retried = dict.fromkeys(list(Phase)[1:], 0.0), 0.0
    since = start
    for job in path:
        spans = once_ready(job)
        for span in spans:  # A wait for the job before it has been counted as that job's time.
            seconds[span.phase] += max(0.0, span.end - max(span.start, since))
        since = ends[job.name]
        retried += _seconds_run([span for span in spans if span.attempt != spans[-1].attempt])
    on_path = ((job.name, durations[job.name]) for job in path if job.name in durations)
    turns = Counter(job.turn.cause for job in path if job.turn)
    peaks = {job.name: job.peak_bytes for job in run.jobs if job.peak_bytes}
    return Timeline(
        start=start,
        end=end,
        critical_path=[job.name for job in path],
        seconds=seconds,
        turns=[cause for cause, _ in turns.most_common(3)],
        retry_seconds=retried,
        held_seconds=held,
        thrown_away_seconds=thrown_away,
        longest_on_path=heapq.nlargest(3, on_path, key=lambda pair: pair[1]),
        longest=heapq.nlargest(MOST_RANKED, durations, key=durations.__getitem__),
        largest=heapq.nlargest(MOST_RANKED, peaks, key=peaks.__getitem__),
    )


def spans_of(job: JobResult, run: RunResult, start: float, end: float) -> list[Span]:
    """What the job did between those times, in order."""
    spans, at = [], start
    for span in _spans(job, run, start, end):
        # A span begins where the one before ended at the earliest, whatever the rounding.
        begins, ends = max(span.start, at), min(span.end, end)
        if ends > begins or (span.phase is Phase.RUN and span.start >= start):
            at = max(begins, ends)
            spans.append(Span(span.phase, begins, at, span.outcome, span.attempt))
    return spans


def _spans(job: JobResult, run: RunResult, start: float, end: float) -> Iterator[Span]:
    wait, until = _final_wait(job, run, end)
    if wait is Why.NEEDS:
        yield Span(Phase.NEEDS, start, end)
        return
    at = ready = _ready(job, start)
    since = job.waiting_since.timestamp() if job.waiting_since else start
    # What a job waited for before it joined the queue for room.
    before_room = Phase.TURN if job.turn else Phase.STARTUP
    is_starting = wait is Why.NODE or (wait and job.status is Status.RUNNING)
    is_needs_due = bool(job.needs and job.ready)
    for index, attempt in enumerate(job.attempts):
        started, waits = attempt.started.timestamp(), attempt.waits or Waits()
        if is_needs_due and started >= start:  # An earlier attempt is from before a resume.
            is_needs_due = False
            yield Span(Phase.NEEDS, start, min(ready, started))
        yield Span(before_room, at, started - waits.room)
        if is_starting and attempt is job.attempts[-1]:
            # An attempt's own `waits` are known only once its command has begun.
            placed = max(since, started) if is_remote(run.engine) else started
            placed = until if wait is Why.NODE else placed
            yield Span(Phase.ROOM, started - waits.room, placed)
            yield Span(Phase.STARTUP, placed, until)
            return
        placed = started + waits.placement
        ended = end if attempt.outcome is None else _end_of(attempt)
        yield Span(Phase.ROOM, started - waits.room, placed)
        yield Span(Phase.STARTUP, placed, placed + waits.startup)
        yield from _command_spans(attempt, index, placed + waits.startup, ended)
        at, before_room = max(at, ended), Phase.TURN
    if is_needs_due:
        yield Span(Phase.NEEDS, start, ready)
    if wait in ROOM_WAITS or wait is Why.FILES:
        yield Span(before_room, at, since)
        yield Span(Phase.STARTUP if wait is Why.FILES else Phase.ROOM, max(at, since), until)
    elif wait:
        yield Span(Phase.TURN, at, until)


def _command_spans(attempt: AttemptResult, index: int, began: float, end: float) -> Iterator[Span]:
    """The command's running, with the holds that broke it up."""
    at = began
    for hold in attempt.holds:
        since = min(began + hold.at, end)
        yield Span(Phase.RUN, at, since, attempt.outcome, index)
        at = end if hold.seconds is None else min(since + hold.seconds, end)
        yield Span(Phase.HELD, since, at, None, index)
    if at < end or not attempt.holds:
        yield Span(Phase.RUN, at, end, attempt.outcome, index)


def _final_wait(job: JobResult, run: RunResult, end: float) -> tuple[Why | None, float]:
    """What keeps the job's command from beginning, or did until it was cancelled; and how long."""
    if job.last_wait:
        return job.last_wait.kind, job.last_wait.until.timestamp()
    if run.may_run(job) and job.reason_kind not in (Why.FINISHING, Why.MEMORY):
        return job.reason_kind, end
    return None, end


def _seconds_run(spans: list[Span]) -> float:
    return sum(span.end - span.start for span in spans if span.phase is Phase.RUN)


def _ready(job: JobResult, start: float) -> float:
    return job.ready.timestamp() if job.ready else start


def _end_of(attempt: AttemptResult) -> float:
    waits = attempt.waits or Waits()
    length = (attempt.seconds or 0) + waits.memory
    if attempt.seconds is None and attempt.holds:  # Its last hold is its last sign of life.
        length = attempt.holds[-1].at + (attempt.holds[-1].seconds or 0)
    return attempt.started.timestamp() + waits.placement + waits.startup + length


def _critical_path(run: RunResult, ends: dict[str, float]) -> list[JobResult]:
    # A job that runs comes after one that still waits, and the later in the file wins a tie.
    jobs = sorted(
        (job for job in run.jobs if job.name in ends),
        key=lambda job: (ends[job.name], job.status is Status.RUNNING),
    )
    times = [ends[job.name] for job in jobs]
    ranks = {name: rank for rank, job in enumerate(jobs) for name in (job.name, job.family)}
    path: dict[str, JobResult] = {}
    rank = len(jobs) - 1
    while rank >= 0 and (job := jobs[rank]).name not in path:
        path[job.name] = job
        if run.kind is Kind.BUILD:
            # Only the build tool knows a step's needs. The step that ended just before stands in.
            rank = bisect_right(times, _ready(job, 0.0)) - 1
        else:
            awaited = [*job.needs, job.turn.after] if job.turn and job.turn.after else job.needs
            rank = max((ranks[name] for name in awaited if name in ranks), default=-1)
    return list(reversed(path.values()))
