"""What lay under a job's `outputs` before an attempt, copies of it, and what has changed since."""

import fcntl
import os
import shutil
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from yurt.files.globs import AnyOf, Patterns, folders_of, matches, outside_of, parents_of
from yurt.files.manifest import (
    FileState,
    Manifest,
    Stamp,
    file_time,
    looks_same,
    state_of,
    state_paths,
    states_of,
    walk_into,
)
from yurt.files.scanner import has_settled, open_file
from yurt.files.undo.journals import journals_of

COPIED_BYTES = 256 * 2**20  # An attempt's smallest files come first. Reflinks do not count.
REFLINK_FROM_BYTES = 2**20
TAIL_BYTES = 64
MOST_TAILS = 1000
_FICLONE = 0x40049409
_CHUNK = 2**20

Ends = dict[str, tuple[int, bytes]]  # The size and the last bytes of each file.


class Copy(Struct, array_like=True, frozen=True, gc=False):
    """Small files share one file, since creating a file costs more than filling it."""

    file: str
    offset: int


class Change(Struct, array_like=True, gc=False):
    before: FileState | None
    after: FileState | None
    copy: Copy | None = None  # The content before.
    #: The file's last bytes, which show whether a later edit kept what the attempt wrote.
    tail: bytes = b""
    is_later: bool = False  # The path was last changed after the attempt had died.

    @property
    def is_of_folder(self) -> bool:
        return all(state.is_folder for state in (self.before, self.after) if state)


class Baseline(Struct):
    began: int
    files: Manifest
    copies: dict[str, Copy]


class Outputs:
    def __init__(self, workspace: Path, copies_folder: Path, ignored: Path) -> None:
        self.workspace, self.copies = workspace, Copies(copies_folder)
        self.ignored = {os.path.relpath(ignored, workspace), *state_paths(workspace, ignored)}

    def linked_files(self, patterns: Iterable[str]) -> list[str]:
        """The files that outputs are links to. A job writes to those through the links."""
        paths = (self.workspace / path for path in matches(self.workspace, patterns))
        return [
            os.path.relpath(path.resolve(), self.workspace.resolve())
            for path in paths
            if os.path.islink(path) and os.path.isfile(path)
        ]

    def scan(self, patterns: Iterable[str], excluded: Iterable[str] = ()) -> Manifest:
        without = AnyOf(self.ignored, Patterns(excluded))
        tops = outside_of(matches(self.workspace, patterns), without)
        return walk_into(self.workspace, tops, without=without)

    def journals(self, patterns: Iterable[str]) -> Manifest:
        return states_of(self.workspace, matches(self.workspace, journals_of(patterns)))

    def baseline(self, patterns: Collection[str], excluded: Iterable[str] = ()) -> Baseline:
        """Call `copies.release` with its copies once they are not needed."""
        began, found = file_time(), self.scan(patterns, excluded) | self.journals(patterns)
        files = {path: state for path, state in found.items() if state.is_file}
        return Baseline(began, found, self.copies.take(self.workspace, files, began))

    def changes(
        self, now: Manifest, baseline: Baseline, died: int | None = None
    ) -> dict[str, Change]:
        """`now` has the outputs and their journals. `died` is when a killed attempt ended."""
        paths = baseline.files.keys() | now.keys()
        links, found = self._new_links(paths, baseline), {}
        for path in paths:
            change = Change(baseline.files.get(path), now.get(path), baseline.copies.get(path))
            if links and (through := [folder for folder in parents_of(path) if folder in links]):
                # What the path leads to now lies elsewhere. It comes back once the link is gone.
                if change.before and through[0] in now:
                    found[path], change.after = change, None
            elif not self._is_untouched(path, change, baseline.began):
                found[path] = change
                if change.after and died is not None:
                    change.is_later = change.after.changed > died
        written = (item for item in found.items() if item[1].after and not item[1].is_later)
        for path, change in islice(written, MOST_TAILS):
            if change.after and change.after.is_file:
                grown = change.after.size - (change.before.size if change.before else 0)
                tail = self.tail(path, change.after.size)
                change.tail = tail[-grown:] if grown > 0 else tail
        return found

    def state(self, path: str) -> FileState | None:
        with suppress(OSError):
            return state_of(f"{self.workspace}/{path}")
        return None

    def tail(self, path: str, size: int) -> bytes:
        """The bytes just before that offset, or nothing if they cannot be read."""
        with suppress(OSError):
            start = max(0, size - TAIL_BYTES)
            return b"".join(_chunks(self.workspace / path, start, size - start))
        return b""

    def ends_of(self, texts: Mapping[str, bytes]) -> Ends:
        """The ends of the files that still contain the text given for each."""
        return {
            path: (state.size, self.tail(path, state.size))
            for path, text in texts.items()
            if (state := self.state(path)) and state.is_file and self._contains(path, text)
        }

    def extended(self, ends: Ends) -> list[str]:
        """The files that have grown since `ends_of`, and still have their old ends."""
        return [
            path
            for path, (size, tail) in ends.items()
            if (state := self.state(path)) and state.size > size and self.tail(path, size) == tail
        ]

    def _contains(self, path: str, text: bytes) -> bool:
        with suppress(OSError), open_file(self.workspace / path) as file:
            window = b""
            while chunk := file.read(_CHUNK):
                if text in (window := window[-TAIL_BYTES:] + chunk):
                    return True
        return False

    def _is_untouched(self, path: str, change: Change, began: int) -> bool:
        old, new = change.before, change.after
        if not looks_same(old, new):
            return False
        if not (old and new and change.copy):
            return True
        if old.stamp == new.stamp and has_settled(old, began):
            return True
        # A write may keep a file's size and time.
        copied = self.copies.read(change.copy, old.size)
        with suppress(OSError):
            return all(map(bytes.__eq__, copied, _chunks(self.workspace / path, 0, new.size)))
        return True

    def _new_links(self, paths: Collection[str], baseline: Baseline) -> set[str]:
        """The links that the attempt made, among the folders through which the paths lead."""
        found = set()
        for folder in folders_of(paths):
            if (state := self.state(folder)) and state.link:
                old = baseline.files.get(folder)
                if state.link != old.link if old else state.changed >= baseline.began:
                    found.add(folder)
        return found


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

    def has(self, copy: Copy | None) -> bool:
        return bool(copy and (self.folder / copy.file).exists())

    def read(self, copy: Copy, size: int) -> Iterator[bytes]:
        return _chunks(self.folder / copy.file, copy.offset, size)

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
                        joined.writelines(_chunks(root / path, 0, size))
                        found[path] = copy
                self._sizes[target.name] = joined.tell()
        except OSError:
            target.unlink(missing_ok=True)
            raise
        return found


def _chunks(path: Path, start: int, size: int) -> Iterator[bytes]:
    """Raises OSError if the file is too short."""
    with open_file(path) as file:
        file.seek(start)
        while size:
            if not (chunk := file.read(min(size, _CHUNK))):
                raise OSError(0, "it was cut short", path)
            size -= len(chunk)
            yield chunk
