"""Sizes jobs, their services and CI builds, by a forecast from their histories."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from yurt.base.errors import Say
from yurt.model.jobs import Job
from yurt.model.specs import DEFAULT_GROWTH, Memory, WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.sizing import jobs as policy
from yurt.policy.sizing.growth import capped
from yurt.policy.sizing.inputs import InputRun
from yurt.policy.sizing.jobs import JobHistory
from yurt.policy.sizing.values import Hindsight, Measurement, SizeKey, Sizes
from yurt.sizing.workers import SMALLEST_RESERVATION, least_for_services, least_memory
from yurt.store.learned import Learned
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.config.project import Project

UNKNOWN_SECONDS = 1.0
_BLANK = JobHistory()
_log = logging.getLogger(__name__)


class JobSizer:
    """A `Sizer` for one project. With no table, nothing is kept."""

    def __init__(
        self,
        learned: Learned | None = None,
        *,
        saved: Mapping[str, int] | None = None,
        has_vars: bool = False,
        elastic: bool = True,
    ) -> None:
        """`saved` sizes, from yurt.sizes, stand in for histories that this machine lacks."""
        self._learned = learned or Learned.in_memory()
        self._saved, self._has_vars, self._elastic = saved or {}, has_vars, elastic
        self.revision = 0
        self._suspected: dict[str, int] = {}  # Sizes that a success with more shows too small.
        self._backlog: list[tuple[SizeKey, Measurement]] = []
        # The rest save reading the store again and again for jobs that wait.
        self._first_runs = self._learned.first_runs()
        self._families: dict[tuple[str | None, int | None], JobHistory] = {}
        self._own_sizes: dict[str, tuple[SizeKey, int]] = {}
        self._formers: dict[str, int] = {}
        self._unseen: set[str] = set()

    @classmethod
    def of(cls, store: Store, project: Project, say: Say, *, elastic: bool) -> Self:
        from yurt.sizing.saved_sizes import read_saved  # Late: a plain `exec` has no use for it.

        saved, has_vars = read_saved(project.workspace, say), bool(project.overrides)
        return cls(store.learned(project.name), saved=saved, has_vars=has_vars, elastic=elastic)

    # Before an attempt

    def expected_seconds(self, job: Job) -> float:
        history = self._learned.job(job.name, job.worker.declared)
        if history.is_blank:
            self._unseen.add(job.name)
            return UNKNOWN_SECONDS
        samples = history.of_run(has_vars=self._is_unusual(job)).samples
        # Below a second, differences are noise, and the order of the file should hold.
        return max(UNKNOWN_SECONDS, round(samples[-1].seconds) if samples else 0)

    def first(self, key: SizeKey, largest: int, planned: Mapping[str, int] | None = None) -> Sizes:
        services = self._service_sizes(key, largest, planned or {}) if key.services else {}
        memory = self._within_cap(key, largest - sum(services.values()))
        is_known = key.worker.memory or key.name in self._own_sizes or key.name in self._saved
        is_guess = not is_known and self._family_history(key).is_blank
        former_cap = DEFAULT_GROWTH * self._formers.get(key.name, 0)
        return Sizes(memory, services, is_guess, former_cap, is_rough=self._is_rough(key))

    def _is_rough(self, key: SizeKey) -> bool:
        if key.name in self._own_sizes or key.name in self._saved:
            return False
        parts = self._family_history(key).to_start_by(has_vars=self._is_unusual(key))
        return not all(part.tells_of_sibling(key.input_bytes) for part in parts)

    def worker_of(self, key: SizeKey) -> WorkerSpec:
        """The worker, with the default cap that it had before advice lowered its size."""
        if key.worker.memory_max or not (former := self._history(key).former):
            return key.worker
        cap = DEFAULT_GROWTH * max(former, key.worker.declared or 0)
        return replace(key.worker, memory_max=Memory(cap))

    def _service_sizes(
        self, key: SizeKey, largest: int, planned: Mapping[str, int]
    ) -> dict[str, int]:
        """Each service's limit. Together they leave the job its declared size."""
        sizes, spare = {}, largest - least_memory(key.worker) - least_for_services(key.worker)
        for name, service in key.services.items():
            most = least_memory(service.worker) + max(0, spare)
            sizes[name] = min(planned.get(name) or self._within_cap(service, most), most)
            spare = most - sizes[name]
        return sizes

    def _within_cap(self, key: SizeKey, largest: int) -> int:
        size = self._uncapped(key)
        if key.worker.memory is None:
            size = max(size, SMALLEST_RESERVATION)
        if capped(key.worker, size, largest) == size:  # The usual case, which needs no reading.
            return size
        return capped(self.worker_of(key), size, largest)

    def _uncapped(self, key: SizeKey) -> int:
        """Go by the first that there is: its history, its saved size, its siblings, other jobs."""
        if (known := self._own_sizes.get(key.name)) and known[0] == key:
            return known[1]
        if key.name not in self._unseen and not (history := self._history(key)).is_blank:
            size = self._size_from(history, key)
            _log.debug("%s: its own history gives a size of %d", key.name, size)
            self._own_sizes[key.name] = key, size
            if history.former:
                self._formers[key.name] = history.former
            return size
        if saved := self._saved.get(key.name):
            return max(saved, key.worker.declared or 0)
        history = self._family_history(key)
        if history.is_blank and not history.by_input and (declared := key.worker.declared):
            return declared
        return self._size_from(history, key)

    def _is_limit(self, key: SizeKey) -> bool:
        is_elastic = self._elastic and key.worker.grow and not key.is_service
        return bool(key.worker.memory or key.reads_size or not is_elastic)

    def _size_from(self, history: JobHistory, key: SizeKey) -> int:
        is_limit = self._is_limit(key)
        return max(
            policy.starting_size(part, self._first_runs, key.input_bytes, is_limit=is_limit)
            for part in history.to_start_by(has_vars=self._is_unusual(key))
        )

    # After one

    def hindsight(self, key: SizeKey, failure: Measurement, *, heap_error: bool) -> Hindsight:
        history = self._history(key).of_run(has_vars=self._is_unusual(key))
        last_good = history.size_to_go_back_to(failure, heap_error)
        parts = self._family_history(key).to_start_by(has_vars=self._is_unusual(key))
        by_inputs = max(part.size_by_inputs(key.input_bytes) or 0 for part in parts)
        return Hindsight(self.worker_of(key), last_good, by_inputs)

    def record(self, key: SizeKey, success: Measurement) -> None:
        """Learn at once if that may change a size in this run, and otherwise in a batch."""
        for name, service in key.services.items():
            if name in success.services:
                self.record(service, success.services[name])
        if 0 < (suspected := self._suspected.pop(key.name, 0)) < success.memory:
            self._learn_too_small(key, suspected, measured=False)
        # A job that fits its declared size has little to teach siblings that do too.
        fits = (success.peak or 0) <= (key.worker.declared or -1)
        if fits and self._families.get((key.family, key.worker.declared), _BLANK).is_blank:
            self._backlog.append((key, success))
            return
        run = self._learn_success(key, success)
        with self._revising_family(key) as family:
            sample = success.sample(key)
            family.learn_success(success.memory, sample, safe_limit=policy.safe_limit(key, success))
            if run:
                family.input_curve().learn(run, success.memory)

    def after_shortage(
        self, key: SizeKey, failure: Measurement, *, trying: int | None = None
    ) -> None:
        if trying:
            if not key.is_service:
                self._suspected[key.name] = failure.memory
                with self._revising(key) as history:
                    history.interim = trying
        elif failure.outcome is not Outcome.EVICTED:
            size = failure.limit if failure.outcome is Outcome.OOM else failure.memory
            self._learn_too_small(key, size, measured=failure.was_killed)
        elif failure.peak and failure.peak > failure.memory:
            self._learn_too_small(key, failure.peak, measured=True)

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    def catch_up(self) -> None:
        backlog, self._backlog = self._backlog, []
        by_family = defaultdict[object, list[tuple[SizeKey, InputRun, int]]](list)
        for key, success in backlog:
            if run := self._learn_success(key, success):
                family = key.family, key.worker.declared, self._is_unusual(key)
                by_family[family].append((key, run, success.memory))
        for runs in by_family.values():
            with self._revising_family(runs[0][0]) as history:
                for _, run, size in runs:
                    history.input_curve().learn(run, size)

    def _learn_success(self, key: SizeKey, success: Measurement) -> InputRun | None:
        """Add to the job's own history. Gives what its family can learn of inputs from it."""
        with self._revising(key) as history:
            ran_out_at = history.too_small if history.too_small < success.memory else 0
            if success.peak and not (history.declared or history.samples or key.family):
                self._first_runs = self._learned.first_runs()
                self._first_runs.learn(success.peak, policy.AUTO_GUESS)
                self._learned.put_first_runs(self._first_runs)
            sample, safe_limit = success.sample(key), policy.safe_limit(key, success)
            history.learn_success(success.memory, sample, success.cores, safe_limit=safe_limit)
            if success.memory == success.limit:
                history.learn_limit_worked(success.limit, thrashed=policy.has_thrashed(success))
        if not (key.family and success.peak) or key.input_bytes is None:
            return None
        least = max(history.required, safe_limit if self._is_limit(key) else 0)
        return InputRun(key.input_bytes, max(success.peak, ran_out_at), least)

    def _learn_too_small(self, key: SizeKey, size: int, *, measured: bool) -> None:
        _log.debug("%s: learned that %d is too small", key.name, size)
        with self._revising(key) as history, self._revising_family(key) as family:
            history.learn_too_small(size, measured=measured)
            family.learn_too_small(size, measured=measured)
            if key.input_bytes is not None:
                family.input_curve().learn_too_small(key.input_bytes, size)

    # The store

    @contextmanager
    def _revising(self, key: SizeKey) -> Iterator[JobHistory]:
        """Read the history afresh, since another yurt may have added to it, and save it after."""
        self._own_sizes.pop(key.name, None)
        self._unseen.discard(key.name)
        history = self._history(key)
        yield history.of_run(has_vars=self._is_unusual(key))
        self._learned.put_job(key.name, key.family, history)

    @contextmanager
    def _revising_family(self, key: SizeKey) -> Iterator[JobHistory]:
        """Like `_revising`. A job that is in no matrix gets a history that is thrown away."""
        self.revision += 1
        if not key.family:
            yield JobHistory()
            return
        history = self._learned.family(key.family, key.worker.declared)
        yield history.of_run(has_vars=self._is_unusual(key))
        self._learned.put_family(key.family, history)
        self._families[key.family, key.worker.declared] = history

    def _history(self, key: SizeKey) -> JobHistory:
        return self._learned.job(key.name, key.worker.declared)

    def _family_history(self, key: SizeKey) -> JobHistory:
        if not key.family:
            return _BLANK
        family = key.family, key.worker.declared
        if family not in self._families:
            self._families[family] = self._learned.family(*family)
        return self._families[family]

    def _is_unusual(self, job: Job | SizeKey) -> bool:
        """Other vars or arguments may give it far more to do, or far less."""
        return self._has_vars or job.has_other_args
