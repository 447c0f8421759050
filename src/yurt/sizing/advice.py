"""Declared, used and advised sizes, side by side."""

import math
from collections.abc import Container

from msgspec import Struct

from yurt.base.units import GIB
from yurt.config.project import Project
from yurt.model.specs import Job
from yurt.policy.sizing.jobs import RECENT, History, advice_reason, advised_size
from yurt.policy.sizing.steps import own_estimate
from yurt.sizing.learning import Learning


class Advice(Struct, kw_only=True):
    name: str
    runs: int
    declared_bytes: int | None  # None for `auto`.
    used_bytes: int | None  # The highest recent peak.
    advised_bytes: int | None
    reason: str | None  # Why the advice is higher than the peaks alone would make it.
    too_small_bytes: int | None  # It ran out at this size, and has not succeeded since.
    recent_peaks: list[int]
    declared_cpu: float | None
    used_cpu: float | None
    advised_cpu: float | None
    saved_gib_hours: float  # Over the recent runs, had the advised size been declared.
    memory_max_bytes: int | None = None  # If the file sets one.
    step: bool = False  # Of a build. Its advised size is what it will reserve.


def advise(project: Project, learning: Learning) -> list[Advice]:
    listed = project.with_services()
    jobs = (job for job in listed.values() if job.command or job.is_service)
    advice = [_advice(job.name, learning.history(job), job) for job in jobs]
    return advice + advise_unlisted(learning, listed)


def advise_unlisted(learning: Learning, listed: Container[str] = ()) -> list[Advice]:
    """For what is in no file: the steps of builds, and whatever `yurt exec --name` has run."""
    names = (name for name in learning.names() if name not in listed)
    return [_advice(name, history, None) for name in names if (history := learning.stored(name))]


def _advice(name: str, history: History, job: Job | None) -> Advice:
    samples, runs, cores = history.samples[-RECENT:], history.runs, history.cores
    too_small = history.too_small
    if other := history.with_vars:
        # It began as a copy, so only its last samples are its own.
        samples = (samples + other.samples[max(0, len(other.samples) - other.runs) :])[-RECENT:]
        runs, cores, too_small = (
            runs + other.runs,
            cores + other.cores,
            too_small or other.too_small,
        )
    estimate = own_estimate(history) if history.is_step else None
    advised = estimate.memory if estimate else advised_size(history)
    excess = history.declared - advised if history.declared and advised else 0
    busiest = max(cores, default=None)
    is_service = bool(job and job.is_service)  # It usually reserves no CPU, and should not.
    cap = job.worker.memory_max if job else None
    return Advice(
        name=name,
        runs=runs,
        declared_bytes=history.declared,
        used_bytes=max((sample.peak for sample in samples), default=None),
        advised_bytes=advised,
        reason=None if history.is_step else advice_reason(history),
        too_small_bytes=too_small or None,
        recent_peaks=[sample.peak for sample in samples],
        declared_cpu=job.worker.cpu if job and not is_service else None,
        used_cpu=None if busiest is None else round(busiest, 2),
        advised_cpu=None
        if busiest is None or is_service
        else max(0.25, math.ceil(busiest * 4 - 0.2) / 4),
        saved_gib_hours=max(0, excess) / GIB * sum(sample.seconds for sample in samples) / 3600,
        memory_max_bytes=cap.total(job.worker.cpu) if job and cap else None,
        step=history.is_step,
    )


def sizes_to_save(advice: list[Advice]) -> dict[str, int]:
    """What each should start with where nothing has been learned."""
    sizes: dict[str, int] = {}
    for each in advice:
        if size := each.advised_bytes:
            declared = each.declared_bytes or 0
            if not (each.too_small_bytes or each.reason) and (each.used_bytes or 0) < declared:
                size = min(size, declared)  # The advice's margin is no reason to raise its limit.
            sizes[each.name] = max(size, sizes.get(each.name, 0))
    return sizes
