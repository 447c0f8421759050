"""Connects the sizing policy to the store."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import msgspec
from msgspec.structs import replace

from yurt.config.project import Project
from yurt.model.results import AttemptResult
from yurt.model.specs import DEFAULT_GROWTH, Job, Memory, WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.sizing import jobs as sizing
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.jobs import History, Peers
from yurt.sizing.saved_sizes import read_saved
from yurt.store.blobs import NoSizes, Sizes
from yurt.store.store import Store

UNKNOWN_SECONDS = 1.0
SHORTEST_FOR_CPU = 0.05  # Seconds. In less, starting the job outweighs what it does.
SIZE_VARIABLE = "YURT_MEMORY_MB"
_PARTS = re.compile(r"\n|;|&&|\|\|")
_PRINTING = re.compile(r"\b(echo|printf|print|printenv)\b")
_KILLS = (Outcome.OOM, Outcome.EVICTED)
_PEERS = ""  # Stored where no job can be.
_FAMILY = "[*"
SIMILAR_STEPS = f"{_FAMILY}steps]"
_BLANK = History()
_HISTORY = msgspec.msgpack.Decoder(History)
_log = logging.getLogger(__name__)


class Learning:
    """What one project's jobs have been seen to need. With no table, nothing is kept."""

    def __init__(
        self,
        sizes: Sizes | None,
        project: str,
        *,
        has_vars: bool = False,
        elastic: bool = True,
        saved: Mapping[str, int] | None = None,
    ) -> None:
        """`saved` sizes, from yurt.sizes, stand in for histories that this machine lacks."""
        self._saved = saved or {}
        self._sizes = sizes or NoSizes()
        self._project = project
        self._has_vars, self._elastic = has_vars, elastic
        #: Rises with whatever may change the size of a job that has not run yet.
        self.revision = 0
        self._unseen: set[str] = set()  # Saves asking the store again and again.
        self._families: dict[str, History] = {}
        self._starts: dict[str, tuple[int | None, int]] = {}
        self._peers = self._load_peers()
        self._backlog: list[tuple[Job, AttemptResult, int | None]] = []
        self._caught_up = 0.0

    @classmethod
    def of(
        cls, store: Store, project: Project, say: Callable[[str], None], *, elastic: bool
    ) -> Self:
        saved, has_vars = read_saved(project.workspace, say), bool(project.overrides)
        return cls(store.sizes, project.name, has_vars=has_vars, elastic=elastic, saved=saved)

    def stored(self, name: str) -> History | None:
        blob = self._sizes.get(self._project, name)
        return _HISTORY.decode(blob) if blob else None

    def history(self, job: Job) -> History:
        return self._load(job.name, job)

    def names(self) -> list[str]:
        return [name for name in self._sizes.names(self._project) if name and _FAMILY not in name]

    # Before an attempt

    def expected_seconds(self, job: Job) -> float:
        history = self.stored(job.name)
        if not history or history.is_blank or history.declared != job.worker.declared:
            self._unseen.add(job.name)
            return UNKNOWN_SECONDS
        latest = history.of_run(has_vars=self._is_unusual(job)).samples[-1:]
        # Below a second, differences are noise, and the order of the file should hold.
        return max([UNKNOWN_SECONDS, *(round(each.seconds) for each in latest)])

    def starting_size(self, job: Job, input_bytes: int | None) -> int:
        """By the first that there is: its history, its saved size, its siblings, other jobs."""
        if (known := self._starts.get(job.name)) and known[0] == input_bytes:
            return known[1]
        if job.name not in self._unseen and not (history := self.history(job)).is_blank:
            size = self._size_from(history, job, input_bytes)
            _log.debug("%s: its own history gives a size of %d", job.name, size)
            self._starts[job.name] = input_bytes, size
            return size
        if saved := self._saved.get(job.name):
            return max(saved, job.worker.declared or 0)
        if (key := _family_key(job)) and key not in self._families:
            self._families[key] = self._load(key, job)
        history = self._families[key] if key else _BLANK
        if history.is_blank and (declared := job.worker.declared):
            return declared
        return self._size_from(history, job, input_bytes)

    def _size_from(self, history: History, job: Job, input_bytes: int | None) -> int:
        is_elastic = self._elastic and not (job.worker.memory or job.is_service)
        is_limit = not is_elastic or reads_size(job)
        return max(
            sizing.starting_size(each, self._peers, input_bytes=input_bytes, is_limit=is_limit)
            for each in history.to_start_by(has_vars=self._is_unusual(job))
        )

    def worker_of(self, job: Job) -> WorkerSpec:
        """With the default cap that it had before yurt's advice lowered its size."""
        if job.worker.memory_max or not (former := self.history(job).former):
            return job.worker
        cap = DEFAULT_GROWTH * max(former, job.worker.declared or 0)
        return replace(job.worker, memory_max=Memory(cap))

    # After one

    def last_good(self, job: Job, attempt: AttemptResult, *, heap_error: bool) -> int | None:
        """The size to go back to, if a limit that yurt lowered may be why the attempt failed."""
        size = attempt.memory_bytes
        may_be_size = attempt.outcome in (Outcome.OOM, Outcome.EXIT, Outcome.TIMEOUT)
        if size != attempt.limit_bytes or not may_be_size:
            return None
        is_thrashing = sizing.is_thrashing(size, attempt.refault_bytes)
        looks_short = attempt.outcome is Outcome.OOM or heap_error or is_thrashing
        history = self.history(job).of_run(has_vars=self._is_unusual(job))
        return history.last_good(size, looks_short=looks_short)

    def learn_soon(
        self, job: Job, attempt: AttemptResult, input_bytes: int | None, suspect_size: int = 0
    ) -> None:
        """Learn from a success: at once if that may change a size in this run.

        It confirms `suspect_size`, at which an earlier attempt failed, as too small.
        """
        for name, service in job.service_jobs().items() if attempt.services else ():
            self.learn_soon(service, attempt.services[name], None)
        if 0 < suspect_size < attempt.memory_bytes:
            self._learn_too_small(job, suspect_size, measured=False)
        # A job that fits its declared size has nothing to teach siblings that do too.
        fits = (attempt.peak_bytes or 0) <= (job.worker.declared or -1)
        if fits and self._families.get(_family_key(job) or "", _BLANK).is_blank:
            self._backlog.append((job, attempt, input_bytes))
        else:
            self.learn_success(job, attempt, input_bytes)

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    def catch_up(self, at_most_every: float = 0.0) -> None:
        """A burst of short jobs is learned from in batches, which spares most commits a write."""
        if self.is_behind and (now := time.monotonic()) - self._caught_up >= at_most_every:
            self._caught_up = now
            self._store_backlog()

    def _store_backlog(self) -> None:
        backlog, self._backlog = self._backlog, []
        for lesson in backlog:
            self.learn_success(*lesson, with_family=False)

    def learn_success(
        self, job: Job, attempt: AttemptResult, input_bytes: int | None, *, with_family: bool = True
    ) -> None:
        size, seconds, peak = attempt.memory_bytes, attempt.seconds or 0.0, attempt.peak_bytes
        sample = Sample(peak, input_bytes, seconds) if peak else None
        busy, safe_limit = attempt.cpu_seconds, _safe_limit(job, attempt)
        cores = busy / seconds if busy is not None and seconds >= SHORTEST_FOR_CPU else None
        for key, history in self._revising(job, with_family=with_family):
            if key != job.name:
                history.learn_success(size, sample, safe_limit=safe_limit)
                continue
            if sample and not (history.declared or history.samples) and job.name == job.family:
                self._learn_first_peak(sample.peak)
            history.learn_success(size, sample, cores, safe_limit=safe_limit)
            if size == attempt.limit_bytes:
                thrashed = sizing.is_thrashing(size, attempt.refault_bytes)
                history.learn_limit_worked(size, thrashed=thrashed)

    def learn_shortage(self, job: Job, attempt: AttemptResult) -> None:
        too_small = attempt.limit_bytes if attempt.outcome is Outcome.OOM else attempt.memory_bytes
        if attempt.outcome is Outcome.EVICTED:
            if (attempt.peak_bytes or 0) <= too_small:
                return
            too_small = attempt.peak_bytes or too_small
        self._learn_too_small(job, too_small, measured=attempt.outcome in _KILLS)

    def learn_interim(self, job: Job, size: int) -> None:
        for _, history in self._revising(job, with_family=False):
            history.interim = size

    def _learn_too_small(self, job: Job, size: int, *, measured: bool) -> None:
        _log.debug("%s: learned that %d is too small", job.name, size)
        for _, history in self._revising(job, with_family=True):
            history.learn_too_small(size, measured=measured)

    def _learn_first_peak(self, peak: int) -> None:
        self._peers = self._load_peers()
        self._peers.learn(peak, sizing.AUTO_GUESS)
        self._sizes.put(self._project, _PEERS, msgspec.msgpack.encode(self._peers))

    # For `yurt sizes`

    def carry_over(self, before: Project, after: Project) -> None:
        """Keep the measurements of jobs whose size was changed on yurt's own advice."""
        old = before.with_services()
        for name, job in after.with_services().items():
            if name in old and old[name].worker.declared != job.worker.declared:
                history = self.history(old[name])
                history.redeclare(job.worker.declared)
                self._sizes.put(self._project, name, msgspec.msgpack.encode(history))

    def forget(self, name: str) -> bool:
        """Clear a job, or every job of a matrix, and their services. False if nothing was known."""
        starts = (f"{name}[", f"{name}/", f"{name.partition('[')[0]}{_FAMILY}")
        doomed = [
            each
            for each in self._sizes.names(self._project)
            if each and (each == name or each.startswith(starts))
        ]
        for each in doomed:
            self._sizes.delete(self._project, each)
        return bool(doomed)

    def _revising(self, job: Job, *, with_family: bool) -> Iterator[tuple[str, History]]:
        """The job's history and its family's, each read afresh and saved once changed."""
        self.revision += with_family
        self._starts.pop(job.name, None)
        self._unseen.discard(job.name)
        keys = [job.name]
        if with_family and (key := _family_key(job)):
            keys.append(key)
        for key in keys:
            history = self._load(key, job)
            yield key, history.of_run(has_vars=self._is_unusual(job))
            self._sizes.put(self._project, key, msgspec.msgpack.encode(history))
            if key != job.name:
                self._families[key] = history

    def _load(self, key: str, job: Job) -> History:
        """Editing the declared size starts afresh."""
        history = self.stored(key)
        declared = job.worker.declared
        return history if history and history.declared == declared else History(declared=declared)

    def _is_unusual(self, job: Job) -> bool:
        """Other vars or arguments may give it far more to do, or far less."""
        return self._has_vars or job.has_other_args

    def _load_peers(self) -> Peers:
        blob = self._sizes.get(self._project, _PEERS)
        return msgspec.msgpack.decode(blob, type=Peers) if blob else Peers()


