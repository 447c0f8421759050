"""Keeps track of the inputs and outputs of a run's jobs, for retries and for `--resume`.

Beside the logs, `JOB_ID.files` says what a job that succeeded had read and made.
"""

import asyncio
import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from yurt.engines.base import Say
from yurt.scheduler.state import JobState
from yurt.spec.faults import printable
from yurt.spec.model import Job
from yurt.spec.project import Project
from yurt.store.database import explained
from yurt.store.runs import LiveRun
from yurt.workspace.globs import is_outside, matches
from yurt.workspace.inputs import Inputs, Manifest, total_size
from yurt.workspace.listing import listing
from yurt.workspace.outputs import Outputs

MOST_NAMED = 3


class _Record(Struct):
    inputs: str | None  # The file that holds their manifest, which many jobs may share.
    outputs: list[bytes]


class RunFiles:
    def __init__(self, workspace: Path, run: LiveRun, say: Say) -> None:
        assert run.logs
        self._workspace, self._folder, self._say = workspace, Path(run.logs), say
        self._inputs = Inputs(workspace)
        self._manifests: dict[JobState, str] = {}
        self._outputs: dict[JobState, Outputs] = {}

    def read_inputs(self, states: list[JobState]) -> None:
        known: dict[tuple[str, ...], tuple[str, int]] = {}
        for state in states:
            if patterns := _watched(state.job):
                if patterns not in known:
                    manifest = self._inputs.record(patterns)
                    known[patterns] = self._save(manifest), total_size(manifest)
                self._manifests[state], size = known[patterns]
                state.input_bytes = size if state.job.inputs else None

    async def watch_outputs(self, state: JobState) -> None:
        outputs = Outputs(self._workspace, state.job.outputs)
        for other in self._outputs.values():
            other.neighbours.update(outputs.patterns)
            outputs.neighbours.update(other.patterns)
        self._outputs[state] = outputs
        if not state.job.keep_outputs:
            await asyncio.to_thread(outputs.note_present)

    def neighbours_of(self, state: JobState) -> list[str]:
        return list(outputs.neighbours) if (outputs := self._outputs.get(state)) else []

    async def undo_outputs(self, state: JobState) -> None:
        if (outputs := self._outputs.get(state)) is None:
            return
        copies = self._folder / f"{state.id}.{state.attempts}.outputs"
        kept = {} if state.job.keep_outputs else await asyncio.to_thread(outputs.remove_new, copies)
        del self._outputs[state]
        if outputs.removed:
            where = f"; copies are in {copies}" if copies.exists() else ""
            self._say(
                f"{state.name}: removed {_some(sorted(outputs.removed))} for the retry{where}"
            )
        for reason in dict.fromkeys(kept.values()):
            paths = _some(sorted(path for path in kept if kept[path] == reason))
            self._say(f"{state.name}: {paths} is not reset for the retry: {reason}")

    async def finish(self, state: JobState, *, succeeded: bool) -> None:
        outputs, manifest = self._outputs.pop(state, None), self._manifests.pop(state, None)
        if not succeeded:
            return
        missing = await asyncio.to_thread(self._record, state, manifest, outputs)
        if missing:
            self._say(f"{state.name} succeeded, but did not make its output {_some(missing)}")

    def _record(self, state: JobState, manifest: str | None, outputs: Outputs | None) -> list[str]:
        """Gives the patterns that match nothing."""
        named = {each: matches(self._workspace, [each]) for each in state.job.outputs}
        made = outputs.own() if outputs else set()
        # A file in a folder that jobs share may be another's, and pass. The folder is this one's.
        made.update(each for each in named if each in named[each])
        record = _Record(manifest, sorted(map(os.fsencode, made)))
        with explained(self._folder):
            (self._folder / f"{state.id}.files").write_bytes(msgspec.msgpack.encode(record))
        return [pattern for pattern, found in named.items() if not found]

    def _save(self, manifest: Manifest) -> str:
        encoded = msgspec.msgpack.encode(manifest)
        path = self._folder / f"{hashlib.sha256(encoded).hexdigest()[:24]}.inputs"
        with explained(self._folder):
            if not path.exists() or path.stat().st_size != len(encoded):
                path.write_bytes(encoded)
        return path.name


class Changes:
    """What has happened to the files of a run's successes."""

    def __init__(self, project: Project, folder: Path, state_folder: Path) -> None:
        self._project, self._folder = project, folder
        self._inputs = Inputs(project.workspace)
        self._known: dict[tuple[str, tuple[str, ...]], dict[str, str]] = {}
        self._outputs: dict[str, set[str]] = {}
        # These change with every run or commit. What the file says of a job is compared apart.
        self._untracked = tuple(
            f"{os.path.relpath(each, project.workspace)}/"
            for each in (state_folder, project.workspace / ".git", project.file or "")
        )

    def reason_to_repeat(self, job: Job, job_id: int) -> str | None:
        if not (_watched(job) or job.outputs):
            return None
        # Nothing is known of a job that an earlier release ran, or that a power cut caught.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            stored = (self._folder / f"{job_id}.files").read_bytes()
            record = msgspec.msgpack.decode(stored, type=_Record)
            for path in map(os.fsdecode, record.outputs):
                if not os.path.lexists(self._project.workspace / path):
                    return f"its output {printable(path)} is gone"
            if record.inputs and (changes := self._changed_inputs(job, record.inputs)):
                path, how = min(changes.items())
                more = f", and {len(changes) - 1} more" if len(changes) > 1 else ""
                return f"its input {printable(path)} {how}{more}"
        return None

    def _changed_inputs(self, job: Job, manifest: str) -> dict[str, str]:
        if (key := (manifest, _watched(job))) not in self._known:
            before = msgspec.msgpack.decode((self._folder / manifest).read_bytes(), type=Manifest)
            changes = self._inputs.changes(_watched(job), before).items()
            self._known[key] = {
                path: how for path, how in changes if not f"{path}/".startswith(self._untracked)
            }
        if not (changed := self._known[key]):
            return changed
        # With `inputs: [.]`, what the job itself or a later one made is no change to it.
        if not self._outputs:
            patterns = {each for other in self._project.jobs.values() for each in other.outputs}
            self._outputs = {each: listing(self._project.workspace, [each]) for each in patterns}
        earlier = set(self._project.outputs_before(job)) - set(job.outputs)
        made = [paths for pattern, paths in self._outputs.items() if pattern not in earlier]
        named = set(_watched(job))
        return {
            path: how
            for path, how in changed.items()
            if path in named or not any(path in paths for paths in made)
        }


def _watched(job: Job) -> tuple[str, ...]:
    env_files = (os.path.normpath(file.path) for file in job.env_files)
    return (*(job.inputs or ()), *(path for path in env_files if not is_outside(path)))


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - MOST_NAMED} more" if len(paths) > MOST_NAMED else ""
    return printable(", ".join(paths[:MOST_NAMED])) + more
