"""A pack is a tar archive of some of the files that jobs need on another machine."""

import gzip
import os
import secrets
import stat
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from yurt.files.globs import folders_of
from yurt.files.manifest import Manifest, appearances

COMPRESSION = 3  # Nearly the size of gzip's default, in under half the time.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class PackFile:
    """Holds compressed packs, one after another."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.lock = threading.Lock()
        self._is_abandoned = False

    @classmethod
    def temporary(cls, folder: Path) -> "PackFile":
        """The file has no name, so it is never left behind."""
        return cls(tempfile.TemporaryFile(dir=folder))

    def abandon(self) -> None:
        """Cut short the thread that is writing."""
        self._is_abandoned = True

    def append(self, sources: Mapping[str, Path]) -> tuple[range, int]:
        """Gives where the pack lies, and its size before compression. Hold the lock."""
        start = self._file.seek(0, os.SEEK_END)
        with gzip.GzipFile("", "wb", COMPRESSION, self._file) as packed:
            with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
                for name in sorted(sources, key=lambda path: path.split("/")):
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
    """Only `write` reads the files, and is never called for a pack that the node has already."""

    def __init__(
        self, file: PackFile, root: Path, files: Manifest, name: str | None = None
    ) -> None:
        self.id, self.files = name or secrets.token_hex(8), appearances(files)
        self._file, self._place, self._size = file, range(0), 0
        self.sources = {path: root / path for path in files}
        #: Links that lead to the files, and that must be real folders over there.
        self.followed_links: set[str] = set()
        for path in folders_of(files):
            self.sources[path] = root / path
            if os.path.islink(root / path):
                self.sources[path] = (root / path).resolve()
                self.followed_links.add(path)

    @classmethod
    def from_archive(cls, archive: Path) -> "Pack":
        """A pack that was written earlier. Its id is the file's name. Raises OSError."""
        pack = cls(PackFile(archive.open("rb")), archive.parent, {}, archive.name)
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


def _add(tar: tarfile.TarFile, source: Path, name: str) -> None:
    if not stat.S_ISREG(source.lstat().st_mode):
        tar.add(source, name, recursive=False, filter=_portable)
        return
    # The size comes from the open file, since another yurt may put a new one in its place.
    with source.open("rb") as file:
        if member := _portable(tar.gettarinfo(arcname=name, fileobj=file)):
            tar.addfile(member, file if member.isreg() else None)


def _portable(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    if member.isdir():  # Another pack may have more to put in it.
        member.mode |= stat.S_IRWXU
    return None if member.isdev() else member
