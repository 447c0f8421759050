"""What has happened to the files of a run's jobs since they ran, for `--resume`."""

import os
from pathlib import Path

from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.globs import is_outside, is_within, matches
from yurt.files.inputs import (
    changed_inputs,
    files_behind_links,
    input_files,
    time_of_change,
    total_size,
)
from yurt.files.manifest import Difference, state_paths
from yurt.files.scanner import Scanner
from yurt.model.specs import Job
from yurt.runs.resume.records import Record, Records


def input_patterns(job: Job) -> tuple[str, ...]:
    """The job's `inputs`, and its env files that are in the workspace."""
    env_files = (os.path.normpath(file.path) for file in job.env_files)
    return (*(job.inputs or ()), *(path for path in env_files if not is_outside(path)))


def input_bytes(workspace: Path, job: Job) -> int | None:
    return total_size(input_files(workspace, job.inputs)) if job.inputs else None


class FileChanges:
    def __init__(
        self, project: Project, records: Records, state_folder: Path, stopped: int | None
    ) -> None:
        """`stopped` is the file time after which no job of the run wrote, if that is known."""
        self._project, self._records, self._stopped = project, records, stopped
        self._workspace, self._scanner = project.workspace, Scanner(project.workspace)
        self._known: dict[tuple[str | int, tuple[str, ...]], dict[str, Difference]] = {}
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
        if (key := (manifest or since, patterns)) not in self._known:
            self._known[key] = self._compare(patterns, manifest, since)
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
        self, patterns: tuple[str, ...], manifest: str | None, since: int
    ) -> dict[str, Difference]:
        before = self._records.manifest(manifest) if manifest else None
        now = input_files(self._workspace, patterns, self._untracked)
        unrecorded = files_behind_links(self._workspace, patterns)
        if before is None:
            changes, unrecorded = {}, unrecorded | now
        else:
            changes = changed_inputs(self._scanner, before, now)
        # A file that is in no manifest has only its time to go by, so a touch counts too.
        for path, state in unrecorded.items():
            if state.changed > since:
                changes[path] = Difference.CHANGED
        return {path: how for path, how in changes.items() if not is_within(path, self._untracked)}

    def _is_made(self, path: str, outputs: set[str]) -> bool:
        """Whether the file is an output that nobody has edited since the run stopped."""
        is_edit = (
            self._stopped is not None and time_of_change(self._workspace, path) > self._stopped
        )
        return is_within(path, outputs) and not is_edit
