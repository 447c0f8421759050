"""What a run's folder says of its jobs' files.

`JOB_ID.begun` is written before an attempt, and is replaced by `JOB_ID.files` once it has ended.
"""

import hashlib
import os
import stat
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from yurt.files import codec
from yurt.files.manifest import FileState, Manifest
from yurt.files.undo.outputs import Baseline, Change
from yurt.store.database import explained

BEAT_SECONDS = 0.25
_AFTER_LAST_BEAT_NS = 10**9

_StoredManifest = dict[bytes, tuple[int, int, int, bytes | None]]  # Size, two times and digest.


class Record(Struct, omit_defaults=True):
    """The files of a job's latest attempt."""

    #: The files that hold its manifest, separated by spaces. Many jobs may share one.
    inputs: str | None = None
    outputs: list[bytes] = []  # What a success left.
    outdated: str | None = None  # An input of which the job was sent an earlier version.
    patterns: list[str] = []  # The declared outputs.
    excluded: tuple[str, ...] = ()  # What they leave out.
    baseline: Baseline | None = None  # Dropped once the attempt has ended.
    is_remote: bool = False  # The attempt writes to a copy of the workspace, on another machine.
    began: int = 0
    succeeded: bool = False
    changes: dict[str, Change] = {}  # What the attempt did to its outputs.
    neighbours: dict[int, list[str]] = {}  # The outputs of the jobs that ran beside it, by id.
    other_runs: list[str] = []  # The outputs of such jobs in other runs.
    #: Outputs that may hold what an earlier attempt wrote, if they contain this text.
    leftovers: dict[str, bytes] = {}
    #: Inputs that were changed while it ran, each with its time of change. 0 means removed.
    consumed: dict[str, int] = {}

    def written_beside(self, without: Container[int] = ()) -> set[str]:
        """The declared outputs of all jobs that ran at the same time, less the jobs `without`."""
        neighbours = self.neighbours.copy()  # The loop adds to them while a thread reads.
        groups = (outputs for job, outputs in neighbours.items() if job not in without)
        return set(self.other_runs).union(*groups)


class Records:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.copies = folder / "copies"
        self.heartbeat = folder / "alive"  # Touched while a job with outputs runs.
        self.swept = folder / "swept"  # Created once the jobs of a killed yurt are dead.

    def begun(self, job: int) -> Record | None:
        return self._read(f"{job}.begun")

    def ended(self, job: int) -> Record | None:
        return self._read(f"{job}.files")

    def put_begun(self, job: int, record: Record) -> None:
        self._write(f"{job}.begun", record)

    def put_ended(self, job: int, record: Record) -> None:
        self._write(f"{job}.files", record)
        (self.folder / f"{job}.begun").unlink(missing_ok=True)

    def last_written(self, job: int) -> int:
        """The file time at which its latest attempt ended, or 0."""
        return _time_of(self.folder / f"{job}.files")

    def attempts_between(self, start: int, end: int) -> list[Record]:
        """The attempts that ran at some point between two file times."""
        if self.death() < start:
            return []
        ended = (path for path in self.folder.glob("*.files") if _time_of(path) >= start)
        records = (self._read(path.name) for path in (*self.folder.glob("*.begun"), *ended))
        return [record for record in records if record and record.began <= end]

    def death(self) -> int:
        """The file time by which the jobs of a killed yurt had stopped writing, or 0."""
        beat, swept = _time_of(self.heartbeat), _time_of(self.swept)
        # Only the heartbeat is there after a power cut.
        return swept if swept >= beat else beat + _AFTER_LAST_BEAT_NS

    def manifest(self, names: str) -> Manifest | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            files = ((self.folder / name).read_bytes() for name in names.split())
            parts = (msgspec.msgpack.decode(file, type=_StoredManifest) for file in files)
            return {
                os.fsdecode(path): FileState(stat.S_IFREG, size, mtime, ctime, digest=digest or b"")
                for stored in parts
                for path, (size, mtime, ctime, digest) in stored.items()
            }
        return None

    def put_manifest(self, manifest: Manifest) -> str:
        stored: _StoredManifest = {
            os.fsencode(path): (state.size, state.modified, state.changed, state.digest)
            for path, state in manifest.items()
        }
        encoded = msgspec.msgpack.encode(stored)
        path = self.folder / f"{hashlib.sha256(encoded).hexdigest()[:24]}.inputs"
        with explained(self.folder):
            if not path.exists() or path.stat().st_size != len(encoded):
                path.write_bytes(encoded)
        return path.name

    def _read(self, name: str) -> Record | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):  # A power cut may lose a file.
            return codec.decode((self.folder / name).read_bytes(), Record)
        return None

    def _write(self, name: str, record: Record) -> None:
        with explained(self.folder):
            (self.folder / name).write_bytes(codec.encode(record))


def outputs_written(runs: Iterable[Records], start: int, end: int) -> list[str]:
    """The declared outputs of the attempts that these runs had between two file times."""
    records = (record for run in runs for record in run.attempts_between(start, end))
    return sorted({pattern for record in records for pattern in record.patterns})


def _time_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0
