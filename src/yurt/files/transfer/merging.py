"""Does to the workspace what a job did to its copy of its outputs, and nothing else."""

import os
import stat
from collections.abc import Container
from pathlib import Path

from msgspec import Struct

from yurt.base.printing import printable
from yurt.files.globs import is_within
from yurt.files.manifest import FileState, Manifest, looks_same, state_of
from yurt.files.scanner import have_same_content

_COMPARED_BYTES = 2**16


class Conflict(OSError):
    """Nothing in the workspace was changed."""


class MergePlan(Struct):
    folders: Manifest = {}  # The folders that are missing here.
    taken: Manifest = {}  # The files and links that the job wrote.
    deleted: Manifest = {}
    in_the_way: Manifest = {}  # A folder where the job has none, or the reverse.
    outdated: list[str] = []  # The job left these as it got them, and they have changed here since.


def plan_merge(
    workspace: Path, new: Path, returned: Manifest, sent: Manifest, contested: Container[str]
) -> MergePlan:
    """`new` holds what the job returned. Other jobs wrote `contested` too. Raises Conflict."""
    merge = MergePlan()
    for path, there in sorted(returned.items()):
        ours, theirs, given = workspace / path, new / path, sent.get(path)
        here = None if os.path.dirname(path) in merge.folders else state_of(ours)
        has_changed_here = not looks_same(here, given)
        if there.is_folder:
            if not (here and here.is_folder):
                merge.folders[path] = there
        elif _is_same_in_archive(here, there) and have_same_content(ours, theirs):
            continue
        elif has_changed_here and _is_same_in_archive(given, there):
            merge.outdated.append(path)
            continue
        else:
            is_disputed = here and has_changed_here
            if is_disputed and (path in contested or _have_both_grown(ours, theirs, given)):
                _refuse_unless_equal(path, ours, theirs)
            merge.taken[path] = there
        if here and here.is_folder != there.is_folder:
            merge.in_the_way[path] = here
    for path in sent.keys() - returned.keys():
        # A pack leaves out special files, so the job has not deleted those.
        if sent[path].is_special or is_within(path, merge.folders):
            continue
        if looks_same(state_of(workspace / path), sent[path]) and is_inside(workspace, path):
            merge.deleted[path] = sent[path]
    return merge


def is_inside(workspace: Path, path: str) -> bool:
    """Whether no link on the way to the path leads out of the workspace."""
    return Path(os.path.realpath((workspace / path).parent)).is_relative_to(workspace.resolve())


def _is_same_in_archive(state: FileState | None, returned: FileState) -> bool:
    """An archive keeps only whole seconds, and no setuid bit."""

    def kept(file: FileState) -> tuple[object, ...]:
        kind, seconds = stat.S_IFMT(file.mode), file.modified // 10**9
        return kind, file.mode & 0o777, file.size, seconds, file.link

    return bool(state and kept(state.appearance) == kept(returned.appearance))


def _have_both_grown(one: Path, other: Path, sent: FileState | None) -> bool:
    """Whether each is longer than the file that was sent, and they agree up to its end."""
    if not (sent and sent.is_file):
        return False
    size, ends = sent.size, set()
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
