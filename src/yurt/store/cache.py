"""What cached jobs made, in the state folder's `cache`.

`blobs` holds content under its hash, `entries` a record for each key, and `workspaces` what saves
work in the next run there. Each file is renamed into place, and checked when it is read. So none
is ever needed, and any may be removed at any time.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from yurt.files.contents import Hashes, Items, hash_of

MOST_HASHES = 1_000_000  # For a workspace. Those of files that have gone are dropped only then.
ABANDONED_SECONDS = 3600
_SUM_BYTES = 32

T = TypeVar("T")


class Entry(Struct):
    parts: dict[str, bytes]  # Of its key, each a hash. One that covers files is that of a blob.
    made: Items
    #: Outputs that were there before the job, and that it left alone. They may be another
    #: state's, so they are never restored, and must be the same for a hit.
    kept: Items

    @property
    def contents(self) -> set[bytes]:
        return {digest for mode, digest in self.made.values() if stat.S_ISREG(mode)}


class Notes(Struct):
    hashes: Hashes = {}
    last_keys: dict[str, str] = {}  # By job.


class Cache:
    def __init__(self, state: Path) -> None:
        self._folder = f"{state}/cache"
        self._locks: int | None = None

    def entry(self, key: str) -> Entry | None:
        return self._read(f"{self._folder}/entries/{key}", Entry)

    def keep_entry(self, key: str, run: Path) -> None:
        """In a run's folder, where `--resume` finds it whatever becomes of the cache."""
        entry, kept = f"{self._folder}/entries/{key}", f"{run}/{key}.entry"
        try:
            os.link(entry, kept)
        except OSError:
            with suppress(OSError):
                shutil.copyfile(entry, kept)

    def kept_entry(self, key: str, run: Path) -> Entry | None:
        return self._read(f"{run}/{key}.entry", Entry)

    def has_entry(self, key: str) -> bool:
        return os.path.exists(f"{self._folder}/entries/{key}")

    def put_entry(self, key: str, entry: Entry) -> None:
        self._write(f"entries/{key}", entry)

    def note_use(self, key: str) -> None:
        with suppress(OSError):
            os.utime(f"{self._folder}/entries/{key}")

    def remove_entry(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self._folder}/entries/{key}")

    def blob(self, digest: bytes) -> str:
        return f"{self._folder}/blobs/{digest.hex()}"

    def is_whole(self, digest: bytes) -> bool:
        """A damaged blob is removed, so that it can be stored again."""
        with suppress(OSError):
            if hash_of(self.blob(digest)) == digest:
                return True
            os.unlink(self.blob(digest))
        return False

    def put_file(self, file: bytes, digest: bytes) -> None:
        if not self.is_whole(digest):
            with self._drafting(self.blob(digest)) as draft:
                shutil.copyfile(file, draft)
                if hash_of(draft) != digest:
                    raise OSError(0, "it changed while it was being stored", file)

    def put_bytes(self, content: bytes) -> None:
        if not os.path.exists(blob := self.blob(hashlib.sha256(content).digest())):
            with self._drafting(blob) as draft:
                Path(draft).write_bytes(content)

    def notes(self, workspace: Path) -> Notes:
        return self._read(f"{self._folder}/{_notes_file(workspace)}", Notes) or Notes()

    def add_notes(self, workspace: Path, new: Notes) -> None:
        old = self.notes(workspace)  # Another run may have added to them.
        hashes = old.hashes | new.hashes if len(old.hashes) < MOST_HASHES else new.hashes
        self._write(_notes_file(workspace), Notes(hashes, old.last_keys | new.last_keys))

    def try_lock(self, name: str) -> bool:
        """Against other processes. One byte of one file, since there may be very many names."""
        if self._locks is None:
            os.makedirs(self._folder, exist_ok=True)
            self._locks = os.open(f"{self._folder}/locks", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, name: str) -> None:
        if self._locks is not None:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _byte_of(name))

    def close(self) -> None:
        if self._locks is not None:
            os.close(self._locks)

    def shrink(self, most_bytes: int, *, dry_run: bool = False) -> int:
        """Keep what was used last, as far as it fits. Gives the bytes freed."""
        blobs = self._files_in("blobs")
        records = self._files_in("entries") | self._files_in("workspaces")
        kept, room = set[str](), most_bytes
        for path in sorted(records, key=lambda each: -records[each].st_mtime_ns):
            folder, name = path.split("/")[-2:]
            used = {path: records[path].st_size}
            if folder == "entries":
                if not (entry := self.entry(name)):
                    continue
                own = map(self.blob, entry.contents | set(entry.parts.values()))
                used |= {
                    each: blobs[each].st_size for each in own if each in blobs and each not in kept
                }
            if (size := sum(used.values())) <= room:
                room -= size
                kept.update(used)
        abandoned = time.time() - ABANDONED_SECONDS
        drafts = self._files_in("drafts").items()
        doomed = {path: facts for path, facts in (records | blobs).items() if path not in kept}
        doomed |= {path: facts for path, facts in drafts if facts.st_mtime < abandoned}
        for path in () if dry_run else doomed:
            with suppress(FileNotFoundError):
                os.unlink(path)
        return sum(facts.st_size for facts in doomed.values())

    def _files_in(self, folder: str) -> dict[str, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(f"{self._folder}/{folder}") as files:
            for file in files:
                with suppress(FileNotFoundError):
                    found[file.path] = file.stat()
        return found

    def _read(self, path: str, kind: type[T]) -> T | None:
        with (
            suppress(OSError, msgspec.DecodeError),
            open(path, "rb", 0) as file,
        ):
            data = file.readall()
            if hashlib.sha256(body := data[_SUM_BYTES:]).digest() == data[:_SUM_BYTES]:
                return msgspec.msgpack.decode(body, type=kind)
        return None

    def _write(self, name: str, value: Struct) -> None:
        body = msgspec.msgpack.encode(value)
        with self._drafting(f"{self._folder}/{name}") as draft:
            Path(draft).write_bytes(hashlib.sha256(body).digest() + body)

    @contextmanager
    def _drafting(self, target: str) -> Iterator[str]:
        draft = f"{self._folder}/drafts/{os.urandom(8).hex()}"
        for path in (draft, target):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        try:
            yield draft
            os.replace(draft, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise


def _notes_file(workspace: Path) -> str:
    return f"workspaces/{hashlib.sha256(bytes(workspace)).hexdigest()[:32]}"


def _byte_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
