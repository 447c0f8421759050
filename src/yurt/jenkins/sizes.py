"""What is learned of a build's memory. Sizes here leave out the agent's own allowance."""

from datetime import UTC, datetime

from yurt.capacity.learning import Learning
from yurt.capacity.workers import learned_memory
from yurt.spec.model import Job
from yurt.spec.states import Outcome
from yurt.store.results import AttemptResult
from yurt.store.store import Store


class BuildSizes:
    """Read afresh each time, since `yurt sizes --forget` may come in between."""

    def __init__(self, store: Store, project: str) -> None:
        self._store, self._project = store, project

    def next_size(self, job: Job, largest: int) -> int:
        return learned_memory(job, largest, self._learning(), None)

    def note_success(self, job: Job, size: int, peak: int | None) -> None:
        with self._store.transaction():
            self._learning().learn_success(job, _attempt(size, Outcome.OK, peak), None)

    def note_shortage(self, job: Job, size: int) -> None:
        with self._store.transaction():
            self._learning().learn_shortage(job, _attempt(size, Outcome.OOM, None))

    def _learning(self) -> Learning:
        return Learning(self._store.sizes, self._project)


def _attempt(size: int, outcome: Outcome, peak: int | None) -> AttemptResult:
    return AttemptResult(
        number=1,
        outcome=outcome,
        memory_bytes=size,
        limit_bytes=size,
        peak_bytes=peak,
        cpu=1,
        started=datetime.now(UTC),
    )