def _family_key(job: Job) -> str | None:
    return None if job.family == job.name else f"{job.family}{_FAMILY}{job.worker.declared or ''}]"


def reads_size(job: Job) -> bool:
    """Whether the job goes by $YURT_MEMORY_MB, as opposed to just printing it."""
    lines = (part for word in job.command if SIZE_VARIABLE in word for part in _PARTS.split(word))
    return any(SIZE_VARIABLE in line and not _PRINTING.search(line) for line in lines)


def _safe_limit(job: Job, attempt: AttemptResult) -> int:
    if reads_size(job):
        return attempt.memory_bytes
    return sizing.safe_limit(
        attempt.limit_bytes,
        attempt.peak_bytes,
        mapped=attempt.mapped_bytes,
        refaulted=attempt.refault_bytes,
        has_heap=attempt.heap_runtime is not None,
    )


def advice_from(job: Job, attempts: list[AttemptResult]) -> int | None:
    """The size that one run's attempts point to, where the last succeeded with more memory."""
    history, last = History(declared=job.worker.declared), attempts[-1]
    for attempt in attempts:
        if attempt.memory_bytes < last.memory_bytes:
            history.learn_too_small(attempt.memory_bytes, measured=attempt.outcome in _KILLS)
    sample = Sample(last.peak_bytes, None, 0) if last.peak_bytes else None
    history.learn_success(last.memory_bytes, sample, safe_limit=_safe_limit(job, last))
    return sizing.advised_size(history)
