"""The end of a run: each job that deserves a word, and what to do next."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Container

from msgspec.structs import replace

from yurt.base.faults import place
from yurt.base.printing import first_few
from yurt.base.units import format_duration, format_size, spell_size
from yurt.cli import terminal
from yurt.config.locate import nearest_file
from yurt.config.project import Project
from yurt.model.environment import for_cached_job
from yurt.model.jobs import Job
from yurt.model.reasons.reason import Why
from yurt.model.results import FAILING, AttemptResult, JobResult, RunResult
from yurt.model.states import Outcome, Status
from yurt.runs import wording
from yurt.store import logs

TAIL_LINES = 10
MOST_JOBS = 30
WIDEST_HEADING = 40
_ByCause = defaultdict[str | None, list[JobResult]]  # By the job whose failure skipped them.


def summary(
    result: RunResult, project: Project, shown: Container[str] = (), *, names_run: bool = False
) -> str:
    """`shown` are the jobs whose output the reader has seen already.

    The commands that it suggests mean the latest run, unless it `names_run`.
    """
    which = (f" --run {result.run}" if names_run else "") + file_flag(project)
    skipped = _ByCause(list)
    for job in result.jobs:
        if job.status is Status.SKIPPED:
            skipped[job.reason_job].append(job)
    failed = _alike([job for job in result.jobs if job.status in FAILING])
    helped = [
        job
        for job in result.jobs
        if job.status is Status.SUCCEEDED and (_was_retried(job) or _has_grown(job))
    ]
    entries = [(job, *_helped(job, project)) for job in helped[:MOST_JOBS]]
    entries += [
        (jobs[0], *_failed(jobs, project, skipped, which, is_shown=jobs[0].name in shown))
        for jobs in failed[:MOST_JOBS]
    ]
    lines = ["", _laid_out(entries)] if entries else []
    if unlisted := sum(map(len, failed[MOST_JOBS:])) + len(helped[MOST_JOBS:]):
        lines.append(f"and {unlisted} more; see: yurt show {result.run}")
    lines += [
        f"{job.name} did not run: {job.reason}"
        for job in result.jobs
        if result.ok and job.status is Status.SKIPPED and job.name in result.selection
    ]
    lines += [*wording.cost_of_shortage(result.jobs), totals(result)]
    if not result.ok and result.file:
        lines.append(f"resume with: yurt run --resume{which}")
    return "\n".join(lines)


def _was_retried(job: JobResult) -> bool:
    """A job that `--resume` repeated after a success has not been retried."""
    return len(job.attempts) > 1 and job.attempts[-2].outcome is not Outcome.OK


def _has_grown(job: JobResult) -> bool:
    return any(
        part.growth for last in job.attempts[-1:] for part in (last, *last.services.values())
    )


def _alike(failed: list[JobResult]) -> list[list[JobResult]]:
    """Group the jobs that ended in the same way, with the same output."""
    groups: dict[object, list[JobResult]] = {}
    for job in failed:
        last = job.attempts[-1] if job.attempts else None
        output = last and logs.identity(last.culprit.log)
        key: object = job.name
        if last and output:
            key = output, wording.ending(last), job.reason, job.allowed_failure
        groups.setdefault(key, []).append(job)
    return list(groups.values())


def _laid_out(entries: list[tuple[JobResult, str, list[str]]]) -> str:
    """Each job's notes beside its name and headline, or below them where that leaves no room."""
    indent = max(len(job.name) for job, *_ in entries) + max(len(text) for _, text, _ in entries)
    rows, lines = [], []
    for job, headline, notes in entries:
        heading = [job.name, terminal.tinted(headline, job.status)]
        rows += [[*heading, notes[0]], *(["", "", note] for note in notes[1:])]
        lines += ["  ".join(heading), *(f"    {note}" for note in notes if note)]
    return terminal.columns(rows) if indent <= WIDEST_HEADING else "\n".join(lines)


def totals(result: RunResult) -> str:
    counts = Counter(job.status for job in result.jobs)
    of_them = {
        Status.SUCCEEDED: (sum(job.cached for job in result.jobs), "cached"),
        Status.FAILED: (sum(job.allowed_failure for job in result.jobs), "allowed"),
    }
    remarks = {status: f" ({count} {word})" for status, (count, word) in of_them.items() if count}
    parts = ", ".join(
        f"{counts[status]} {status}{remarks.get(status, '')}" for status in Status if counts[status]
    )
    has_length = result.ended and result.has_begun and not result.killed
    took = f" in {format_duration(result.seconds)}" if has_length else ""
    status = terminal.tinted(result.status, result.status)
    return f"run {result.run} {status}{took}: {parts or 'no jobs'}"


