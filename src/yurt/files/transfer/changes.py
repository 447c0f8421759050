"""Repeats here what a command did to its copy of the workspace on another machine.

That machine lists its copy before and after the command, and packs the files that differ.
"""

import fcntl
import filecmp
import os
import re
import shutil
import stat
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from yurt.files.sending import STAGING_PREFIX
from yurt.files.transfer.pack import Stamp, stamp_of

# No path holds two slashes in a row, so they end a record whatever else is in a name.
_STAT = "stat -c '%f %i %Y %y %s %z|%n//'"
_RECORD = re.compile(rb"(\w+) (\d+) (-?\d+) [^.]+\.(\d{9})([^|]*)\|(.*)", re.DOTALL)
#: Lists the current folder: its path, the file $1 for the time of the listing, and every entry.
LIST = f'export TZ=UTC0; echo "$PWD//" && : >"$1" && {_STAT} "$1" && find . -exec {_STAT} {{}} +'
_SECOND = 10**9


class Entry(NamedTuple):
    mode: int
    inode: int
    mtime_ns: int
    size_and_ctime: bytes


class Listing(NamedTuple):
    root: str
    time_ns: int  # By the other machine's clock.
    entries: dict[str, Entry]  # Files, folders and links. A socket or a named pipe cannot travel.


