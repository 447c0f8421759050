"""Declared, used and advised sizes, side by side."""

import math

from msgspec import Struct

from yurt.capacity.learning import Learning
from yurt.policy.sizing import RECENT, History, advice_reason, advised_size
from yurt.spec.model import Job, Project
from yurt.spec.units import GIB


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


def advise(project: Project, learning: Learning) -> list[Advice]:
    """For the file's jobs, and then for whatever `yurt exec --name` has run."""
    advice = [_advice(job.name, learning.history(job), job) for job in project.jobs.values()]
    for name in learning.names():
        if name not in project.jobs and (history := learning.stored(name)):
            advice.append(_advice(name, history, None))
    return advice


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
    advised = advised_size(history)
    excess = history.declared - advised if history.declared and advised else 0
    busiest = max(cores, default=None)
    return Advice(
        name=name,
        runs=runs,
        declared_bytes=history.declared,
        used_bytes=max((sample.peak for sample in samples), default=None),
        advised_bytes=advised,
        reason=advice_reason(history),
        too_small_bytes=too_small or None,
        recent_peaks=[sample.peak for sample in samples],
        declared_cpu=job.worker.cpu if job else None,
        used_cpu=None if busiest is None else round(busiest, 2),
        advised_cpu=None if busiest is None else max(0.25, math.ceil(busiest * 4 - 0.2) / 4),
        saved_gib_hours=max(0, excess) / GIB * sum(sample.seconds for sample in samples) / 3600,
    )
