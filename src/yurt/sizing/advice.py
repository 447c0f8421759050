"""Declared, used and advised sizes, side by side."""

import math
from collections.abc import Container, Iterable

from msgspec import Struct

from yurt.base.units import GIB
from yurt.config.project import Project
from yurt.model.jobs import Job
from yurt.model.results import AttemptResult
from yurt.policy.sizing.jobs import RECENT, JobHistory, advice_reason, advised_size, safe_limit
from yurt.policy.sizing.steps import StepHistory
from yurt.policy.sizing.values import Measurement, SizeKey
from yurt.sizing.rewrite import jobs_by_site, most_demanding
from yurt.store.learned import Learned


class Advice(Struct, kw_only=True):
    name: str
    runs: int
    declared_bytes: int | None = None  # Not set for `auto`.
    used_bytes: int | None  # The highest recent peak.
    advised_bytes: int | None
    reason: str | None = None  # Why the advice is higher than the peaks alone would make it.
    too_small_bytes: int | None  # A size at which it ran out, with no success since.
    failed_bytes: int | None = None  # The largest size at which it has ever run out.
    recent_peaks: list[int]
    declared_cpu: float | None = None
    used_cpu: float | None = None
    advised_cpu: float | None = None
    saved_gib_hours: float = 0.0  # Over the recent runs, had the advised size been declared.
    memory_max_bytes: int | None = None  # The cap, if the file sets one.
    step: bool = False  # A build's step, whose advised size is what it will reserve.
    line: int | None = None  # Where the file declares its size.
    shares_with: str | None = None  # A job that has its size from there too, and needs more.
    shared_bytes: int | None = None  # What this one gets, once that size suits the other.

    @property
    def size_to_declare(self) -> int | None:
        return self.shared_bytes or self.advised_bytes


def advise(project: Project, learned: Learned) -> list[Advice]:
    return advise_listed(project, learned) + advise_unlisted(learned, project.with_services())


def advise_listed(project: Project, learned: Learned) -> list[Advice]:
    found = {
        job.name: _for_job(job.name, learned.job(job.name, job.worker.declared), job)
        for job in project.with_services().values()
        if job.command or job.is_service
    }
    advised = advised_sizes(found.values())
    for site, jobs in jobs_by_site(project).items():
        largest, size = most_demanding(jobs, advised)
        for job in jobs:
            if advice := found.get(job.name):
                advice.line = site.line
                is_per_cpu = job.worker.memory and job.worker.memory.per_cpu
                _share(advice, largest.name, round(size * job.worker.cpu) if is_per_cpu else size)
    return list(found.values())


def _share(advice: Advice, other: str, size: int) -> None:
    """Only what the shared size can fall by is saved."""
    own, declared = advice.advised_bytes, advice.declared_bytes or 0
    if own and size > own and other != advice.name:
        advice.shares_with, advice.shared_bytes = other, size
        advice.saved_gib_hours *= (declared - size) / (declared - own) if declared > size else 0


def advised_sizes(advice: Iterable[Advice]) -> dict[str, int]:
    return {job.name: job.advised_bytes for job in advice if job.advised_bytes}


def advise_unlisted(learned: Learned, listed: Container[str] = ()) -> list[Advice]:
    """Advise what is in no file: the steps of builds, and whatever `yurt exec --name` has run."""
    jobs = [_for_job(name, past) for name, past in learned.jobs().items() if name not in listed]
    steps = [_for_step(name, past) for name, past in learned.steps().items() if past.estimate()]
    return sorted(jobs + steps, key=lambda advice: advice.name)


def _for_job(name: str, history: JobHistory, job: Job | None = None) -> Advice:
    samples, runs, cores = history.samples[-RECENT:], history.runs, history.cores
    too_small, failed = history.too_small, history.failed
    if with_vars := history.with_vars:
        # That history began as a copy, so only its last samples are its own.
        own = with_vars.samples[max(0, len(with_vars.samples) - with_vars.runs) :]
        samples, cores = (samples + own)[-RECENT:], cores + with_vars.cores
        runs += with_vars.runs
        too_small = too_small or with_vars.too_small
        failed = max(failed, with_vars.failed)
    advised, peaks = advised_size(history), [sample.peak for sample in samples]
    excess = history.declared - advised if history.declared and advised else 0
    advice = Advice(
        name=name,
        runs=runs,
        declared_bytes=history.declared,
        used_bytes=max(peaks, default=None),
        advised_bytes=advised,
        reason=advice_reason(history),
        too_small_bytes=too_small or None,
        failed_bytes=failed or None,
        recent_peaks=peaks,
        used_cpu=round(max(cores), 2) if cores else None,
        saved_gib_hours=max(0, excess) / GIB * sum(sample.seconds for sample in samples) / 3600,
    )
    if job and job.worker.memory_max:
        advice.memory_max_bytes = job.worker.memory_max.total(job.worker.cpu)
    if not (job and job.is_service):  # A service usually reserves no CPU, and should not.
        advice.declared_cpu = job.worker.cpu if job else None
        advice.advised_cpu = max(0.25, math.ceil(max(cores) * 4 - 0.2) / 4) if cores else None
    return advice


def _for_step(name: str, history: StepHistory) -> Advice:
    peaks, estimate = [sample.peak for sample in history.samples], history.estimate()
    return Advice(
        name=name,
        runs=history.runs,
        used_bytes=max(peaks, default=None),
        advised_bytes=estimate.memory if estimate else None,
        too_small_bytes=history.too_small or None,
        recent_peaks=peaks,
        step=True,
    )


def advice_from(job: Job, attempts: list[AttemptResult]) -> int | None:
    """The size that one run's attempts point to, where the last succeeded with more memory."""
    key, history = SizeKey.of(job), JobHistory(declared=job.worker.declared)
    *failures, success = map(Measurement.of, attempts)
    for failure in failures:
        if failure.memory < success.memory:
            history.learn_too_small(failure.memory, measured=failure.was_killed)
    history.learn_success(success.memory, success.sample(key), safe_limit=safe_limit(key, success))
    return advised_size(history)


def carry_over(learned: Learned, before: Project, after: Project) -> None:
    """Keep the measurements of jobs whose size was changed on yurt's own advice."""
    old = before.with_services()
    for name, job in after.with_services().items():
        if name in old and old[name].worker.declared != job.worker.declared:
            history = learned.job(name, old[name].worker.declared)
            history.redeclare(job.worker.declared)
            learned.put_job(name, SizeKey.of(job).family, history)


def sizes_to_save(advice: list[Advice]) -> dict[str, int]:
    """The size that each job should start with where nothing has been learned."""
    sizes: dict[str, int] = {}
    for job in advice:
        if size := job.advised_bytes:
            declared = job.declared_bytes or 0
            if not (job.too_small_bytes or job.reason) and (job.used_bytes or 0) < declared:
                size = min(size, declared)  # The advice's margin is no reason to raise its limit.
            sizes[job.name] = max(size, sizes.get(job.name, 0))
    return sizes