class Incoming:
    """The files in which one attempt's changes wait, until it is known to be the last attempt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "incoming"
        self.before, self.after = self.folder / "before", self.folder / "after"
        self.archive, self._sent = self.folder / "files.tar", self.folder / "sent"
        self._whole = self.folder / "whole"

    def begin(self, sent: Mapping[str, Stamp]) -> None:
        self.discard()
        self.folder.mkdir(0o700, parents=True)
        stamps = {os.fsencode(path): stamp for path, stamp in sent.items()}
        self._sent.write_bytes(msgspec.msgpack.encode(stamps))

    def sent(self) -> dict[str, Stamp]:
        stamps = msgspec.msgpack.decode(self._sent.read_bytes(), type=dict[bytes, Stamp])
        return {os.fsdecode(path): stamp for path, stamp in stamps.items()}

    def wanted(self) -> list[str]:
        """The files and links that the archive must hold. Raises OSError."""
        return _written(_read_listing(self.before), _read_listing(self.after))

    def finish(self, wanted: list[str]) -> None:
        """Raises OSError, unless the archive holds them all."""
        try:
            with self.open_archive() as tar:
                missing = set(wanted) - set(map(os.path.normpath, tar.getnames()))
        except tarfile.TarError as error:
            raise OSError(f"the archive is damaged: {error}") from None
        if missing:
            raise OSError(f"{min(missing)!r} could not be packed")
        self._whole.touch()

    def open_archive(self) -> tarfile.TarFile:
        """It is several archives in a row, if one command line could not hold all the names."""
        return tarfile.open(self.archive, "r:", ignore_zeros=True)

    @property
    def is_whole(self) -> bool:
        return self._whole.exists()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _read_listing(file: Path) -> Listing:
    root, *records = file.read_bytes().split(b"//\n")
    entries = []
    for record in records[:-1]:
        if not (match := _RECORD.fullmatch(record)):
            raise OSError(f"'stat' gave a line that yurt cannot read: {record[:200]!r}")
        mtime_ns = int(match[3]) * _SECOND + int(match[4])
        entry = Entry(int(match[1], 16), int(match[2]), mtime_ns, match[5])
        entries.append((os.path.normpath(os.fsdecode(match[6])), entry))
    if len(entries) < 2 or records[-1]:
        raise OSError("the list of its files is cut short")
    kinds = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    portable = {path: entry for path, entry in entries[1:] if stat.S_IFMT(entry.mode) in kinds}
    return Listing(os.fsdecode(root), entries[0][1].mtime_ns, portable)


def _written(before: Listing, after: Listing) -> list[str]:
    return sorted(
        path
        for path, entry in after.entries.items()
        if not stat.S_ISDIR(entry.mode) and entry != before.entries.get(path)
    )


@contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Keeps out every other process that names the same folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Merge:
    """Applies the changes, but never over what has changed here since the files were sent."""

    def __init__(self, workspace: Path, folder: Path, began_ns: int) -> None:
        self._root, self._began_ns, self._incoming = workspace.resolve(), began_ns, Incoming(folder)
        self._before = _read_listing(self._incoming.before)
        self._after = _read_listing(self._incoming.after)
        self._sent = self._incoming.sent()
        self._clock_offset = time.time_ns() - self._after.time_ns
        self._placed: dict[int, Path] = {}  # By their inodes over there, for hard links.
        #: Why each path was left as it is. The command's versions are in `unapplied_folder`.
        self.unapplied: dict[str, str] = {}
        #: Files that the command never saw, and wrote afresh. The old are in `replaced_folder`.
        self.replaced: list[str] = []
        self.unapplied_folder, self.replaced_folder = folder / "unapplied", folder / "replaced"

    def apply(self) -> None:
        """Raises OSError."""
        before, after = self._before.entries, self._after.entries
        written = _written(self._before, self._after)
        gone = sorted(before.keys() - after.keys(), reverse=True)
        folders = sorted(
            path
            for path, entry in after.items()
            if stat.S_ISDIR(entry.mode) and (path not in before or before[path].mode != entry.mode)
        )
        written, gone, folders = map(self._outside_git, (written, gone, folders))
        # A file that became a folder, or the reverse, goes first. Other deletions wait until the
        # new files are in place, so that an error cannot lose a file that was only renamed.
        retyped = {
            path
            for path in (*written, *folders)
            if path in before and stat.S_ISDIR(before[path].mode) != stat.S_ISDIR(after[path].mode)
        }
        in_the_way = retyped.union(x for x in gone if not retyped.isdisjoint(_parents(x)))
        for path in sorted(in_the_way, reverse=True):
            self._delete(path)
        folders = [path for path in folders if self._make_folder(path)]
        with self._incoming.open_archive() as tar:
            members = {os.path.normpath(member.name): member for member in tar}
            for path in written:
                self._write(path, tar, members[path])
        for path in gone:
            if path not in in_the_way:
                self._delete(path)
        for path in reversed(folders):  # Last, since a folder may forbid writing.
            (self._root / path).chmod(stat.S_IMODE(after[path].mode))

    def _outside_git(self, paths: list[str]) -> list[str]:
        """A repository here is not the node's edited copy, which even `git status` writes to."""
        kept = []
        for path in paths:
            above, git, inside = f"/{path}/".partition("/.git/")
            if not (git and os.path.lexists(f"{self._root}{above}/.git")):
                kept.append(path)
            elif inside.startswith(("HEAD/", "packed-refs/", "refs/")):
                self.unapplied[path] = "is git's metadata, which does not come back"
        return kept

    def _is_reachable(self, path: str) -> bool:
        parent = os.path.dirname(path) or "."
        if path in self.unapplied or not self.unapplied.keys().isdisjoint(_parents(path)):
            return False
        if not Path(os.path.realpath(self._root / parent)).is_relative_to(self._root):
            self.unapplied[path] = "lies behind a link that leads out of the workspace"
        return path not in self.unapplied

    def _has_changed_here(self, path: str) -> bool:
        target = self._root / path
        if path in self._sent and not stat.S_ISDIR(self._sent[path][0]):
            return stamp_of(target) != self._sent[path]
        return os.path.lexists(target) and target.lstat().st_ctime_ns >= self._began_ns

    def _is_cache(self, path: str) -> bool:
        """Commands that run side by side fill the same caches, and either's version will do."""
        return any(
            os.path.basename(folder) == "__pycache__"
            or f"{folder}/CACHEDIR.TAG" in self._after.entries
            for folder in _parents(path)
        )

    def _delete(self, path: str) -> None:
        target = self._root / path
        if not (os.path.lexists(target) and self._is_reachable(path)):
            return
        if stat.S_ISDIR(self._before.entries[path].mode):
            with suppress(OSError):  # It holds files that the command never saw.
                target.rmdir()
        elif not self._has_changed_here(path):
            target.unlink()
        elif not self._is_cache(path):
            self.unapplied[path] = "changed here while the command deleted it"

    def _make_folder(self, path: str) -> bool:
        """Whether it is to get the mode that it has over there."""
        target = self._root / path
        if not self._is_reachable(path):
            return False
        if target.is_dir():
            return path in self._before.entries
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self.unapplied[path] = f"cannot be made ({error.strerror})"
        return path not in self.unapplied

    def _write(self, path: str, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if self._is_reachable(path):
            draft = (self._root / path).with_name(STAGING_PREFIX + os.urandom(6).hex())
            try:
                self._extract(path, tar, member, draft)
                self._put_in_place(path, draft)
            except OSError as error:
                self.unapplied[path] = f"cannot be written ({error.strerror})"
            finally:
                with suppress(OSError):
                    draft.unlink()
        if path in self.unapplied or not self.unapplied.keys().isdisjoint(_parents(path)):
            self._extract(path, tar, member, self.unapplied_folder / path, may_link=False)

    def _put_in_place(self, path: str, draft: Path) -> None:
        target = self._root / path
        if self._has_changed_here(path):
            if not (self._is_cache(path) or _are_alike(draft, target)):
                self.unapplied[path] = "changed here while the command changed it too"
            return
        is_unseen = path not in self._sent and os.path.lexists(target)
        if is_unseen and not (self._is_cache(path) or _are_alike(draft, target)):
            (copy := self.replaced_folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target, copy, follow_symlinks=False)
            self.replaced.append(path)
        draft.replace(target)
        self._placed[self._after.entries[path].inode] = target

    def _extract(
        self,
        path: str,
        tar: tarfile.TarFile,
        member: tarfile.TarInfo,
        to: Path,
        *,
        may_link: bool = True,
    ) -> None:
        entry = self._after.entries[path]
        to.parent.mkdir(parents=True, exist_ok=True)
        if may_link and entry.inode in self._placed:
            os.link(self._placed[entry.inode], to, follow_symlinks=False)
        elif member.issym():
            link = member.linkname
            if f"{link}/".startswith(f"{self._after.root}/"):
                link = f"{self._root}{link.removeprefix(self._after.root)}"
            to.symlink_to(link)
        elif content := tar.extractfile(member):
            with to.open("xb") as file:
                os.fchmod(file.fileno(), entry.mode & 0o777)
                shutil.copyfileobj(content, file)
            os.utime(to, ns=(mtime_ns := self._mtime_here(path), mtime_ns))

    def _mtime_here(self, path: str) -> int:
        """What the command wrote is dated by this machine's clock, as make expects."""
        mtime_ns, before = self._after.entries[path].mtime_ns, self._before.entries.get(path)
        if before and before.mtime_ns == mtime_ns and path in self._sent:
            return self._sent[path][2]
        is_fresh = self._before.time_ns <= mtime_ns <= self._after.time_ns
        return mtime_ns + self._clock_offset if is_fresh else mtime_ns


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents]


def _are_alike(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return other.exists() and filecmp.cmp(one, other, shallow=False)
