"""What has happened to the files of a run's jobs since they ran, for `--resume`."""

import os
from contextlib import suppress
from pathlib import Path

from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.globs import is_outside
from yurt.files.inputs import Inputs
from yurt.files.listing import listing
from yurt.model.specs import Job
from yurt.runs.resume.records import Record, Records


def watched(job: Job) -> tuple[str, ...]:
    env_files = (os.path.normpath(file.path) for file in job.env_files)
    return (*(job.inputs or ()), *(path for path in env_files if not is_outside(path)))


class Changes:
    def __init__(
        self, project: Project, records: Records, state_folder: Path, stopped: int | None
    ) -> None:
        """`stopped` is the file time after which no job of the run wrote, if that is known."""
        self._project, self._records, self._stopped = project, records, stopped
        self._inputs = Inputs(project.workspace)
        self._known: dict[tuple[str | int, tuple[str, ...]], dict[str, str]] = {}
        self._outputs: dict[str, set[str]] = {}
        # These change with every run or commit. What the file says of a job is compared apart.
        self._untracked = tuple(
            f"{os.path.relpath(each, project.workspace)}/"
            for each in (state_folder, project.workspace / ".git", project.file or "")
        )

    def reason_to_repeat(self, job: Job, record: Record | None, ready: float) -> str | None:
        """`ready` is when it could first have read its inputs."""
        record = record or Record()
        for path in map(os.fsdecode, record.outputs):
            if not os.path.lexists(self._project.workspace / path):
                return f"its output {printable(path)} is gone"
        if record.outdated:
            return f"its input {printable(os.fsdecode(record.outdated))} changed"
        since = int(ready * 10**9)
        outside = (file.path for file in job.env_files if is_outside(os.path.normpath(file.path)))
        for path in outside:
            with suppress(OSError):
                if os.stat(self._project.workspace / path).st_ctime_ns > since:
                    return f"its env file {printable(path)} changed"
        if watched(job) and (changes := self._changed_inputs(job, record.inputs, since)):
            path, how = min(changes.items())
            more = f", and {len(changes) - 1} more" if len(changes) > 1 else ""
            return f"its input {printable(path)} {how}{more}"
        return None

    def _changed_inputs(self, job: Job, manifest: str | None, since: int) -> dict[str, str]:
        patterns = watched(job)
        if (key := (manifest or since, patterns)) not in self._known:
            before = self._records.manifest(manifest) if manifest else None
            if before is None:  # Only the files' times can tell.
                changes = self._inputs.changed_since(patterns, since)
            else:
                changes = self._inputs.changes(patterns, before)
            changes |= self._inputs.changed_behind_links(patterns, since)
            self._known[key] = {
                path: how
                for path, how in changes.items()
                if not f"{path}/".startswith(self._untracked)
            }
        if not (changed := self._known[key]):
            return changed
        # With `inputs: [.]`, what the job itself or a later one made is no change to it.
        if not self._outputs:
            outputs = {each for other in self._project.jobs.values() for each in other.outputs}
            self._outputs = {each: listing(self._project.workspace, [each]) for each in outputs}
        earlier = set(self._project.outputs_before(job)) - set(job.outputs)
        made = [paths for pattern, paths in self._outputs.items() if pattern not in earlier]
        return {
            path: how
            for path, how in changed.items()
            if path in patterns or not any(path in paths for paths in made) or self._is_edit(path)
        }

    def _is_edit(self, path: str) -> bool:
        with suppress(OSError):
            changed = os.stat(self._project.workspace / path).st_ctime_ns
            return self._stopped is not None and changed > self._stopped
        return False
