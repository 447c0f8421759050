"""What a run's folder says of its jobs' files.

`JOB_ID.begun` is written before an attempt, and is replaced by `JOB_ID.files` once it has ended.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from yurt.files.inputs import Manifest
from yurt.files.undo.outputs import Baseline, Change
from yurt.store.database import explained

BEAT_SECONDS = 0.25
_AFTER_LAST_BEAT_NS = 10**9


class Record(Struct, omit_defaults=True):
    """Of a job's latest attempt."""

    inputs: str | None = None  # The file that holds their manifest, which many jobs may share.
    outputs: list[bytes] = []  # What a success left.
    outdated: bytes | None = None  # An input of which it was sent an earlier version.
    patterns: list[bytes] = []  # Its declared outputs.
    baseline: Baseline | None = None  # Until it has ended.
    is_remote: bool = False  # It writes to a copy of the workspace, on another machine.
    began: int = 0
    succeeded: bool = False
    changes: dict[bytes, Change] = {}  # To its outputs.
    neighbours: dict[int, list[bytes]] = {}  # The outputs of the jobs that ran beside it, by id.
    other_runs: list[bytes] = []  # Likewise, of other runs in the workspace.
    #: Outputs that may hold what an earlier attempt wrote, if they contain this text.
    leftovers: dict[bytes, bytes] = {}
    #: Inputs that were changed while it ran, each with its time of change. 0 means removed.
    consumed: dict[bytes, int] = {}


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

    def outputs_written(self, start: int, end: int) -> list[bytes]:
        """The declared outputs of the attempts that ran at some point between two file times."""
        if self.death() < start:
            return []
        ended = (path for path in self.folder.glob("*.files") if _time_of(path) >= start)
        records = (self._read(path.name) for path in (*self.folder.glob("*.begun"), *ended))
        return [
            each for record in records if record and record.began <= end for each in record.patterns
        ]

    def death(self) -> int:
        """The file time by which the jobs of a killed yurt had stopped writing, or 0."""
        beat, swept = _time_of(self.heartbeat), _time_of(self.swept)
        # Only the heartbeat is there after a power cut.
        return swept if swept >= beat else beat + _AFTER_LAST_BEAT_NS

    def manifest(self, name: str) -> Manifest | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode((self.folder / name).read_bytes(), type=Manifest)
        return None

    def put_manifest(self, manifest: Manifest) -> str:
        encoded = msgspec.msgpack.encode(manifest)
        path = self.folder / f"{hashlib.sha256(encoded).hexdigest()[:24]}.inputs"
        with explained(self.folder):
            if not path.exists() or path.stat().st_size != len(encoded):
                path.write_bytes(encoded)
        return path.name

    def _read(self, name: str) -> Record | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):  # A power cut may lose a file.
            return msgspec.msgpack.decode((self.folder / name).read_bytes(), type=Record)
        return None

    def _write(self, name: str, record: Record) -> None:
        with explained(self.folder):
            (self.folder / name).write_bytes(msgspec.msgpack.encode(record))


def _time_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0
