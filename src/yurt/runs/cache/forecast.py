"""What the cache would do, for `--dry-run`; and whether a hit still stands, for `--resume`."""

import os
from collections.abc import Iterable

from msgspec import Struct

from yurt.base.faults import describe
from yurt.base.printing import printable
from yurt.model.jobs import Job
from yurt.runs.cache.lookups import Lookups
from yurt.store.cache.records import CacheEntry, Displaced


class Forecast(Struct):
    miss: str | None  # Why the job would run, as the files are now.
    unless: str | None  # A needed job whose outputs would be written first, which may change that.


def forecast(lookups: Lookups, jobs: Iterable[Job], *, may_hit: bool) -> dict[str, Forecast]:
    """`jobs` come after those that they need. Nothing is written."""

    def assume(job: Job, entry: CacheEntry, steps: dict[str, Displaced]) -> None:
        if steps:
            lookups.keys.needs.known[job.name] = entry.made | entry.kept
            restored[job.name] = restored[job.family] = job.name

    found = {}
    run, restored = dict[str, str](), dict[str, str]()  # The job at or before each that writes.
    for job in jobs:
        for writers in (run, restored):
            if earlier := next(filter(None, map(writers.get, job.needs)), None):
                writers[job.name] = writers[job.family] = earlier
        writer, restorer, runs = run.get(job.name), restored.get(job.name), bool(job.command)
        if runs and job.control.cache and not job.stands_for:
            envs = {job.name: lookups.keys.env_from_files(job)}
            miss = lookups.look_up([job], envs, assume if may_hit else None)[job.name].miss
            unless = writer or (restorer if miss else None)
            found[job.name], runs = Forecast(miss, unless if may_hit else None), bool(miss)
        if runs and job.outputs:
            run[job.name] = run[job.family] = job.name
    return found


def changed_input(lookups: Lookups, job: Job, inputs: bytes) -> str | None:
    try:
        now = lookups.keys.files_of(job, lookups.keys.env_from_files(job))
    except OSError as error:
        return f"cannot read {describe(error)}"
    return lookups.earlier.first_change(inputs, now) if now.digest != inputs else None


def reason_to_repeat(lookups: Lookups, job: Job, entry: CacheEntry) -> str | None:
    if reason := changed_input(lookups, job, entry.inputs):
        return reason
    gone = (path for path in entry.made if not os.path.lexists(lookups.workspace.root / path))
    return next((f"its output {printable(path)} is gone" for path in gone), None)
