"""A pack is a tar archive of some of the files that jobs need on another machine."""

import gzip
import os
import secrets
import stat
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

COMPRESSION = 3  # Nearly the size of gzip's default, in under half the time.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS

#: Enough of a file's status to tell that it has changed.
Stamp = tuple[int, int, int]


def stamp_of(path: Path) -> Stamp | None:
    with suppress(FileNotFoundError, NotADirectoryError):  # git lists files that have been deleted.
        facts = path.lstat()
        is_folder = stat.S_ISDIR(facts.st_mode)
        return (
            (facts.st_mode, 0, 0)
            if is_folder
            else (facts.st_mode, facts.st_size, facts.st_mtime_ns)
        )
    return None


def stamps_of(root: Path, paths: Iterable[str]) -> dict[str, Stamp]:
    return {path: stamp for path in paths if (stamp := stamp_of(root / path))}


class PackFile:
    """Holds the compressed packs, one after another. It has no name, so it is never left behind."""

    def __init__(self, folder: Path, existing: str | None = None) -> None:
        """Or else it is a file of that name, to read from."""
        self._file: IO[bytes]
        if existing:
            self._file = (folder / existing).open("rb")
        else:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.lock = threading.Lock()
        self._is_abandoned = False

    def abandon(self) -> None:
        """Cut short the thread that is writing."""
        self._is_abandoned = True

    def append(self, sources: Mapping[str, Path]) -> tuple[range, int]:
        """Gives where the pack lies, and its size before compression. Hold the lock."""
        start = self._file.seek(0, os.SEEK_END)
        with gzip.GzipFile("", "wb", COMPRESSION, self._file) as packed:
            with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
                for name in sorted(sources, key=lambda each: each.split("/")):
                    if self._is_abandoned:
                        raise InterruptedError("the run has ended")
                    with suppress(FileNotFoundError):
                        _add(tar, sources[name], name)
            size = packed.tell()
        self._file.flush()
        return range(start, self._file.tell()), size

    def read(self, place: range, most: int) -> Iterator[bytes]:
        for start in place[::most]:
            yield os.pread(self._file.fileno(), min(most, place.stop - start), start)


class Pack:
    """Its files are read by `write`, which need never be called if they are on the node already."""

    def __init__(
        self, file: PackFile, root: Path, files: dict[str, Stamp], name: str | None = None
    ) -> None:
        self.id, self.files = name or secrets.token_hex(8), files
        self._file, self._place, self._size = file, range(0), 0
        self.sources = {path: root / path for path in files}
        #: Links that lead to its files, and that must be real folders over there.
        self.followed_links: set[str] = set()
        for path in _parents_of(files):
            self.sources[path] = root / path
            if os.path.islink(root / path):
                self.sources[path] = (root / path).resolve()
                self.followed_links.add(path)

    @classmethod
    def from_archive(cls, archive: Path) -> "Pack":
        """One that was written earlier, and is named as its file is. Raises OSError."""
        pack = cls(PackFile(archive.parent, archive.name), archive.parent, {}, archive.name)
        pack._place = range(archive.stat().st_size)
        with gzip.open(archive) as content:
            pack._size = content.seek(0, os.SEEK_END)
        return pack

    def write(self) -> None:
        """Raises OSError."""
        with self._file.lock:
            if not self._place:
                self._place, self._size = self._file.append(self.sources)

    def size(self, *, compressed: bool) -> int:
        return len(self._place) if compressed else self._size

    def read(self, most: int, *, compressed: bool) -> Iterator[bytes]:
        pieces, inflater = self._file.read(self._place, most), zlib.decompressobj(_GZIP_FORMAT)
        if compressed:
            yield from pieces
            return
        for piece in pieces:
            yield inflater.decompress(piece, most)
            while inflater.unconsumed_tail:
                yield inflater.decompress(inflater.unconsumed_tail, most)
        yield inflater.flush()


def _parents_of(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) and path not in found:
            found.add(path)
    return found


def _add(tar: tarfile.TarFile, source: Path, name: str) -> None:
    if not stat.S_ISREG(source.lstat().st_mode):
        tar.add(source, name, recursive=False, filter=_portable)
        return
    # Its size comes from the open file, since another yurt may put a new one in its place.
    with source.open("rb") as file:
        if member := _portable(tar.gettarinfo(arcname=name, fileobj=file)):
            tar.addfile(member, file if member.isreg() else None)


def _portable(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    if member.isdir():  # Another pack may have more to put in it.
        member.mode |= stat.S_IRWXU
    return None if member.isdev() else member
