"""The calls of the scheduler that has yet to move to `Sizer`."""

import time
from collections.abc import Callable, Mapping
from typing import Self

from msgspec.structs import replace

from yurt.config.project import Project
from yurt.model.results import AttemptResult
from yurt.model.specs import Job, WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.sizing.values import Measurement, SizeKey
from yurt.sizing.job_sizer import JobSizer
from yurt.store.blobs import Sizes
from yurt.store.learned import Learned
from yurt.store.store import Store


class Learning:
    _caught_up = 0.0

    def __init__(self, sizes: Sizes | None, project: str, *, elastic: bool = True) -> None:
        self.sizer = JobSizer(Learned(sizes._db, project) if sizes else None, elastic=elastic)

    @classmethod
    def of(
        cls, store: Store, project: Project, say: Callable[[str], None], *, elastic: bool
    ) -> Self:
        self = cls(None, "")
        self.sizer = JobSizer.of(store, project, say, elastic=elastic)
        return self

    def key(self, job: Job, input_bytes: int | None = None) -> SizeKey:
        return SizeKey.of(job, input_bytes)

    @property
    def revision(self) -> int:
        return self.sizer.revision

    @property
    def is_behind(self) -> bool:
        return self.sizer.is_behind

    def expected_seconds(self, job: Job) -> float:
        return self.sizer.expected_seconds(job)

    def worker_of(self, job: Job) -> WorkerSpec:
        return self.sizer.worker_of(self.key(job))

    def last_good(self, job: Job, attempt: AttemptResult, *, heap_error: bool) -> int | None:
        failure = Measurement.of(attempt)
        return self.sizer.hindsight(self.key(job), failure, heap_error=heap_error).last_good

    def learn_soon(
        self, job: Job, attempt: AttemptResult, input_bytes: int | None, suspect_size: int = 0
    ) -> None:
        if suspect_size:
            self.sizer._suspected[job.name] = suspect_size
        self.sizer.record(self.key(job, input_bytes), Measurement.of(attempt))

    def catch_up(self, at_most_every: float = 0.0) -> None:
        if self.is_behind and (now := time.monotonic()) - self._caught_up >= at_most_every:
            self._caught_up = now
            self.sizer.catch_up()

    def learn_shortage(self, job: Job, attempt: AttemptResult) -> None:
        self.sizer.after_shortage(self.key(job), Measurement.of(attempt))

    def learn_interim(self, job: Job, size: int) -> None:
        failure = Measurement(outcome=Outcome.EXIT, memory=0, limit=0)
        self.sizer.after_shortage(self.key(job), failure, trying=size)


def reads_size(job: Job) -> bool:
    return SizeKey.of(job).reads_size


def learned_memory(job: Job, largest: int, learning: Learning, input_bytes: int | None) -> int:
    return learning.sizer.first(
        replace(learning.key(job, input_bytes), services={}), largest
    ).memory


def service_sizes(
    job: Job, largest: int, learning: Learning, at_least: Mapping[str, int] | None = None
) -> dict[str, int]:
    return learning.sizer.first(learning.key(job), largest, at_least).services
