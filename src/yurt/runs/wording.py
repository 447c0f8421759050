"""Attempts and their causes, in words."""

import signal
from collections import Counter
from collections.abc import Iterable

from yurt.base.printing import first_few
from yurt.base.units import counted, format_duration, format_size
from yurt.model.reasons.reason import Why
from yurt.model.results import AttemptResult, JobResult, RunResult
from yurt.model.states import Outcome, Status
from yurt.store.logs import harmless


def cause(attempt: AttemptResult) -> str:
    """How an attempt ended, in a few words."""
    if name := attempt.failed_service:
        how = cause(attempt.culprit) if attempt.outcome is Outcome.OOM else "failed"
        return f"service {name} {how}"
    code = "" if attempt.app_code is None else f", code {attempt.app_code}"
    match attempt.outcome:
        case None:
            return "held" if _is_held(attempt) else "running"
        case Outcome.OK:
            return "ok"
        case Outcome.EXIT:
            return f"exit {attempt.exit_code}{_signal_name(attempt.exit_code)}{code}"
        case Outcome.OOM:
            return f"out of memory at {format_size(attempt.limit_bytes)}{code}"
        case Outcome.TIMEOUT:
            return f"timed out at {format_duration(attempt.timeout or attempt.seconds or 0)}{code}"
        case Outcome.EVICTED:
            peak = attempt.peak_bytes or 0
            is_for_memory = peak > attempt.memory_bytes or (peak and not attempt.detail)
            return "evicted" + (f" at {format_size(peak)}" if is_for_memory else "")
        case Outcome.START_FAILED:
            return "could not start"
    return attempt.outcome.value


def _signal_name(code: int | None) -> str:
    try:
        return f" (as for {signal.Signals((code or 0) - 128).name})"
    except ValueError:
        return ""


def size_of(attempt: AttemptResult) -> str:
    size = format_size(attempt.memory_bytes)
    return size if attempt.limit_bytes == attempt.memory_bytes else f"auto {size}"


def ending(attempt: AttemptResult, asides: Iterable[str] = ()) -> str:
    """How an attempt ended and what follows, on one line. The `asides` go between the two."""
    if attempt.outcome is Outcome.OK:
        peak = f", peak {format_size(attempt.peak_bytes)}" if attempt.peak_bytes else ""
        return "; ".join([f"ok in {format_duration(attempt.seconds or 0)}{peak}", *asides])
    detail = f" ({attempt.detail})" if attempt.detail else ""
    return "; ".join(filter(None, [cause(attempt) + detail, *asides, attempt.decision]))


def growth_and_holds(attempt: AttemptResult) -> list[str]:
    """Its many small steps of growth as one change, and the holds that have ended as one time."""
    phrases = []
    if growth := attempt.growth:
        first, last = format_size(growth[0].from_bytes), format_size(growth[-1].to_bytes)
        phrases.append(f"grew from {first} to {last}")
    if seconds := _seconds_held(attempt):
        count = sum(hold.seconds is not None for hold in attempt.holds)
        times = f" {count} times," if count > 1 else ""
        before = " before" if _is_held(attempt) else ""
        phrases.append(f"was held{before}{times} for {format_duration(seconds)}")
    return phrases


def growth_and_holds_with_services(attempt: AttemptResult) -> list[str]:
    return growth_and_holds(attempt) + [
        f"service {name} {phrase}"
        for name, service in attempt.services.items()
        for phrase in growth_and_holds(service)
    ]


def cost_of_shortage(jobs: list[JobResult], noun: str = "job") -> list[str]:
    """A line for the time that holds took, and one for the time that kills threw away, if any."""
    lines = []
    held = Counter({job.name: sum(map(_longest_held, job.attempts)) for job in jobs})
    times = {job.name: "still held" for job in jobs if any(map(_is_held, job.attempts))}
    for name, seconds in (+held).most_common():
        times.setdefault(name, format_duration(seconds))
    if times:
        named = first_few([f"{name} ({time})" for name, time in times.items()])
        lines.append(f"{counted(len(times), noun)} held for memory: {named}")
    killed = [
        attempt.seconds or 0.0
        for job in jobs
        for attempt in job.attempts
        if attempt.outcome in (Outcome.OOM, Outcome.EVICTED)
    ]
    if lost := sum(killed):
        kills = counted(len(killed), "kill")
        lines.append(f"{kills} for memory threw away {format_duration(lost)} of work")
    return lines


def time_in_queue(run: RunResult) -> str | None:
    """How long a run that has left the queue was in it, and why."""
    if not (run.submitted and run.has_begun and (run.after or run.queue_wait)):
        return None
    seconds = ((run.resumed or run.started) - run.submitted).total_seconds()
    text = f"queued for {format_duration(seconds)}"
    if run.after:
        text += f", to follow run {' and '.join(run.after)}"
    return f"{text}; its last reason there: {run.queue_wait}" if run.queue_wait else text


def _is_held(attempt: AttemptResult) -> bool:
    return not attempt.outcome and bool(attempt.holds) and attempt.holds[-1].seconds is None


def _longest_held(attempt: AttemptResult) -> float:
    """A job gets nowhere while its service is held, and the two may be held at once."""
    return max(map(_seconds_held, (attempt, *attempt.services.values())))


def _seconds_held(attempt: AttemptResult) -> float:
    return attempt.waits.memory if attempt.waits else 0.0


def leftovers(programs: list[str]) -> str:
    counts = Counter(programs)
    names = (name + (f" ({count})" if count > 1 else "") for name, count in counts.most_common(5))
    listed = harmless(", ".join(names))
    return f"ended {counted(counts.total(), 'process')} that it left running: {listed}"


def earlier_causes(attempts: list[AttemptResult]) -> str:
    """A list such as 'out of memory at 200 MiB, 400 MiB; exit 75 (3 times)'."""
    sizes, others = [], Counter[str]()
    for attempt in attempts:
        if attempt.outcome is Outcome.OOM and not attempt.failed_service:
            sizes.append(format_size(attempt.limit_bytes))
        elif attempt.outcome is not Outcome.OK:
            others[cause(attempt)] += 1
    parts = [f"out of memory at {', '.join(sizes)}"] if sizes else []
    parts += [f"{text} ({count} times)" if count > 1 else text for text, count in others.items()]
    return "; ".join(parts)


def remark(attempt: AttemptResult, job: JobResult | None = None) -> str:
    """The words beside an attempt or a service, in a table that has its size, peak and time."""
    if job and attempt.outcome is None and job.reason_kind in (Why.NODE, Why.STARTUP):
        return "not started" if job.reason_kind is Why.NODE else "starting"
    left = f"; {leftovers(attempt.left_behind)}" if attempt.left_behind else ""
    asides = growth_and_holds(attempt)
    is_ok = attempt.outcome is Outcome.OK
    return ("; ".join(["ok", *asides]) if is_ok else ending(attempt, asides)) + left


def further_reason(job: JobResult) -> str | None:
    """The job's reason, unless its last attempt says as much."""
    if not job.attempts or job.cached:
        return job.reason or ""
    last = job.attempts[-1]
    told = Why.INTERRUPTED if last.interrupted else last.decision_kind
    return None if job.status is Status.SUCCEEDED or job.reason_kind is told else job.reason
