"""What is learned of a build's memory. Sizes here leave out the agent's own allowance."""

from datetime import UTC, datetime

from yurt.base.units import MIB
from yurt.model.observations import Observation
from yurt.model.results import AttemptResult
from yurt.model.specs import Job
from yurt.model.states import Outcome
from yurt.policy.agents.decide import AgentRecord
from yurt.sizing.learning import Learning
from yurt.sizing.services import service_sizes
from yurt.sizing.workers import learned_memory
from yurt.store.store import Store


class BuildSizes:
    """Read afresh each time, since `yurt sizes --forget` may come in between."""

    def __init__(self, store: Store, project: str) -> None:
        self._store, self._project = store, project

    def next_sizes(self, job: Job, largest: int) -> tuple[int, dict[str, int]]:
        """Its own, and those of its services. Together they are no more than `largest`."""
        services = service_sizes(job, largest, learning := self._learning())
        return learned_memory(job, largest - sum(services.values()), learning, None), services

    def note_end(self, job: Job, record: AgentRecord, seen: Observation, allowance: int) -> None:
        """Of a worker that did not run out of memory."""
        ended = [(job, record.memory, seen.peak and max(MIB, seen.peak - allowance))]
        for name, service in job.service_jobs().items():
            if name in record.services:
                ended.append((service, record.services[name], seen.service_peaks.get(name)))
        with self._store.transaction():
            for each, size, peak in ended:
                self._learning().learn_success(each, _attempt(size, Outcome.OK, peak), None)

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
