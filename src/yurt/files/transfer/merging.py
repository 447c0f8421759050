"""Does to the workspace what a job did to its copy of its outputs, and nothing else."""

import filecmp
import os
import stat
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.base.printing import printable
from yurt.files.globs import is_within
from yurt.files.transfer.pack import Stamp, stamp_of

_COMPARED_BYTES = 2**16


class Conflict(OSError):
    """Nothing in the workspace was changed."""


class Merge(Struct):
    folders: list[str]  # The outermost first.
    taken: list[str] = []
    deleted: list[str] = []  # A folder after its contents.
    outdated: list[str] = []  # The job left these as it got them, and they have changed here since.


def plan_merge(
    workspace: Path,
    new: Path,
    tops: Collection[str],
    sent: Mapping[str, Stamp],
    made_by_others: Container[str],
) -> Merge:
    """`new` holds the job's outputs, which are `tops`. Raises Conflict."""
    folders, files = _contents(new, tops)
    merge = Merge(folders)
    missing = {folder for folder in folders if not is_folder(workspace / folder)}
    for path in files:
        here = None if is_within(os.path.dirname(path), missing) else stamp_of(workspace / path)
        there, given = stamp_of(new / path), sent.get(path)
        if here and _is_same(here, there) and _has_same_content(workspace / path, new / path):
            continue
        if here != given and _is_same(given, there):
            merge.outdated.append(path)
            continue
        if here and here != given:
            is_contested = path in tops and path in made_by_others
            if is_contested or (given and _have_both_grown(workspace / path, new / path, given)):
                _refuse_unless_equal(path, workspace, new)
        merge.taken.append(path)
    gone = sent.keys() - {*folders, *files}
    merge.deleted = [
        path
        for path in sorted(gone, reverse=True)
        if stamp_of(workspace / path) == sent[path] and _can_be_sent(sent[path])
        if (workspace / path).parent.resolve().is_relative_to(workspace.resolve())
    ]
    return merge


def apply_merge(workspace: Path, new: Path, merge: Merge) -> None:
    """Leaves the folders open to their owner."""
    for path in merge.folders:
        if is_folder(folder := workspace / path):
            if not os.access(folder, os.W_OK | os.X_OK):
                folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        else:
            folder.unlink(missing_ok=True)
            folder.mkdir(parents=True)
    for path in merge.deleted:
        if is_folder(workspace / path):
            with suppress(OSError):  # It holds somebody else's files.
                (workspace / path).rmdir()
        else:
            (workspace / path).unlink(missing_ok=True)
    for path in merge.taken:
        (target := workspace / path).parent.mkdir(parents=True, exist_ok=True)
        if is_folder(target):
            target.rmdir()
        (new / path).replace(target)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _contents(root: Path, tops: Iterable[str]) -> tuple[list[str], list[str]]:
    """The folders, and all else."""
    folders, files, unvisited = [], [], list(tops)
    while unvisited:
        if is_folder(root / (path := unvisited.pop())):
            folders.append(path)
            unvisited += (f"{path}/{name}" for name in os.listdir(root / path))
        else:
            files.append(path)
    return sorted(folders), files


def _can_be_sent(stamp: Stamp) -> bool:
    """A pack leaves out pipes, sockets and devices, so the job has not deleted those."""
    return stat.S_IFMT(stamp[0]) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_same(stamp: Stamp | None, returned: Stamp | None) -> bool:
    """By what an archive keeps: whole seconds, no setuid bit, and no time for a link."""

    def kept(mode: int, size: int, modified: int) -> tuple[int, ...]:
        return stat.S_IFMT(mode), mode & 0o777, size, 0 if stat.S_ISLNK(mode) else modified // 10**9

    return bool(stamp and returned and kept(*stamp) == kept(*returned))


def _has_same_content(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return filecmp.cmp(one, other, shallow=False)


def _have_both_grown(one: Path, other: Path, given: Stamp) -> bool:
    """Whether each is longer than the file that was sent, and they agree up to its end."""
    size, ends = given[1], set()
    for path in (one, other):
        facts = path.lstat()
        if not stat.S_ISREG(facts.st_mode) or facts.st_size <= size:
            return False
        with path.open("rb") as file:
            file.seek(max(0, size - _COMPARED_BYTES))
            ends.add(file.read(min(size, _COMPARED_BYTES)))
    return len(ends) == 1


def _refuse_unless_equal(path: str, workspace: Path, new: Path) -> None:
    if not _has_same_content(workspace / path, new / path):
        raise Conflict(
            f"{printable(path)} was also changed here while the job ran, and one change would be "
            "lost; give each job its own outputs, or give those that share a file the same 'lock'"
        )
