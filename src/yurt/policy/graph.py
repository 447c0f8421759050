"""Which jobs may start, given which have ended."""

import graphlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from yurt.spec.model import Job, is_in_order


class Graph:
    """A need on a matrix is one edge to its family, so that N jobs needing M cost N + M."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self._dependents: dict[str, list[Job]] = {}
        for job in jobs:
            for need in job.needs:
                self._dependents.setdefault(need, []).append(job)
        self._unmet = {job.name: len(job.needs) for job in jobs}
        self._unfinished = Counter(name for job in jobs for name in _names(job))
        self._blocked: set[str] = set()

    def roots(self) -> list[Job]:
        return [job for job in self._jobs if not job.needs]

    def succeed(self, job: Job) -> list[Job]:
        """The jobs that become ready because `job` succeeded."""
        ready = []
        for name in _names(job):
            self._unfinished[name] -= 1
            if self._unfinished[name] == 0:
                for dependent in self._dependents.get(name, ()):
                    self._unmet[dependent.name] -= 1
                    if self._unmet[dependent.name] == 0:
                        ready.append(dependent)
        return ready

    def fail(self, job: Job) -> list[Job]:
        """The jobs that can no longer run, each reported once."""
        self._blocked.add(job.name)
        blocked, unvisited = [], [job]
        while unvisited:
            for name in _names(unvisited.pop()):
                for dependent in self._dependents.pop(name, ()):
                    if dependent.name not in self._blocked:
                        self._blocked.add(dependent.name)
                        blocked.append(dependent)
                        unvisited.append(dependent)
        return blocked

    def chain_lengths(self, seconds: Callable[[Job], float]) -> dict[str, float]:
        """For each job, the time of the longest chain of jobs that starts with it."""
        behind: dict[str, float] = {}  # The longest chain among the dependents of a name.
        lengths = {}
        for job in reversed(in_order(self._jobs)):
            length = seconds(job) + max(behind.get(name, 0.0) for name in _names(job))
            lengths[job.name] = length
            for need in job.needs:
                behind[need] = max(behind.get(need, 0.0), length)
        return lengths


def in_order(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, each after all that it needs."""
    if is_in_order(jobs):
        return list(jobs)
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for job in jobs:
        sorter.add(job.name, *job.needs)
        if job.family != job.name:
            sorter.add(job.family, job.name)
    by_name = {job.name: job for job in jobs}
    return [by_name[name] for name in sorter.static_order() if name in by_name]


def still_done(jobs: Sequence[Job], unchanged_successes: Iterable[str]) -> set[str]:
    """The jobs that a resumed run can skip: they succeeded, and nothing they need runs again."""
    done, stale = set(unchanged_successes), set[str]()
    for job in in_order(jobs):
        if job.name not in done or not stale.isdisjoint(job.needs):
            done.discard(job.name)
            stale.update(_names(job))
    return done


def _names(job: Job) -> tuple[str, ...]:
    return (job.name,) if job.family == job.name else (job.name, job.family)
