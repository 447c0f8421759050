"""The content of files and folders at one moment, by hashes that a changed file cannot keep."""

import hashlib
import os
import stat
import time
from collections.abc import Container, Iterable
from io import FileIO
from pathlib import Path

from msgspec import Struct

from yurt.files.globs import Globber

# Two writes may get the same time from the file system, so a hash is kept only for an older file.
_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9

Item = tuple[int, bytes]  # The mode, and a file's hash or a link's target.
Items = dict[bytes, Item]  # By path, which may be any bytes.
# Size, inode, and times of modification and change. No program can set the last.
Stamp = tuple[int, int, int, int]
Hashes = dict[bytes, tuple[Stamp, bytes]]


class Snapshot(Struct):
    items: Items = {}
    stamps: dict[bytes, Stamp] = {}  # Of all but folders.


class Scanner:
    """Reads a file only if its stamp differs from the one in `hashes`, which it adds to."""

    def __init__(self, workspace: Path, hashes: Hashes, ignored: Path) -> None:
        self.new_hashes: Hashes = {}
        self._root, self._hashes = os.fsencode(f"{workspace}/"), hashes
        self._ignored = os.fsencode(os.path.relpath(ignored, workspace))

    def snapshot(
        self,
        globber: Globber,
        patterns: Iterable[str],
        *,
        follow_links: bool,
        without: Container[bytes] = (),
    ) -> Snapshot:
        """What the patterns match, and all below it. Raises OSError for what cannot be read."""
        found, linked = Snapshot(), set[tuple[int, int]]()
        paths = sorted({os.fsencode(path) for each in patterns for path in globber.match(each)})
        for unreadable, reason in globber.errors.items():
            raise OSError(0, reason, unreadable)
        for path in paths:
            if path in found.items or path in without or path == self._ignored:
                continue
            try:
                facts = os.lstat(self._root + path)
            except FileNotFoundError:
                continue
            mode, content = facts.st_mode, b""
            if is_link := stat.S_ISLNK(mode):
                content = os.readlink(self._root + path)
                if follow_links and os.path.exists(self._root + path):
                    facts, content = os.stat(self._root + path), content + b"\0"
            if stat.S_ISDIR(facts.st_mode):
                if not is_link or (facts.st_dev, facts.st_ino) not in linked:
                    linked.update([(facts.st_dev, facts.st_ino)] if is_link else [])
                    prefix = b"" if path == b"." else path + b"/"
                    paths += sorted(prefix + name for name in os.listdir(self._root + path))
            else:
                stamp = facts.st_size, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns
                found.stamps[path] = stamp
                if stat.S_ISREG(facts.st_mode):
                    content += self._hash(path, stamp)
            found.items[path] = facts.st_mode, content
        return found

    def _hash(self, path: bytes, stamp: Stamp) -> bytes:
        if (known := self._hashes.get(path)) and known[0] == stamp:
            return known[1]
        is_settled = time.time_ns() > stamp[-1] + tick_of(stamp[-1])
        digest = hash_of(self._root + path)
        if is_settled:
            self._hashes[path] = self.new_hashes[path] = stamp, digest
        return digest


def tick_of(file_time: int) -> int:
    """The longest that a file system which gave this time may take to give the next."""
    return _TICK_NS if file_time % 10**9 else _COARSE_TICK_NS


def open_file(path: bytes | str | Path) -> FileIO:
    """For reading. A named pipe that has taken a file's place does not block."""
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def hash_of(file: bytes | str) -> bytes:
    digest = hashlib.sha256()
    with open_file(file) as opened:
        while chunk := opened.read(1 << 18):
            digest.update(chunk)
    return digest.digest()
