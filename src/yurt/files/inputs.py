"""The files that a job may read, and what has happened to them since it became ready."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from yurt.files.globs import is_in_tool_cache, matches, outside_of
from yurt.files.manifest import Difference, FileState, Manifest, diff, state_of, walk, walk_into
from yurt.files.scanner import Scanner

HASHED_BYTES = 256 * 2**20  # A job's smallest files come first. The rest go by size and times.


def input_files(
    workspace: Path, patterns: Iterable[str], ignored: Collection[str] = ()
) -> Manifest:
    """The regular files, with no digests. A link to a file stands for that file."""
    found = walk_into(workspace, outside_of(matches(workspace, patterns), ignored), without=ignored)
    found |= _followed(workspace, [path for path, state in found.items() if state.link])
    return {path: state for path, state in found.items() if state.is_file}


def files_behind_links(workspace: Path, patterns: Iterable[str]) -> Manifest:
    """What `input_files` leaves out, by real path: the folders that links below them lead to."""
    root, tops = workspace.resolve(), matches(workspace, patterns)
    found, latest = Manifest(), walk_into(root, tops)
    while latest:
        links = (root / path for path, state in latest.items() if state.link and path not in tops)
        folders = (link.resolve() for link in links if os.path.isdir(link))
        # A link to the workspace, or to a folder above it, would lead everywhere.
        paths = {os.path.relpath(path, root) for path in folders if not root.is_relative_to(path)}
        latest = walk(root, paths, without=found)
        found |= latest
    return found


def total_size(manifest: Manifest) -> int:
    return sum(state.size for state in manifest.values())


def with_digests(scanner: Scanner, files: Manifest) -> Manifest:
    found, room = dict(files), HASHED_BYTES
    for path, state in sorted(files.items(), key=lambda item: item[1].size):
        if (room := room - state.size) < 0:
            break
        found[path] = replace(state, digest=_digest(scanner, path, state))
    return found


def changed_inputs(scanner: Scanner, before: Manifest, now: Manifest) -> dict[str, Difference]:
    """A file that was only touched, or checked out again, has not changed."""

    def has_same_content(path: str) -> bool:
        old, new = before[path], now[path]
        # Store format 3 kept only the first half of a digest.
        is_comparable = bool(old.digest) and old.size == new.size
        return is_comparable and _digest(scanner, path, new).startswith(old.digest)

    return {
        path: how
        for path, how in diff(before, now, _is_untouched).items()
        if how is not Difference.CHANGED or not has_same_content(path)
    }


def removed_inputs(workspace: Path, before: Manifest, began: int) -> list[str]:
    """Looks only into the folders that have changed since the attempt began."""
    folders = defaultdict[str, list[str]](list)
    for path in before:
        folders[path.rpartition("/")[0]].append(path)
    return [
        path
        for folder, paths in folders.items()
        if not 0 < time_of_change(workspace, folder) < began
        for path in paths
        if not os.path.lexists(workspace / path) and not _is_disposable(workspace, path)
    ]


def altered_inputs(scanner: Scanner, before: Manifest, began: int, ended: int) -> dict[str, int]:
    """The inputs that got another content between two moments, each with its time of change."""
    written = {
        path: state
        for path, state in _followed(scanner.workspace, before).items()
        if began <= state.changed <= ended and not _is_disposable(scanner.workspace, path)
    }
    changed = changed_inputs(scanner, {path: before[path] for path in written}, written)
    return {path: written[path].changed for path in changed}


def time_of_change(workspace: Path, path: str) -> int:
    """Gives 0 if nothing is there."""
    with suppress(OSError):
        return os.stat(os.path.join(workspace, path)).st_ctime_ns
    return 0


def _followed(workspace: Path, paths: Iterable[str]) -> Manifest:
    found = {}
    for path in paths:
        with suppress(OSError):
            if state := state_of(f"{workspace}/{path}", follow_link=True):
                found[path] = state
    return found


def _is_untouched(old: FileState, new: FileState) -> bool:
    """The stamp less the inode, which may differ once a file system has been mounted again."""
    return (old.size, old.modified, old.changed) == (new.size, new.modified, new.changed)


def _digest(scanner: Scanner, path: str, state: FileState) -> bytes:
    with suppress(OSError):
        return scanner.digest(path, state, trust_fresh=True)
    return b""


def _is_disposable(workspace: Path, path: str) -> bool:
    """Even a program that only reads a folder rewrites git's files and the caches in it."""
    if ".git" in path.split("/"):
        return True
    return is_in_tool_cache(path, lambda tag: os.path.exists(workspace / tag))
