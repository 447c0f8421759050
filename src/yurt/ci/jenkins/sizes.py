"""What is learned of a build's memory. Sizes here leave out the agent's own allowance."""

from yurt.base.units import MIB
from yurt.model.observations import Observation
from yurt.model.states import Outcome
from yurt.policy.agents.decide import AgentRecord
from yurt.policy.sizing.values import Measurement, SizeKey, Sizes
from yurt.sizing.job_sizer import JobSizer
from yurt.store.store import Store


class BuildSizes:
    def __init__(self, store: Store, project: str) -> None:
        self._store, self._project = store, project

    def first(self, key: SizeKey, largest: int) -> Sizes:
        return self._sizer().first(key, largest)

    def record(self, key: SizeKey, record: AgentRecord, seen: Observation, allowance: int) -> None:
        """Learn from a worker that did not run out of memory."""
        peak = seen.peak and max(MIB, seen.peak - allowance)
        with self._store.transaction():
            sizer = self._sizer()
            sizer.record(key, _success(record.memory, peak))
            for name in key.services.keys() & record.services.keys():
                success = _success(record.services[name], seen.service_peaks.get(name))
                sizer.record(key.services[name], success)
            sizer.catch_up()

    def after_shortage(self, key: SizeKey, size: int) -> None:
        failure = Measurement(outcome=Outcome.OOM, memory=size, limit=size)
        with self._store.transaction():
            self._sizer().after_shortage(key, failure)

    def _sizer(self) -> JobSizer:
        """A new one each time, since `yurt sizes --forget` may come in between."""
        return JobSizer(self._store.learned(self._project))


def _success(size: int, peak: int | None) -> Measurement:
    return Measurement(outcome=Outcome.OK, memory=size, limit=size, peak=peak)
