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
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from yurt.base.atomic import drafting
from yurt.files.manifest import FileState, Manifest
from yurt.files.scanner import Memo, hash_of

MOST_HASHES = 1_000_000  # A workspace's memo drops files that are gone only at this size.
ABANDONED_SECONDS = 3600
_SUM_BYTES = 32

T = TypeVar("T")
_Item = tuple[int, bytes]  # A file as it is stored: its mode, and its link's text or its digest.


class CacheEntry(Struct):
    """The manifests hold only `FileState.content`."""

    parts: dict[str, bytes]  # The key's digests. One that covers files names the manifest's blob.
    made: Manifest
    #: Outputs that were there before the job, and that it left alone. They may be another
    #: state's, so they are never restored, and must be the same for a hit.
    kept: Manifest


class _StoredEntry(Struct):
    parts: dict[str, bytes]
    made: dict[bytes, _Item]
    kept: dict[bytes, _Item]


class Notes(Struct):
    hashes: Memo = {}
    last_keys: dict[str, str] = {}  # By job.


class Cache:
    def __init__(self, state: Path) -> None:
        self._folder = f"{state}/cache"
        self._locks: int | None = None

    def entry(self, key: str) -> CacheEntry | None:
        return _read_entry(self._entry_file(key))

    def keep_entry(self, key: str, run: Path) -> None:
        """Link it into a run's folder, where `--resume` finds it whatever becomes of the cache."""
        entry, kept = self._entry_file(key), f"{run}/{key}.entry"
        try:
            os.link(entry, kept)
        except OSError:
            with suppress(OSError):
                shutil.copyfile(entry, kept)

    def kept_entry(self, key: str, run: Path) -> CacheEntry | None:
        return _read_entry(f"{run}/{key}.entry")

    def has_entry(self, key: str) -> bool:
        return os.path.exists(self._entry_file(key))

    def put_entry(self, key: str, entry: CacheEntry) -> None:
        stored = _StoredEntry(entry.parts, dict(_items(entry.made)), dict(_items(entry.kept)))
        self._write(self._entry_file(key), stored)

    def note_use(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self._entry_file(key))

    def remove_entry(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(self._entry_file(key))

    def blob(self, digest: bytes) -> str:
        return f"{self._folder}/blobs/{digest.hex()}"

    def is_whole(self, digest: bytes) -> bool:
        """A damaged blob is removed, so that it can be stored again."""
        with suppress(OSError):
            if hash_of(self.blob(digest)) == digest:
                return True
            os.unlink(self.blob(digest))
        return False

    def put_file(self, file: Path, digest: bytes) -> None:
        if not self.is_whole(digest):
            with self._drafting(self.blob(digest)) as draft:
                shutil.copyfile(file, draft)
                if hash_of(draft) != digest:
                    raise OSError(0, "it changed while it was being stored", file)

    def put_bytes(self, content: bytes) -> None:
        if not os.path.exists(blob := self.blob(hashlib.sha256(content).digest())):
            with self._drafting(blob) as draft:
                draft.write_bytes(content)

    def notes(self, workspace: Path) -> Notes:
        return _read(self._notes_file(workspace), Notes) or Notes()

    def add_notes(self, workspace: Path, new: Notes) -> None:
        old = self.notes(workspace)  # Another run may have added to them.
        hashes = old.hashes | new.hashes if len(old.hashes) < MOST_HASHES else new.hashes
        self._write(self._notes_file(workspace), Notes(hashes, old.last_keys | new.last_keys))

    def try_lock(self, name: str) -> bool:
        """Keep other processes out. A lock is one byte of one file, since names are many."""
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
        blobs, entries = self._files_in("blobs"), self._files_in("entries")
        records = entries | self._files_in("workspaces")
        kept, room = set[str](), most_bytes
        for path in sorted(records, key=lambda path: -records[path].st_mtime_ns):
            used = {path: records[path].st_size}
            if path in entries:
                if not (entry := _read(path, _StoredEntry)):
                    continue
                digests = {digest for mode, digest in entry.made.values() if stat.S_ISREG(mode)}
                own = set(map(self.blob, digests.union(entry.parts.values()))) - kept
                used |= {blob: blobs[blob].st_size for blob in own if blob in blobs}
            if (size := sum(used.values())) <= room:
                room -= size
                kept.update(used)
        abandoned = time.time() - ABANDONED_SECONDS
        drafts = self._files_in("drafts").items()
        doomed = {path: facts for path, facts in (records | blobs).items() if path not in kept}
        doomed |= {path: facts for path, facts in drafts if facts.st_mtime < abandoned}
        if not dry_run:
            for path in doomed:
                Path(path).unlink(missing_ok=True)
        return sum(facts.st_size for facts in doomed.values())

    def _files_in(self, folder: str) -> dict[str, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(f"{self._folder}/{folder}") as files:
            for file in files:
                with suppress(FileNotFoundError):
                    found[file.path] = file.stat()
        return found

    def _entry_file(self, key: str) -> str:
        return f"{self._folder}/entries/{key}"

    def _notes_file(self, workspace: Path) -> str:
        return f"{self._folder}/workspaces/{hashlib.sha256(bytes(workspace)).hexdigest()[:32]}"

    def _write(self, path: str, value: Struct) -> None:
        body = msgspec.msgpack.encode(value)
        with self._drafting(path) as draft:
            draft.write_bytes(hashlib.sha256(body).digest() + body)

    def _drafting(self, target: str) -> AbstractContextManager[Path]:
        for folder in (drafts := f"{self._folder}/drafts", os.path.dirname(target)):
            os.makedirs(folder, 0o700, exist_ok=True)
        return drafting(target, drafts)


def encode_manifest(manifest: Manifest) -> bytes:
    """Keys hash these bytes, so any change to the format empties every cache."""
    return msgspec.msgpack.encode(sorted(_items(manifest)))


def decode_manifest(blob: bytes) -> Manifest:
    """Raises msgspec.DecodeError."""
    return _manifest(msgspec.msgpack.decode(blob, type=list[tuple[bytes, _Item]]))


def _items(manifest: Manifest) -> Iterator[tuple[bytes, _Item]]:
    for path, state in manifest.items():
        content = state.digest
        if state.link:
            is_followed = not stat.S_ISLNK(state.mode)
            content = os.fsencode(state.link) + (b"\0" + content if is_followed else b"")
        yield os.fsencode(path), (state.mode, content)


def _manifest(items: Iterable[tuple[bytes, _Item]]) -> Manifest:
    return {
        os.fsdecode(path): FileState(mode, link=os.fsdecode(content))
        if stat.S_ISLNK(mode)
        else FileState(mode, digest=content)
        for path, (mode, content) in items
    }


def _read_entry(path: str) -> CacheEntry | None:
    if not (entry := _read(path, _StoredEntry)):
        return None
    return CacheEntry(entry.parts, _manifest(entry.made.items()), _manifest(entry.kept.items()))


def _read(path: str, kind: type[T]) -> T | None:
    with suppress(OSError, msgspec.DecodeError), open(path, "rb", 0) as file:
        data = file.readall()
        if hashlib.sha256(body := data[_SUM_BYTES:]).digest() == data[:_SUM_BYTES]:
            return msgspec.msgpack.decode(body, type=kind)
    return None


def _byte_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
