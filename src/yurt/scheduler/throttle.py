"""Holds jobs back while the machine is short of processes or open files."""

import asyncio
import math
from collections.abc import Mapping

from yurt.engines.base import Engine
from yurt.policy.capacity.headroom import Allowance, has_room
from yurt.scheduler.state import JobState

MEASURE_EVERY = 0.2
SETTLE_SECONDS = 0.3  # By then a job has started the processes that it begins with.


class Throttle:
    def __init__(self, engine: Engine, active: Mapping[str, JobState]) -> None:
        #: What the next job waits for, since the last `begin`.
        self.shortage: Allowance | None = None
        self._engine, self._active = engine, active
        self._clock = asyncio.get_running_loop().time
        self._measured_at = -math.inf
        self._allowances: list[Allowance] = []
        self._most_free: dict[str, int] = {}
        self._settled_jobs: set[str] = set()  # As of the last measurement.
        self._workers: dict[str, int] = {}  # Of each job that has been let through.
        self._new = self._settled = 0

    @property
    def is_due(self) -> bool:
        """Whether the job that waits should be asked about again."""
        return self.shortage is not None and self._is_stale

    @property
    def _is_stale(self) -> bool:
        return self._clock() - self._measured_at >= MEASURE_EVERY

    def begin(self) -> None:
        """Call before each round of admissions."""
        self.shortage = None

    def lets_start(self, state: JobState) -> bool:
        """One job may always run. If it is let through, it counts until it is released."""
        if self._is_stale:
            self._measure()
        wanted = _workers_of(state)
        if self._workers:
            for allowance in self._allowances:
                most_free = self._most_free[allowance.what]
                if not has_room(
                    allowance, most_free, new=self._new, settled=self._settled, wanted=wanted
                ):
                    self.shortage = allowance
                    return False
        self._workers[state.name] = wanted
        self._new += wanted
        return True

    def release(self, name: str) -> None:
        workers = self._workers.pop(name, 0)
        if name in self._settled_jobs:
            self._settled_jobs.remove(name)
            self._settled -= workers
            self._measured_at = -math.inf  # What it used is free again.
        else:
            self._new -= workers

    def _measure(self) -> None:
        self._measured_at, self._allowances = self._clock(), self._engine.allowances()
        if not self._workers:  # Whatever has been taken meanwhile, other programs took it.
            self._most_free.clear()
        for each in self._allowances:
            self._most_free[each.what] = max(each.free, self._most_free.get(each.what, each.free))
        self._settled_jobs = {
            name
            for name, state in self._active.items()
            if name in self._workers and state.running and state.running.elapsed >= SETTLE_SECONDS
        }
        self._settled = sum(self._workers[name] for name in self._settled_jobs)
        self._new = sum(self._workers.values()) - self._settled


def _workers_of(state: JobState) -> int:
    """A container counts twice, for the runtime's own processes and pipes."""
    spec = state.job.worker
    return (1 + len(spec.services)) * (2 if spec.image else 1)
