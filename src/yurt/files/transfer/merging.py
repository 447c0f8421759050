"""Does to the workspace what a job did to its copy of its outputs, and nothing else."""

import os
import stat
from collections.abc import Collection, Container
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.base.printing import printable
from yurt.files.globs import is_within
from yurt.files.manifest import FileState, Manifest, looks_same, state_of, walk
from yurt.files.scanner import have_same_content

_COMPARED_BYTES = 2**16


class Conflict(OSError):
    """Nothing in the workspace was changed."""


class MergePlan(Struct):
    folders: list[str]  # The outermost first.
    taken: list[str] = []
    deleted: list[str] = []  # A folder comes after its contents.
    outdated: list[str] = []  # The job left these as it got them, and they have changed here since.


def plan_merge(
    workspace: Path,
    new: Path,
    tops: Collection[str],
    sent: Manifest,
    made_by_others: Container[str],
) -> MergePlan:
    """`new` holds the job's outputs, which are `tops`. Raises Conflict."""
    returned = walk(new, tops, strict=True)
    merge = MergePlan(sorted(path for path, state in returned.items() if state.is_folder))
    missing = {folder for folder in merge.folders if not is_folder(workspace / folder)}
    for path, there in returned.items():
        if there.is_folder:
            continue
        ours, theirs, given = workspace / path, new / path, sent.get(path)
        here = None if is_within(os.path.dirname(path), missing) else state_of(ours)
        if _is_same_in_archive(here, there) and have_same_content(ours, theirs):
            continue
        has_changed_here = not looks_same(here, given)
        if has_changed_here and _is_same_in_archive(given, there):
            merge.outdated.append(path)
            continue
        if here and has_changed_here:
            is_contested = path in tops and path in made_by_others
            if is_contested or (
                given and given.is_file and _have_both_grown(ours, theirs, given.size)
            ):
                _refuse_unless_equal(path, ours, theirs)
        merge.taken.append(path)
    merge.deleted = [
        path
        for path in sorted(sent.keys() - returned.keys(), reverse=True)
        # A pack leaves out special files, so the job has not deleted those.
        if looks_same(state_of(workspace / path), sent[path]) and not sent[path].is_special
        if is_inside(workspace, path)
    ]
    return merge


def apply_merge(workspace: Path, new: Path, merge: MergePlan) -> None:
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
            with suppress(OSError):  # A folder that holds somebody else's files stays.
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


def is_inside(workspace: Path, path: str) -> bool:
    """Whether no link on the way to the path leads out of the workspace."""
    return Path(os.path.realpath((workspace / path).parent)).is_relative_to(workspace.resolve())


def _is_same_in_archive(state: FileState | None, returned: FileState) -> bool:
    """An archive keeps only whole seconds, and no setuid bit."""

    def kept(file: FileState) -> tuple[object, ...]:
        kind, seconds = stat.S_IFMT(file.mode), file.modified // 10**9
        return kind, file.mode & 0o777, file.size, seconds, file.link

    return bool(state and kept(state.appearance) == kept(returned.appearance))


def _have_both_grown(one: Path, other: Path, size: int) -> bool:
    """Whether each is longer than the file that was sent, and they agree up to its end."""
    ends = set()
    for path in (one, other):
        facts = path.lstat()
        if not stat.S_ISREG(facts.st_mode) or facts.st_size <= size:
            return False
        with path.open("rb") as file:
            file.seek(max(0, size - _COMPARED_BYTES))
            ends.add(file.read(min(size, _COMPARED_BYTES)))
    return len(ends) == 1


def _refuse_unless_equal(path: str, ours: Path, theirs: Path) -> None:
    if not have_same_content(ours, theirs):
        raise Conflict(
            f"{printable(path)} was also changed here while the job ran, and one change would be "
            "lost; give each job its own outputs, or give those that share a file the same 'lock'"
        )
