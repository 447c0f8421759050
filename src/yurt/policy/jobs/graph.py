"""Which jobs may start, and which never will, given which have ended."""

import graphlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import Struct

from yurt.model.specs import Job, When, is_in_order


class Cause(Struct, frozen=True):
    """Why a job did not succeed. Those that are skipped for it have the same."""

    text: str
    is_failure: bool = True


Verdict = tuple[Job, Cause | None]  # A job that may start, or why it is skipped.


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
        self._causes: dict[str, Cause] = {}
        self._decided: set[str] = set()
        self._ended: set[str] = set()

    def begin(self, done: Collection[str] = ()) -> list[Verdict]:
        self._decided.update(done)
        self._ended.update(done)
        return self.add(self._jobs)

    def add(self, jobs: Sequence[Job]) -> list[Verdict]:
        self._unfinished.update(name for job in jobs for name in _names(job))
        for job in jobs:
            self._link(job, job.waits_for)
        return self._go_on([job for job in jobs if not self._unmet[job.name]])

    def postpone(self, job: Job, needs: Sequence[str]) -> list[Verdict]:
        """A job that was free to start, and has not, needs these too."""
        self._decided.remove(job.name)
        self._link(job, needs)
        if cause := next(filter(None, map(self._causes.get, needs)), None):
            return [(job, cause), *self.end(job, cause)]
        return self._go_on([] if self._unmet[job.name] else [job])

    def end(self, job: Job, cause: Cause | None = None) -> list[Verdict]:
        """With no cause, it counts as a success. Each job gets one verdict at most."""
        if job.name in self._ended:
            return []
        verdicts: list[Verdict] = []
        return self._go_on(self._mark_ended(job, cause, verdicts), verdicts)

    def _link(self, job: Job, names: Sequence[str]) -> None:
        awaited = [name for name in names if self._unfinished[name]]
        self._unmet[job.name] = len(awaited)
        for name in awaited:
            self._dependents.setdefault(name, []).append(job)

    def _mark_ended(self, first: Job, cause: Cause | None, verdicts: list[Verdict]) -> list[Job]:
        """It, and the jobs that are skipped for it. Gives those of them that wait for nothing."""
        ended = [first]
        self._decided.add(first.name)
        for job in ended:
            self._ended.add(job.name)
            for name in _names(job) if cause else ():
                assert cause
                if (known := self._causes.get(name)) and known.is_failure >= cause.is_failure:
                    continue
                self._causes[name] = cause
                for each in self._dependents.get(name, ()):
                    is_spared = each.control.outlasts_failure or name in each.control.after
                    if not (is_spared or each.name in self._decided):
                        self._decided.add(each.name)
                        verdicts.append((each, cause))
                        ended.append(each)
        return [job for job in ended if not self._unmet[job.name]]

    def _go_on(self, free: list[Job], verdicts: list[Verdict] | None = None) -> list[Verdict]:
        """For jobs that have nothing left to wait for."""
        verdicts = verdicts or []
        for job in free:
            if job.name in self._ended:
                free += self._freed_by(job)
                continue
            self._decided.add(job.name)
            verdicts.append((job, cause := self._reason_to_skip(job)))
            if cause:
                free += self._mark_ended(job, cause, verdicts)
        return verdicts

    def _freed_by(self, job: Job) -> list[Job]:
        freed = []
        for name in _names(job):
            self._unfinished[name] -= 1
            for each in () if self._unfinished[name] else self._dependents.pop(name, ()):
                self._unmet[each.name] -= 1
                if not self._unmet[each.name]:
                    freed.append(each)
        return freed

    def _reason_to_skip(self, job: Job) -> Cause | None:
        if job.control.when is When.FAILURE:
            causes = filter(None, map(self._causes.get, job.waits_for))
            has_failure = any(cause.is_failure for cause in causes)
            return None if has_failure else Cause(f"nothing before {job.name} failed", False)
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
        causes = job.waits_for if job.control.outlasts_failure else job.needs
        if job.name not in done or not stale.isdisjoint(causes):
            done.discard(job.name)
            stale.update(_names(job))
    return done


def _names(job: Job) -> tuple[str, ...]:
    return (job.name,) if job.family == job.name else (job.name, job.family)
