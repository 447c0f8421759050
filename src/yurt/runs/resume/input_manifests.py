"""Stores what each job's inputs were when it became ready."""

import threading
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from yurt.base.pace import Pace
from yurt.files.globs import AnyOf, Patterns
from yurt.files.manifest import Manifest, state_paths
from yurt.files.scanner import Scanner
from yurt.model.jobs import Job
from yurt.runs.resume.inputs import input_files, input_patterns, total_size, with_digests
from yurt.runs.resume.records import Records

MANY_JOBS = 10
MANY_FILES = 100


class _Stored(NamedTuple):
    name: str
    files: Manifest
    size: int


class InputManifests:
    """The patterns that many jobs share get a manifest of their own, which is stored once."""

    def __init__(self, scanner: Scanner, records: Records, state: Path) -> None:
        self._scanner, self._records = scanner, records
        self._own_paths = state_paths(scanner.workspace, state)
        self._common: set[str] = set()
        self._large: dict[object, _Stored] = {}  # These are read again only as the pace allows.
        self._pace, self._lock = Pace(), threading.Lock()

    def expect(self, jobs: Iterable[Job]) -> None:
        counts = Counter(pattern for job in jobs for pattern in job.inputs or ())
        self._common = {pattern for pattern, count in counts.items() if count >= MANY_JOBS}

    def store(self, jobs: Mapping[int, Job]) -> dict[int, tuple[str, int]]:
        """For each job that has inputs, the names of its manifests and the size of its files."""
        with self._lock:
            if is_due := self._pace.is_due:
                self._large = {}
            with self._pace.turn() if is_due else nullcontext():
                known = dict(self._large)
                readers = ((job_id, job) for job_id, job in jobs.items() if input_patterns(job))
                return {job_id: self._store(job, known) for job_id, job in readers}

    def _store(self, job: Job, known: dict[object, _Stored]) -> tuple[str, int]:
        patterns, excluded = input_patterns(job), job.excluded_inputs
        common = tuple(pattern for pattern in patterns if pattern in self._common)
        parts: list[_Stored] = []
        if common:
            if (key := (common, excluded)) not in known:
                known[key] = self._read(common, excluded, ())
                if len(known[key].files) >= MANY_FILES:
                    self._large[key] = known[key]
            parts.append(known[key])
        if own := tuple(pattern for pattern in patterns if pattern not in self._common):
            if (whole := (patterns, excluded, "own")) not in known:
                known[whole] = self._read(own, excluded, parts[0].files if parts else ())
            parts.append(known[whole])
        return " ".join(part.name for part in parts), sum(part.size for part in parts)

    def _read(
        self, patterns: Iterable[str], excluded: Iterable[str], counted: Container[str]
    ) -> _Stored:
        without = AnyOf(self._own_paths, Patterns(excluded), counted)
        files = with_digests(self._scanner, input_files(self._scanner.workspace, patterns, without))
        return _Stored(self._records.put_manifest(files), files, total_size(files))
