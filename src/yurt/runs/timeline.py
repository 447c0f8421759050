"""Where a run's time went: what each job did when, and the chain of jobs that set its length."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from enum import StrEnum

from msgspec import Struct

from yurt.model.capabilities import capabilities_of
from yurt.model.results import AttemptResult, JobResult, Kind, RunResult, Waits
from yurt.model.states import Outcome, Status

MOST_RANKED = 500
_ROOM_WORDS = ("for room", " is free", "waits behind", "one_per_node", "submitted at a time")


class Phase(StrEnum):
    NEEDS = "needs"
    TURN = "turn"  # For a lock, max_parallel, a pool, or a retry's wait.
    ROOM = "room"
    STARTUP = "startup"
    RUN = "run"


class Span(Struct, frozen=True, gc=False):
    phase: Phase
    start: float
    end: float
    outcome: Outcome | None = None  # Of a `run` that has ended.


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
    longest_on_path: list[tuple[str, float]]
    longest: list[str]
    largest: list[str]
    """By their peaks."""


def timeline_of(run: RunResult, now: float) -> Timeline:
    start = (run.resumed or run.started).timestamp()
    end = run.ended.timestamp() if run.ended else _last_sign(run, start) if run.killed else now
    ends: dict[str, float] = {}
    durations: dict[str, float] = {}
    for job in run.jobs:
        spans = [each for each in spans_of(job, run, start, end) if each.phase is not Phase.NEEDS]
        if spans or (job.ready and job.ready.timestamp() >= start):
            ends[job.name] = spans[-1].end if spans else _ready(job, start)
        if ran := sum(each.end - each.start for each in spans if each.phase is Phase.RUN):
            durations[job.name] = ran
    path = _critical_path(run, ends)
    seconds, retried = dict.fromkeys(list(Phase)[1:], 0.0), 0.0
    since = start
    for job in path:
        spans = [each for each in spans_of(job, run, start, end) if each.phase is not Phase.NEEDS]
        for each in spans:  # A wait for the job before it has been counted as that job's time.
            seconds[each.phase] += max(0.0, each.end - max(each.start, since))
        since = ends[job.name]
        retried += sum(each.end - each.start for each in spans[:-1] if each.phase is Phase.RUN)
    on_path = ((job.name, durations[job.name]) for job in path if job.name in durations)
    turns = Counter(job.turn.cause for job in path if job.turn)
    measured = (job for job in run.jobs if job.peak_bytes)
    return Timeline(
        start=start,
        end=end,
        critical_path=[job.name for job in path],
        seconds=seconds,
        turns=[cause for cause, _ in turns.most_common(3)],
        retry_seconds=retried,
        longest_on_path=heapq.nlargest(3, on_path, key=lambda each: each[1]),
        longest=heapq.nlargest(MOST_RANKED, durations, key=durations.__getitem__),
        largest=[x.name for x in heapq.nlargest(MOST_RANKED, measured, key=lambda x: x.peak_bytes)],
    )


def spans_of(job: JobResult, run: RunResult, start: float, end: float) -> list[Span]:
    """What it did between those times, in order."""
    spans, at = [], start
    for span in _spans(job, run, start, end):
        # Each begins where the one before ended at the earliest, whatever the rounding.
        begins, ends = max(span.start, at), min(span.end, end)
        if ends > begins or (span.phase is Phase.RUN and span.start >= start):
            spans.append(Span(span.phase, begins, at := max(begins, ends), span.outcome))
    return spans


def _spans(job: JobResult, run: RunResult, start: float, end: float) -> Iterator[Span]:
    is_waiting = job.status is Status.PENDING and not (run.ended or run.killed)
    if job.needs and not job.ready and is_waiting:
        yield Span(Phase.NEEDS, start, end)
        return
    at = ready = _ready(job, start)
    is_needs_due = bool(job.needs and job.ready)
    for attempt in job.attempts:
        started, waits = attempt.started.timestamp(), attempt.waits or Waits()
        if is_needs_due and started >= ready:  # Else it is from before a resume.
            is_needs_due = False
            yield Span(Phase.NEEDS, start, ready)
        is_turn = job.turn or attempt is not job.attempts[0]
        yield Span(Phase.TURN if is_turn else Phase.STARTUP, at, started - waits.room)
        if attempt.outcome is None and job.status is Status.RUNNING and job.reason:
            # The engine says why it has not begun.
            yield Span(Phase.ROOM, started - waits.room, started)
            is_remote = capabilities_of(run.engine).has_scheduler
            yield Span(Phase.ROOM if is_remote else Phase.STARTUP, started, end)
            return
        yield Span(Phase.ROOM, started - waits.room, placed := started + waits.placement)
        yield Span(Phase.STARTUP, placed, began := placed + waits.startup)
        ended = end if attempt.outcome is None else _end_of(attempt)
        yield Span(Phase.RUN, began, ended, attempt.outcome)
        at = max(at, ended)
    if is_needs_due:
        yield Span(Phase.NEEDS, start, ready)
    if is_waiting:
        yield Span(_phase_of(job.reason or ""), at, end)
    elif wait := job.last_wait:
        yield Span(_phase_of(wait.reason), at, wait.until.timestamp())


def _phase_of(reason: str) -> Phase:
    """By the words of the driver, the scheduler and policy.waiting."""
    if any(each in reason for each in _ROOM_WORDS):
        return Phase.ROOM
    return Phase.STARTUP if "files to be read" in reason else Phase.TURN


def _ready(job: JobResult, start: float) -> float:
    return job.ready.timestamp() if job.ready else start


def _end_of(attempt: AttemptResult) -> float:
    waits = attempt.waits or Waits()
    return attempt.started.timestamp() + waits.placement + waits.startup + (attempt.seconds or 0)


def _last_sign(run: RunResult, start: float) -> float:
    return max([start, *(_end_of(attempt) for job in run.jobs for attempt in job.attempts)])


def _critical_path(run: RunResult, ends: dict[str, float]) -> list[JobResult]:
    if not ends:
        return []
    # A job that runs comes after one that still waits, and the later in the file wins a tie.
    jobs = sorted(
        (job for job in run.jobs if job.name in ends),
        key=lambda job: (ends[job.name], job.status is Status.RUNNING),
    )
    before = _step_before(jobs, ends) if run.kind is Kind.BUILD else _last_awaited(jobs)
    path = {jobs[-1].name: (job := jobs[-1])}
    while (earlier := before(job)) and earlier.name not in path:
        path[earlier.name] = job = earlier
    return list(reversed(path.values()))


def _last_awaited(by_end: list[JobResult]) -> Callable[[JobResult], JobResult | None]:
    ranks = {}
    for rank, job in enumerate(by_end):
        ranks[job.name] = ranks[job.name.partition("[")[0]] = rank

    def before(job: JobResult) -> JobResult | None:
        awaited = [*job.needs, job.turn.after] if job.turn and job.turn.after else job.needs
        found = [ranks[name] for name in awaited if name in ranks]
        return by_end[max(found)] if found else None

    return before


def _step_before(
    by_end: list[JobResult], ends: dict[str, float]
) -> Callable[[JobResult], JobResult | None]:
    """Only the build tool knows a step's needs. The step that ended just before stands in."""
    times = [ends[job.name] for job in by_end]

    def before(job: JobResult) -> JobResult | None:
        count = bisect_right(times, _ready(job, 0.0))
        return by_end[count - 1] if count else None

    return before
