"""Copies of outputs, from which an attempt can be undone."""

import fcntl
import os
import shutil
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.files.manifest import Manifest, Stamp
from yurt.files.scanner import has_settled, open_file

COPIED_BYTES = 256 * 2**20  # An attempt's smallest files come first. Reflinks do not count.
REFLINK_FROM_BYTES = 2**20
CHUNK = 2**20
_FICLONE = 0x40049409


class Copy(Struct, array_like=True, frozen=True, gc=False):
    """Small files share one file, since creating a file costs more than filling it."""

    file: str
    offset: int


class Copies:
    """The copies of one run. Jobs that share a folder share the copies of its files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._known: dict[tuple[str, Stamp], Copy] = {}
        self._sizes: dict[str, int] = {}  # The size of each file in the folder.
        self._users = Counter[str]()
        self._unused: dict[str, None] = {}  # The oldest first.
        self._unused_bytes = 0
        self._may_reflink = True

    def take(self, root: Path, files: Manifest, now: int) -> dict[str, Copy]:
        """Leaves out what does not fit or cannot be read. Call `release` with the result.

        A file that changed just before `now` could change again and keep its times, so its copy is
        not shared.
        """
        if not files:
            return {}
        with self._lock:
            found: dict[str, Copy] = {}
            with suppress(OSError):  # A full disk leaves the files without copies.
                self.folder.mkdir(exist_ok=True)
                found = self._take(root, files)
            for path, copy in found.items():
                if has_settled(files[path], now):
                    self._known[path, files[path].stamp] = copy
            for name in {copy.file for copy in found.values()}:
                self._users[name] += 1
                if name in self._unused:
                    del self._unused[name]
                    self._unused_bytes -= self._sizes[name]
            return found

    def hold(self, copies: Collection[Copy]) -> None:
        """Keep copies that somebody else took, until one more `release`."""
        with self._lock:
            self._users.update({copy.file for copy in copies})

    def has(self, copy: Copy | None) -> bool:
        return bool(copy and (self.folder / copy.file).exists())

    def read(self, copy: Copy, size: int) -> Iterator[bytes]:
        return chunks(self.folder / copy.file, copy.offset, size)

    def release(self, copies: Collection[Copy]) -> None:
        """Keep the latest, for the next job and for a success that `--resume` must repeat."""
        if not copies:
            return
        with self._lock:
            for name in {copy.file for copy in copies} & self._sizes.keys():
                self._users[name] -= 1
                if not self._users[name]:
                    self._unused[name] = None
                    self._unused_bytes += self._sizes[name]
            while self._unused_bytes > COPIED_BYTES:
                del self._unused[name := next(iter(self._unused))]
                self._unused_bytes -= self._sizes.pop(name)
                (self.folder / name).unlink(missing_ok=True)

    def _take(self, root: Path, files: Manifest) -> dict[str, Copy]:
        found, small = {}, {}
        room = min(COPIED_BYTES, shutil.disk_usage(self.folder).free // 4)
        for path, state in sorted(files.items(), key=lambda item: item[1].size):
            room -= state.size
            may_reflink = self._may_reflink and (state.size >= REFLINK_FROM_BYTES or room < 0)
            if (known := self._known.get((path, state.stamp))) and known.file in self._sizes:
                found[path] = known
            elif may_reflink and (clone := self._reflink(root / path)):
                found[path] = clone
                room += state.size
            elif room >= 0:
                small[path] = state.size
        return found | self._join(root, small) if small else found

    def _reflink(self, path: Path) -> Copy | None:
        target = self.folder / os.urandom(8).hex()
        with suppress(OSError), open_file(path) as source, target.open("xb") as clone:
            try:
                fcntl.ioctl(clone, _FICLONE, source.fileno())
            except OSError:
                self._may_reflink = False
                target.unlink()
                raise
            self._sizes[target.name] = os.fstat(clone.fileno()).st_size
            return Copy(target.name, 0)
        return None

    def _join(self, root: Path, sizes: Mapping[str, int]) -> dict[str, Copy]:
        found, target = {}, self.folder / os.urandom(8).hex()
        try:
            with target.open("xb") as joined:
                for path, size in sizes.items():
                    copy = Copy(target.name, joined.tell())
                    with suppress(OSError):
                        joined.writelines(chunks(root / path, 0, size))
                        found[path] = copy
                self._sizes[target.name] = joined.tell()
        except OSError:
            target.unlink(missing_ok=True)
            raise
        return found


def chunks(path: Path, start: int, size: int) -> Iterator[bytes]:
    """Raises OSError if the file is too short."""
    with open_file(path) as file:
        file.seek(start)
        while size:
            if not (chunk := file.read(min(size, CHUNK))):
                raise OSError(0, "it was cut short", path)
            size -= len(chunk)
            yield chunk
