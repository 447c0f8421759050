"""Which jobs may start, and which never will, given which have ended."""

import graphlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from yurt.model.jobs import Job, When, is_in_order
from yurt.model.reasons import causes
from yurt.model.reasons.reason import Reason, Why


class Released(NamedTuple):
    """A job that waits no longer."""

    job: Job
    skipped_for: Reason | None  # Without one, it may start.


class Graph:
    """A need on a matrix is one edge to its family, so that N jobs needing M cost N + M.

    A name that is not in the graph is not waited for. A job is skipped as soon as a need fails,
    but what waits for it goes on only once all its other needs have ended too.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self._dependents: dict[str, list[Job]] = {}
        self._unmet: dict[str, int] = {}
        self._unfinished = Counter[str]()
        self._causes: dict[str, Reason] = {}
        self._decided: set[str] = set()
        self._ended: set[str] = set()

    def begin(self, done: Collection[str] = ()) -> list[Released]:
        self._decided.update(done)
        self._ended.update(done)
        return self.add(self._jobs)

    def add(self, jobs: Sequence[Job]) -> list[Released]:
        self._unfinished.update(name for job in jobs for name in _names(job))
        for job in jobs:
            self._link(job, job.waits_for)
        return self._go_on([job for job in jobs if not self._unmet[job.name]])

    def postpone(self, job: Job, needs: Sequence[str]) -> list[Released]:
        """A job that was free to start, and has not, needs these too."""
        self._decided.remove(job.name)
        self._link(job, needs)
        if cause := next(filter(None, map(self._causes.get, needs)), None):
            return [Released(job, cause), *self.end(job, cause)]
        return self._go_on([] if self._unmet[job.name] else [job])

    def end(self, job: Job, cause: Reason | None = None) -> list[Released]:
        """With no cause, it counts as a success. Each job is released once at most."""
        if job.name in self._ended:
            return []
        released: list[Released] = []
        return self._go_on(self._mark_ended(job, cause, released), released)

    def _link(self, job: Job, names: Sequence[str]) -> None:
        awaited = [name for name in names if self._unfinished[name]]
        self._unmet[job.name] = len(awaited)
        for name in awaited:
            self._dependents.setdefault(name, []).append(job)

    def _mark_ended(self, first: Job, cause: Reason | None, released: list[Released]) -> list[Job]:
        """End a job, and skip those that need it. Gives the ones that wait for nothing more."""
        ended = [first]
        self._decided.add(first.name)
        for job in ended:
            self._ended.add(job.name)
            if not cause:
                continue
            for name in _names(job):
                known = self._causes.get(name)
                if known and _is_failure(known) >= _is_failure(cause):
                    continue
                self._causes[name] = cause
                for dependent in self._dependents.get(name, ()):
                    is_spared = (
                        dependent.control.outlasts_failure or name in dependent.control.after
                    )
                    if not (is_spared or dependent.name in self._decided):
                        self._decided.add(dependent.name)
                        released.append(Released(dependent, cause))
                        ended.append(dependent)
        return [job for job in ended if not self._unmet[job.name]]

    def _go_on(self, free: list[Job], released: list[Released] | None = None) -> list[Released]:
        """For jobs that have nothing left to wait for."""
        released = released or []
        for job in free:
            if job.name in self._ended:
                free += self._freed_by(job)
                continue
            self._decided.add(job.name)
            cause = self._reason_to_skip(job)
            released.append(Released(job, cause))
            if cause:
                free += self._mark_ended(job, cause, released)
        return released

    def _freed_by(self, job: Job) -> list[Job]:
        freed = []
        for name in _names(job):
            self._unfinished[name] -= 1
            if self._unfinished[name]:
                continue
            for dependent in self._dependents.pop(name, ()):
                self._unmet[dependent.name] -= 1
                if not self._unmet[dependent.name]:
                    freed.append(dependent)
        return freed

    def _reason_to_skip(self, job: Job) -> Reason | None:
        if job.control.when is When.FAILURE:
            has_failure = any(_is_failure(self._causes.get(name)) for name in job.waits_for)
            return None if has_failure else causes.nothing_failed(job.name)
        if not self._causes or job.control.when is When.ALWAYS:
            return None
        return next(filter(None, map(self._causes.get, job.needs)), None)

    def chain_lengths(self, seconds: Callable[[Job], float]) -> dict[str, float]:
        """For each job, the time of the longest chain of jobs that starts with it."""
        behind: dict[str, float] = {}  # The longest chain among the dependents of a name.
        lengths = {}
        for job in reversed(in_order(self._jobs)):
            length = seconds(job) + max(behind.get(name, 0.0) for name in _names(job))
            lengths[job.name] = length
            for need in job.waits_for:
                behind[need] = max(behind.get(need, 0.0), length)
        return lengths


def in_order(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, each after all that it waits for."""
    if is_in_order(jobs):
        return list(jobs)
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for job in jobs:
        sorter.add(job.name, *job.waits_for)
        if job.family != job.name:
            sorter.add(job.family, job.name)
    by_name = {job.name: job for job in jobs}
    return [by_name[name] for name in sorter.static_order() if name in by_name]


def still_done(jobs: Sequence[Job], unchanged_successes: Iterable[str]) -> set[str]:
    """The jobs that a resumed run can skip: they succeeded, and nothing they need runs again."""
    done, stale = set(unchanged_successes), set[str]()
    for job in in_order(jobs):
        awaited = job.waits_for if job.control.outlasts_failure else job.needs
        if job.name not in done or not stale.isdisjoint(awaited):
            done.discard(job.name)
            stale.update(_names(job))
    return done


def _names(job: Job) -> tuple[str, ...]:
    return (job.name,) if job.family == job.name else (job.name, job.family)


def _is_failure(cause: Reason | None) -> bool:
    return cause is not None and cause.kind not in (Why.NOTHING_FAILED, Why.CANCELLED)
