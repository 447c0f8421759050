"""What lay under a job's `outputs` before an attempt, and what the attempt changed there."""

import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from yurt.files.contents import open_file, tick_of
from yurt.files.globs import is_within, matches
from yurt.files.listing import listing
from yurt.files.undo.copies import Copies, Copy, Version, chunks
from yurt.files.undo.journals import journals_of

TAIL_BYTES = 64
MOST_TAILS = 1000
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which the kernel stamps files.


class Entry(Struct, array_like=True, gc=False):
    """A file, folder or link at one moment."""

    mode: int
    size: int
    modified: int
    changed: int
    inode: int
    user: int
    group: int
    target: bytes | None = None  # Of a link.
    copy: Copy | None = None

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Change(Struct, array_like=True, gc=False):
    before: Entry | None
    after: Entry | None
    #: The file's last bytes, which show whether a later edit kept what the attempt wrote.
    tail: bytes = b""
    is_later: bool = False  # The path was last changed after the attempt had died.


class Baseline(Struct):
    began: int
    entries: dict[bytes, Entry]

    @property
    def copies(self) -> list[Copy]:
        return [entry.copy for entry in self.entries.values() if entry.copy]


def file_time() -> int:
    return time.clock_gettime_ns(_FILE_CLOCK)


def looks_same(one: Entry | None, other: Entry | None) -> bool:
    """By what a restored file keeps: not its inode, or its time of change."""
    if not (one and other):
        return one is other
    has_same_content = (one.size, one.modified) == (other.size, other.modified) or not one.is_file
    return has_same_content and (one.mode, one.target) == (other.mode, other.target)


class Outputs:
    """Reads the outputs in one workspace. Paths are bytes, since they are stored."""

    def __init__(self, workspace: Path, copies: Copies, ignored: Path) -> None:
        self.workspace, self.copies = workspace, copies
        self.root = os.fsencode(f"{workspace}/")
        self.ignored = {os.path.relpath(ignored, workspace)}

    def linked_files(self, patterns: Iterable[str]) -> list[str]:
        """The files that outputs are links to. A job writes to those through the links."""
        paths = (self.workspace / path for path in matches(self.workspace, patterns))
        return [
            os.path.relpath(path.resolve(), self.workspace.resolve())
            for path in paths
            if os.path.islink(path) and os.path.isfile(path)
        ]

    def listing(self, patterns: Collection[str]) -> set[str]:
        return listing(self.workspace, patterns) | self.journals(patterns)

    def journals(self, patterns: Collection[str]) -> set[str]:
        return matches(self.workspace, journals_of(patterns))

    def baseline(self, patterns: Collection[str]) -> Baseline:
        """Call `copies.release` with its copies once they are not needed."""
        began, entries = file_time(), self._scan(self.listing(patterns))
        files = {
            self.root + path: Version(entry.size, entry.inode, entry.changed)
            for path, entry in entries.items()
            if entry.is_file
        }
        for path, copy in self.copies.take(files, began).items():
            entries[path.removeprefix(self.root)].copy = copy
        return Baseline(began, entries)

    def changes(
        self, present: set[str], baseline: Baseline, died: int | None = None
    ) -> dict[bytes, Change]:
        """`present` is a listing of the outputs. Give `died` if the attempt ended some time ago."""
        before, now = baseline.entries, self._scan(present)
        links = self._new_links(before.keys() | now.keys(), baseline)
        found = {}
        for path in before.keys() | now.keys():
            old, new = before.get(path), now.get(path)
            if links and (through := [each for each in parents_of(path) if each in links]):
                # What the path leads to now lies elsewhere. It comes back once the link is gone.
                if old and through[0] in now:
                    found[path] = Change(old, None)
            elif not self._is_untouched(path, old, new, baseline.began):
                is_later = bool(new and died is not None and new.changed > died)
                found[path] = Change(old, new, is_later=is_later)
        written = (item for item in found.items() if item[1].after and not item[1].is_later)
        for path, change in islice(written, MOST_TAILS):
            if change.after and change.after.is_file:
                grown = change.after.size - (change.before.size if change.before else 0)
                tail = self.tail(path, change.after.size)
                change.tail = tail[-grown:] if grown > 0 else tail
        return found

    def entry(self, path: bytes) -> Entry | None:
        try:
            facts = os.lstat(self.root + path)
            target = os.readlink(self.root + path) if stat.S_ISLNK(facts.st_mode) else None
        except OSError:
            return None
        times, owner = (facts.st_mtime_ns, facts.st_ctime_ns), (facts.st_uid, facts.st_gid)
        return Entry(facts.st_mode, facts.st_size, *times, facts.st_ino, *owner, target)

    def tail(self, path: bytes, size: int) -> bytes:
        """The bytes just before that offset. Nothing if they cannot be read."""
        with suppress(OSError):
            start = max(0, size - TAIL_BYTES)
            return b"".join(chunks(self.root + path, start, size - start))
        return b""

    def contains(self, path: bytes, text: bytes) -> bool:
        with suppress(OSError), open_file(self.root + path) as file:
            window = b""
            while chunk := file.read(2**20):
                if text in (window := window[-TAIL_BYTES:] + chunk):
                    return True
        return False

    def ends_of(self, tails: Mapping[bytes, bytes]) -> dict[bytes, tuple[int, bytes]]:
        """The size and last bytes of each file that still contains the text given for it."""
        return {
            path: (entry.size, self.tail(path, entry.size))
            for path, text in tails.items()
            if (entry := self.entry(path)) and entry.is_file and self.contains(path, text)
        }

    def extended(self, ends: Mapping[bytes, tuple[int, bytes]]) -> list[bytes]:
        """The files that have grown since `ends_of`, and still have their old ends."""
        return [
            path
            for path, (size, tail) in ends.items()
            if (entry := self.entry(path)) and entry.size > size and self.tail(path, size) == tail
        ]

    def _scan(self, paths: Iterable[str]) -> dict[bytes, Entry]:
        names = (os.fsencode(path) for path in paths if not is_within(path, self.ignored))
        return {name: entry for name in names if (entry := self.entry(name))}

    def _is_untouched(self, path: bytes, old: Entry | None, new: Entry | None, began: int) -> bool:
        if not looks_same(old, new):
            return False
        if not (old and new and old.copy):
            return True
        if old.changed == new.changed and old.changed + tick_of(old.changed) < began:
            return True
        # A write may keep a file's size and time.
        copied = chunks(self.copies.folder / old.copy.file, old.copy.offset, old.size)
        with suppress(OSError):
            return all(map(bytes.__eq__, copied, chunks(self.root + path, 0, new.size)))
        return True

    def _new_links(self, paths: Collection[bytes], baseline: Baseline) -> set[bytes]:
        """Those that the attempt made, of the links through which the paths lead."""
        found = set()
        folders = {os.path.dirname(path) for path in paths} - {b""}
        for folder in folders.union(*map(parents_of, folders)):
            if (entry := self.entry(folder)) and entry.target:
                old = baseline.entries.get(folder)
                if entry.target != old.target if old else entry.changed >= baseline.began:
                    found.add(folder)
        return found


def parents_of(path: bytes) -> list[bytes]:
    """The outermost first."""
    parts = path.split(b"/")
    return [b"/".join(parts[:count]) for count in range(1, len(parts))]
