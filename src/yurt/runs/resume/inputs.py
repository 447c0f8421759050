"""The files that a job may read, and what has happened to them since it became ready."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.globs import (
    AnyOf,
    Patterns,
    is_in_tool_cache,
    is_outside,
    is_within,
    matches,
    outside_of,
)
from yurt.files.manifest import (
    Difference,
    FileState,
    Manifest,
    diff,
    state_of,
    state_paths,
    walk,
    walk_into,
)
from yurt.files.scanner import Scanner
from yurt.model.jobs import Job
from yurt.runs.resume.records import Record, Records

HASHED_BYTES = 256 * 2**20  # A job's smallest files come first. The rest go by size and times.


def input_patterns(job: Job) -> tuple[str, ...]:
    """The job's `inputs`, and its env files that are in the workspace."""
    env_files = (os.path.normpath(file.path) for file in job.env_files)
    return (*(job.inputs or ()), *(path for path in env_files if not is_outside(path)))


def input_bytes(workspace: Path, job: Job) -> int | None:
    if not job.inputs:
        return None
    return total_size(input_files(workspace, job.inputs, Patterns(job.excluded_inputs)))


def input_files(workspace: Path, patterns: Iterable[str], ignored: Container[str] = ()) -> Manifest:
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


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict[str, list[str]](list)
    for path in paths:
        folders[path.rpartition("/")[0]].append(path)
    return folders


def removed_inputs(workspace: Path, folders: dict[str, list[str]], began: int) -> list[str]:
    """Looks only into the folders that have changed since the attempt began."""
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


class FileChanges:
    """What has happened to the files of a run's jobs since they ran, for `--resume`."""

    def __init__(
        self, project: Project, records: Records, state_folder: Path, stopped: int | None
    ) -> None:
        """`stopped` is the file time after which no job of the run wrote, if that is known."""
        self._project, self._records, self._stopped = project, records, stopped
        self._workspace, self._scanner = project.workspace, Scanner(project.workspace)
        self._known: dict[object, dict[str, Difference]] = {}
        self._outputs: dict[str, set[str]] = {}  # What each pattern matches.
        # Every run or commit changes these. What the file says of a job is compared apart.
        untracked = (project.workspace / ".git", project.file)
        self._untracked = {os.path.relpath(path, self._workspace) for path in untracked if path}
        self._untracked |= state_paths(self._workspace, state_folder)

    def reason_to_repeat(self, job: Job, record: Record | None, ready: float) -> str | None:
        """`ready` is when the job could first have read its inputs."""
        record, since = record or Record(), int(ready * 10**9)
        for path in map(os.fsdecode, record.outputs):
            if not os.path.lexists(self._workspace / path):
                return f"its output {printable(path)} is gone"
        if record.outdated:
            return f"its input {printable(record.outdated)} changed"
        for path in (file.path for file in job.env_files):
            if is_outside(os.path.normpath(path)) and time_of_change(self._workspace, path) > since:
                return f"its env file {printable(path)} changed"
        if input_patterns(job) and (changes := self._changed_inputs(job, record.inputs, since)):
            path, how = min(changes.items())
            more = f", and {len(changes) - 1} more" if len(changes) > 1 else ""
            return f"its input {printable(path)} {how}{more}"
        return None

    def _changed_inputs(self, job: Job, manifest: str | None, since: int) -> dict[str, Difference]:
        patterns = input_patterns(job)
        if (key := (manifest or since, patterns, job.excluded_inputs)) not in self._known:
            left_out = AnyOf(self._untracked, Patterns(job.excluded_inputs))
            self._known[key] = self._compare(patterns, left_out, manifest, since)
        if not (changes := self._known[key]):
            return changes
        # With `inputs: [.]`, what the job itself or a later one made is no change to it.
        if not self._outputs:
            outputs = {output for other in self._project.jobs.values() for output in other.outputs}
            self._outputs = {output: matches(self._workspace, [output]) for output in outputs}
        earlier = set(self._project.outputs_before(job)) - set(job.outputs)
        made = set[str]().union(*(self._outputs[name] for name in self._outputs.keys() - earlier))
        return {
            path: how
            for path, how in changes.items()
            if path in patterns or how is Difference.GONE or not self._is_made(path, made)
        }

    def _compare(
        self, patterns: tuple[str, ...], left_out: Container[str], manifest: str | None, since: int
    ) -> dict[str, Difference]:
        before = self._records.manifest(manifest) if manifest else None
        now = input_files(self._workspace, patterns, left_out)
        unrecorded = files_behind_links(self._workspace, patterns)
        if before is None:
            changes, unrecorded = {}, unrecorded | now
        else:
            changes = changed_inputs(self._scanner, before, now)
        # A file that is in no manifest has only its time to go by, so a touch counts too.
        for path, state in unrecorded.items():
            if state.changed > since:
                changes[path] = Difference.CHANGED
        return {path: how for path, how in changes.items() if not is_within(path, left_out)}

    def _is_made(self, path: str, outputs: set[str]) -> bool:
        """Whether the file is an output that nobody has edited since the run stopped."""
        is_edit = self._stopped and time_of_change(self._workspace, path) > self._stopped
        return is_within(path, outputs) and not is_edit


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
