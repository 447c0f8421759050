"""Declared, used and advised sizes, side by side."""

import math

from msgspec import Struct

from yurt.policy.sizing import History, advised_size
from yurt.runs.learning import Learning
from yurt.spec.model import Job, Project
from yurt.spec.units import GIB

RECENT = 20


class Advice(Struct, kw_only=True):
    name: str
    runs: int
    declared_bytes: int | None  # None for `auto`.
    used_bytes: int | None  # The highest recent peak.
    advised_bytes: int | None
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
    samples = history.samples[-RECENT:]
    advised = advised_size(history)
    excess = history.declared - advised if history.declared and advised else 0
    cores = max(history.cores, default=None)
    return Advice(
        name=name,
        runs=history.runs,
        declared_bytes=history.declared,
        used_bytes=max((sample.peak for sample in samples), default=None),
        advised_bytes=advised,
        too_small_bytes=history.too_small or None,
        recent_peaks=[sample.peak for sample in samples],
        declared_cpu=job.worker.cpu if job else None,
        used_cpu=None if cores is None else round(cores, 2),
        advised_cpu=None if cores is None else max(0.25, math.ceil(cores * 4 - 0.2) / 4),
        saved_gib_hours=max(0, excess) / GIB * sum(sample.seconds for sample in samples) / 3600,
    )
