"""Connects the sizing policy to the store."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from yurt.policy import sizing
from yurt.policy.forecast import Sample
from yurt.policy.sizing import History, Peers
from yurt.spec.model import Job, Project
from yurt.spec.paths import matches
from yurt.spec.states import Outcome
from yurt.store.blobs import Sizes
from yurt.store.results import AttemptResult

UNKNOWN_SECONDS = 1.0
SHORTEST_FOR_CPU = 0.05  # Seconds. In less, starting the job outweighs what it does.
_PEERS = ""  # Stored where no job can be.
_FAMILY = "[*"
_BLANK = History()
_HISTORY = msgspec.msgpack.Decoder(History)


class Learning:
    """What one project's jobs have been seen to need."""

    def __init__(self, sizes: Sizes, project: str) -> None:
        self._sizes = sizes
        self._project = project
        self._unseen: set[str] = set()  # Saves asking the store again and again.
        self._families: dict[str, History] = {}
        self._starts: dict[str, tuple[int | None, int]] = {}
        self._peers = self._load_peers()
        self._backlog: list[tuple[Job, AttemptResult, int | None]] = []
        self._caught_up = 0.0

    def stored(self, name: str) -> History | None:
        blob = self._sizes.get(self._project, name)
        return _HISTORY.decode(blob) if blob else None

    def history(self, job: Job) -> History:
        return self._load(job.name, job)

    def names(self) -> list[str]:
        return [name for name in self._sizes.names(self._project) if name and _FAMILY not in name]

    def expected_seconds(self, job: Job) -> float:
        history = self.stored(job.name)
        if not history or history.is_blank or history.declared != job.worker.declared:
            self._unseen.add(job.name)
            return UNKNOWN_SECONDS
        # Below a second, differences are noise, and the order of the file should hold.
        return max([UNKNOWN_SECONDS, *(round(each.seconds) for each in history.samples[-1:])])

    def starting_size(self, job: Job, input_bytes: int | None) -> int:
        """From the job's own history, or else its siblings', or else the project's other jobs'."""
        if (known := self._starts.get(job.name)) and known[0] == input_bytes:
            return known[1]
        if job.name not in self._unseen and not (history := self.history(job)).is_blank:
            size = sizing.starting_size(history, self._peers, input_bytes=input_bytes)
            self._starts[job.name] = input_bytes, size
            return size
        if (key := _family_key(job)) and key not in self._families:
            self._families[key] = self._load(key, job)
        history = self._families[key] if key else _BLANK
        if history.is_blank and (declared := job.worker.declared):
            return declared
        return sizing.starting_size(history, self._peers, input_bytes=input_bytes)

    def learn_soon(self, job: Job, attempt: AttemptResult, input_bytes: int | None) -> None:
        """Learn from a success: at once if that may change a size in this run."""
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
        if self._backlog and (now := time.monotonic()) - self._caught_up >= at_most_every:
            backlog, self._backlog, self._caught_up = self._backlog, [], now
            for lesson in backlog:
                self.learn_success(*lesson, with_family=False)

    def learn_success(
        self, job: Job, attempt: AttemptResult, input_bytes: int | None, *, with_family: bool = True
    ) -> None:
        seconds, peak = attempt.seconds or 0.0, attempt.peak_bytes
        sample = Sample(peak, input_bytes, seconds) if peak else None
        busy = attempt.cpu_seconds
        cores = busy / seconds if busy is not None and seconds >= SHORTEST_FOR_CPU else None
        for key, history in self._revising(job, with_family=with_family):
            if key != job.name:
                history.learn_success(attempt.memory_bytes, sample)
            elif history.declared is None and history.runs == 0 and job.name == job.family:
                self._peers = self._load_peers()
                sizing.learn_from_success(
                    history, self._peers, attempt.memory_bytes, sample, cores=cores
                )
                self._sizes.put(self._project, _PEERS, msgspec.msgpack.encode(self._peers))
            else:
                history.learn_success(attempt.memory_bytes, sample, cores)

    def learn_shortage(self, job: Job, attempt: AttemptResult) -> None:
        too_small = attempt.limit_bytes if attempt.outcome is Outcome.OOM else attempt.memory_bytes
        if attempt.outcome is Outcome.EVICTED:
            if (attempt.peak_bytes or 0) <= too_small:
                return
            too_small = attempt.peak_bytes or too_small
        for _, history in self._revising(job, with_family=True):
            history.learn_too_small(too_small)

    def carry_over(self, before: Project, after: Project) -> None:
        """Keep the measurements of jobs whose size was changed on yurt's own advice."""
        for name, job in after.jobs.items():
            if name in before.jobs and before.jobs[name].worker.declared != job.worker.declared:
                history = self.history(before.jobs[name])
                history.redeclare(job.worker.declared)
                self._sizes.put(self._project, name, msgspec.msgpack.encode(history))

    def forget(self, name: str) -> bool:
        """Clear a job, or every job of a matrix. False if nothing was known."""
        family = name.partition("[")[0]
        doomed = [
            each
            for each in self._sizes.names(self._project)
            if each and (each == name or each.startswith((f"{name}[", f"{family}{_FAMILY}")))
        ]
        for each in doomed:
            self._sizes.delete(self._project, each)
        return bool(doomed)

    def _revising(self, job: Job, *, with_family: bool) -> Iterator[tuple[str, History]]:
        """The job's history and its family's, each read afresh and saved once changed."""
        self._starts.pop(job.name, None)
        self._unseen.discard(job.name)
        keys = [job.name]
        if with_family and (key := _family_key(job)):
            keys.append(key)
        for key in keys:
            history = self._load(key, job)
            yield key, history
            self._sizes.put(self._project, key, msgspec.msgpack.encode(history))
            if key != job.name:
                self._families[key] = history

    def _load(self, key: str, job: Job) -> History:
        """Editing the declared size starts afresh."""
        history = self.stored(key)
        declared = job.worker.declared
        return history if history and history.declared == declared else History(declared=declared)

    def _load_peers(self) -> Peers:
        blob = self._sizes.get(self._project, _PEERS)
        return msgspec.msgpack.decode(blob, type=Peers) if blob else Peers()


def _family_key(job: Job) -> str | None:
    return None if job.family == job.name else f"{job.family}{_FAMILY}{job.worker.declared or ''}]"


def measure_inputs(workspace: Path, patterns: tuple[str, ...]) -> int:
    """The total size of the files that the patterns match, or that lie in folders they match."""
    files: set[str] = set()
    for match in matches(workspace, patterns):
        path = os.path.normpath(workspace / match)
        below = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
        files.update(below if os.path.isdir(path) else [path])
    total = 0
    for file in files:
        with suppress(OSError):
            total += os.stat(file).st_size
    return total
