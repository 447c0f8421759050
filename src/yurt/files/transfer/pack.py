"""Packs a workspace. A pack is a tar archive of some files that jobs need on another machine."""

import gzip
import os
import secrets
import stat
import tarfile
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from yurt.files.globs import Globber, folders_of, is_within, matches
from yurt.files.manifest import Manifest, appearances, diff, state_paths, states_of
from yurt.files.sending import Input, files_for

COMPRESSION = 3  # Nearly the size of gzip's default, in under half the time.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS

Inputs = tuple[Input, ...]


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


class PackedWorkspace:
    """The workspace as it was when a run began, packed once for all its jobs.

    Files that the same patterns name share a pack, so a job's files are exactly some whole packs.
    """

    def __init__(self, root: Path, file: PackFile, scratch: Path, state: Path) -> None:
        self.ignored = state_paths(root, state)
        self._root, self._file, self._scratch = root, file, scratch
        self._packs: dict[Input, list[Pack]] = {}
        self._errors: dict[Input, OSError] = {}
        self._manifests: dict[Input, Manifest] = {}
        self._git: tuple[Pack, str] | None = None

    def take(self, all_inputs: Iterable[Inputs], *, with_git: bool = False) -> None:
        """What cannot be read is an error only for the jobs that ask for it."""
        if with_git:  # Git goes first, since a commit changes it and leaves the files as they are.
            with suppress(OSError):
                self.git()
        wanted = {pattern for inputs in all_inputs for pattern in inputs}
        globber, named_by = Globber(self._root), defaultdict[str, list[Input]](list)
        for pattern in wanted - self._packs.keys():
            self._packs[pattern], self._manifests[pattern] = [], {}
            try:
                self._manifests[pattern] = files_for(self._root, pattern, globber, self.ignored)
            except OSError as error:
                self._errors[pattern] = error
            for path in self._manifests[pattern]:
                named_by[path].append(pattern)
        groups = defaultdict[tuple[Input, ...], Manifest](dict)
        for path, patterns in named_by.items():
            groups[tuple(patterns)][path] = self._manifests[patterns[0]][path]
        for key, files in groups.items():
            try:
                (pack := Pack(self._file, self._root, files)).write()
            except OSError as error:
                self._errors |= dict.fromkeys(key, error)
                continue
            for pattern in key:
                self._packs[pattern].append(pack)

    def packs_for(self, inputs: Inputs) -> list[Pack]:
        """A pattern that was not known at the start is read now. Raises OSError."""
        self.take([inputs])
        for pattern in self._errors.keys() & inputs:
            del self._packs[pattern]  # A retry may find it mended.
            raise self._errors.pop(pattern)
        return list({pack: None for pattern in inputs for pack in self._packs[pattern]})

    def git(self) -> tuple[Pack, str]:
        """Git's metadata, and the workspace's path in its repository. Raises OSError."""
        if self._git is None:
            from yurt.files.git.metadata import gather

            with tempfile.TemporaryDirectory(dir=self._scratch) as copies:
                found, pack = gather(self._root, Path(copies)), Pack(self._file, self._root, {})
                pack.sources = found.files
                pack.write()
            self._git = pack, found.prefix
        return self._git

    def changed(self, inputs: Inputs, made: Collection[str]) -> str | None:
        """An input that is no longer as it was packed, other than the outputs in `made`."""
        self.take([inputs])
        globber, tops = Globber(self._root), matches(self._root, made)
        for pattern in inputs:
            now = files_for(self._root, pattern, globber, self.ignored)
            for path in _changed_files(self._manifests[pattern], now):
                if not is_within(path, tops):
                    return path
        return None

    def changed_while_taken(self) -> str | None:
        """Ask this right after `take`."""
        for before in self._manifests.values():
            with suppress(OSError):
                for path in _changed_files(before, states_of(self._root, before)):
                    return path
        return None


def _changed_files(before: Manifest, now: Manifest) -> Iterable[str]:
    """Folders are left out, since one changes whenever a job's output is put into it."""

    def files(manifest: Manifest) -> Manifest:
        return {path: state for path, state in manifest.items() if not state.is_folder}

    return diff(files(before), files(now))