def _helped(result: JobResult, project: Project) -> tuple[str, list[str]]:
    """A job that succeeded once it had grown or been retried."""
    tries = result.attempts if _was_retried(result) else result.attempts[-1:]
    *earlier, last = tries
    peak = f"peak {format_size(last.peak_bytes)}" if last.peak_bytes else ""
    course = wording.growth_and_holds_with_services(last)
    notes = ["; ".join(filter(None, [wording.earlier_causes(earlier), *course, peak]))]
    headline = f"ok on attempt {last.number}" if earlier else "ok"
    if not (job := project.jobs.get(result.name)):
        return headline, notes
    own = _growth_as_retries(tries)
    was_raised = last.memory_bytes > own[0].memory_bytes
    if job.worker.declared and (was_raised or (last.peak_bytes or 0) > job.worker.declared):
        notes.append(_size_hint(job, project, own))
    for name, service in job.service_jobs().items():
        attempts = _growth_as_retries([one.services[name] for one in tries if name in one.services])
        if service.worker.memory and any(attempt.outcome is Outcome.OOM for attempt in attempts):
            notes.append(f"for {name}, {_size_hint(service, project, attempts)}")
    return headline, notes


def _growth_as_retries(attempts: list[AttemptResult]) -> list[AttemptResult]:
    """yurt learns from the size that an attempt grew from as if it had been killed at that size."""
    retries = []
    for attempt in attempts:
        if attempt.growth:
            size = attempt.growth[0].from_bytes
            sizes = {"memory_bytes": size, "limit_bytes": size}
            retries.append(replace(attempt, outcome=Outcome.OOM, growth=[], **sizes))
        retries.append(attempt)
    return retries


def _size_hint(job: Job, project: Project, attempts: list[AttemptResult]) -> str:
    from yurt.sizing.advice import advice_from  # It brings the whole reader of files with it.

    size = min(
        advice_from(job, attempts) or attempts[-1].memory_bytes,
        job.worker.memory_max.total(job.worker.cpu) if job.worker.memory_max else 2**62,
    )
    key = "memory"
    if job.worker.memory and job.worker.memory.per_cpu:
        key, size = "memory_per_cpu", round(size / job.worker.cpu)
    where = place(project.file or "", job.memory_site.line if job.memory_site else job.line)
    command = f"yurt sizes --write{file_flag(project)}"
    return f"set {key}: {spell_size(size)} ({where}), or run: {command}"


def _failed(
    alike: list[JobResult], project: Project, skipped: _ByCause, which: str, *, is_shown: bool
) -> tuple[str, list[str]]:
    result, *others = alike
    effects = [f"the same for: {_by_family(others)}"] if others else []
    if dependents := [dependent for job in alike for dependent in skipped[job.name]]:
        effects.append(f"skipped because of it: {_by_family(dependents)}")
    if result.allowed_failure:
        effects.append("it is allowed to fail")
    if not result.attempts or result.attempts[-1].decision_kind is not result.reason_kind:
        return "not started", [*(result.reason or "").split("; "), *effects]
    *earlier, last = result.attempts
    headline = wording.cause(last)
    if (last.outcome is Outcome.EXIT and not last.failed_service) or result.status is Status.PAUSED:
        headline = f"{result.status}, {headline}"
    decision = result.reason or ""
    job = project.jobs.get(result.name)
    if job and last.failed_service:
        job = job.service_jobs().get(last.failed_service)
    if job and result.reason_kind is Why.MEMORY_MAX:
        site = job.memory_max_site or job.memory_site
        decision += f" ({place(project.file or '', site.line if site else job.line)})"
    notes = [last.detail] if last.detail else []
    if not (notes and result.reason_kind is Why.NOT_RETRIED):
        notes.append(decision)
    if course := wording.growth_and_holds_with_services(last):
        notes.append("; ".join(course))
    if before := wording.earlier_causes(earlier):
        notes.append(f"before that: {before}")
    service = f" --service {last.failed_service}" if last.failed_service else ""
    lines, is_whole = ([], True) if is_shown and not service else logs.tail(last.culprit.log, 8192)
    tail = [line[:300] for line in lines[-TAIL_LINES:]]
    notes += [f"> {line}" for line in tail]
    if not is_whole or tail != lines:
        command = f"yurt logs {shlex.quote(result.name)}{service}{which}"
        notes.append(f"whole log: {command}")
    if job and job.control.cache and last.outcome is Outcome.EXIT:
        notes += _variables_hint(job, last)
    return headline, notes + effects


def _variables_hint(job: Job, attempt: AttemptResult) -> list[str]:
    """Names the variables that a cached job lacked, if its script or output speaks of any."""
    given = for_cached_job(os.environ, job.worker.pass_env).keys() | job.worker.env.keys()
    words = re.findall(r"\b[A-Z]\w{2,}", "\n".join([*job.command, *logs.tail(attempt.log)[0]]))
    kept = sorted((os.environ.keys() & words) - given - {"PWD"})
    if not kept:
        return []
    fix = f"it lacked your {first_few(kept)}; list what it needs under pass_env"
    return [f"a cached job gets only a few of your variables: {fix}"]


def _by_family(jobs: list[JobResult]) -> str:
    sizes = Counter(job.family for job in jobs)
    names = {job.family: job.name for job in jobs}
    names |= {family: f"{family} ({size} jobs)" for family, size in sizes.items() if size > 1}
    return first_few(list(names.values()), 8)


def file_flag(project: Project) -> str:
    if project.file is None or project.file == nearest_file():
        return ""
    return f" -f {shlex.quote(place(project.file))}"
