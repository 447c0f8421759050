"""Puts an entry's files into the workspace, and takes them out again before the job next runs.

A tool may keep a record of what it built, outside the job's outputs. That record knows nothing of
a restore. So a job that runs finds its outputs as they were before any hit.
"""

import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from yurt.base.printing import printable
from yurt.files.globs import Patterns, is_outside, is_within
from yurt.files.manifest import FileState, Manifest
from yurt.files.restore import restore
from yurt.model.jobs import Job
from yurt.runs.cache.inputs import Workspace
from yurt.runs.cache.outputs import JobOutputs, is_dropped
from yurt.runs.cache.trees import usual_mode
from yurt.store.cache.folder import CacheFolder
from yurt.store.cache.records import CacheEntry, Displaced, OutputNotes
from yurt.store.cache.workspaces import WorkspaceMemory, draft_prefix


class Unusable(Exception):
    """The text says why an entry cannot stand for the job here."""


class Restorer:
    """The methods raise OSError. Hold the job's lock for those that write."""

    def __init__(self, workspace: Workspace, outputs: JobOutputs, memory: WorkspaceMemory) -> None:
        self._root, self._ignored = workspace.root, workspace.ignored
        self._outputs, self._memory = outputs, memory

    @cached_property
    def _tracked(self) -> set[str]:
        """These are never written, since undoing that would look like an edit."""
        return set(self._ignored.tracked)

    def plan(self, job: Job, entry: CacheEntry, present: Manifest) -> dict[str, Displaced]:
        """What must change for the outputs to be the entry's. Raises Unusable."""
        contents = {path: state.content for path, state in present.items()}
        if contents == (wanted := entry.made | entry.kept):
            return {}
        for path, state in entry.kept.items():
            if contents.get(path) != state:
                raise Unusable(f"its output {printable(path)} differs, and the job had built on it")
        notes, others = self._memory.outputs_of(job.name), self._outputs.of_other_jobs(job)
        steps, dropped = dict[str, Displaced](), list[str]()
        for path, state in present.items():
            if path in wanted and stat.S_IFMT(state.mode) == stat.S_IFMT(wanted[path].mode):
                continue
            if path not in wanted and is_within(path, others):
                continue
            if is_dropped(notes, path, state):
                dropped.append(path)
            elif notes.own.get(path) == state.content:
                steps[path] = Displaced(state, None)
            else:
                raise Unusable(_foreign(path, job))
        for path, state in entry.made.items():
            if contents.get(path) != state:
                steps[path] = Displaced(present.get(path), state)
        # What a later job added would not fit different outputs, but it may be the user's file.
        if steps and dropped:
            raise Unusable(_foreign(dropped[0], job))
        if tracked := next((path for path in steps if path in self._tracked), None):
            raise Unusable(f"its output {printable(tracked)} differs, and git tracks it")
        return steps

    def restore(
        self, job: Job, entry: CacheEntry, steps: dict[str, Displaced], source: CacheFolder
    ) -> None:
        """Raises Damaged, and then `put_back` undoes what was done."""
        # One time for all files, so that make finds none older than another. Some file systems
        # keep no nanoseconds.
        now = time.time_ns() // 1000 * 1000
        notes = self._memory.outputs_of(job.name)
        for path, step in steps.items():
            earlier, before = notes.displaced.get(path), step.before
            if earlier and _is_as_restored(before, earlier):
                before = earlier.before
            elif before and before.is_file:
                self._memory.folder.put_file(self._root / path, before.digest)
            step.restored = step.restored and replace(step.restored, modified=now)
            notes.displaced[path] = Displaced(before, step.restored)
        notes.own = notes.own | entry.made
        self._memory.put_outputs(job.name, notes)
        self._apply(job, steps, source.copy_blob)

    def put_back(self, job: Job) -> bool:
        """Undo the hits since the job last ran, except in paths that were changed since."""
        notes, private = self._memory.outputs_of(job.name), self._memory.folder
        if not notes.displaced:
            return False
        steps, present = dict[str, Displaced](), self._outputs.present(job)
        for path, displaced in sorted(notes.displaced.items()):
            before, folder = displaced.before, os.path.dirname(path)
            if before and before.is_file and not private.is_whole(before.digest):
                before = None
            has_place = folder in steps or (self._root / folder).is_dir()
            if path in self._tracked:
                continue
            if has_place and _is_as_restored(present.get(path), displaced):
                steps[path] = Displaced(present.get(path), before)
        self._apply(job, steps, private.copy_blob)
        notes.displaced = {}
        notes.put_back = sorted({*notes.put_back, *steps})
        self._memory.put_outputs(job.name, notes)
        return True

    def renew_times(self, notes: OutputNotes) -> None:
        """A job that needs this one has read the restored files, and make would skip older ones."""
        now = time.time_ns()
        for path in notes.put_back:
            with suppress(OSError):
                os.utime(self._root / path, ns=(now, now), follow_symlinks=False)

    def _apply(
        self, job: Job, steps: dict[str, Displaced], copy: Callable[[bytes, Path], None]
    ) -> None:
        wanted = {path: step.restored for path, step in steps.items() if step.restored}
        unwanted = {
            path: step.before
            for path, step in steps.items()
            if step.before
            and (path not in wanted or wanted[path].is_folder != step.before.is_folder)
        }

        def fill(path: str, draft: Path) -> None:
            copy(wanted[path].digest, draft)
            os.utime(draft, ns=(wanted[path].modified, wanted[path].modified))

        # Python trusts bytecode whose source has the same size, and the same time in seconds.
        for folder in {os.path.dirname(path) for path in steps if path.endswith(".py")}:
            shutil.rmtree(self._root / folder / "__pycache__", ignore_errors=True)
        with self._memory.drafting_in(job.name, set(map(os.path.dirname, wanted))):
            restore(self._root, unwanted, wanted, fill, draft_prefix=draft_prefix(job.name))


def _foreign(path: str, job: Job) -> str:
    text = f"{printable(path)} is among its outputs, but is not in its entry"
    if path in job.outputs:
        return text
    return f"{text}; if the job does not make it, add '!{printable(path)}' to 'outputs'"


def _is_as_restored(state: FileState | None, displaced: Displaced) -> bool:
    if not (state and (restored := displaced.restored)):
        return state is displaced.restored
    has_its_time = not state.is_file or state.modified == restored.modified
    return has_its_time and state.content == restored.content


def is_sound(entry: CacheEntry, job: Job) -> bool:
    """Whether the entry writes only to the job's outputs, and through none of its own links."""
    outputs, wanted = Patterns(job.outputs), entry.made | entry.kept
    for path, state in entry.made.items():
        folder = wanted.get(os.path.dirname(path))
        has_place = folder.is_folder if folder else path in outputs
        is_plain = os.path.normpath(path) == path and not is_outside(path)
        if state.is_special or not (has_place and is_plain and is_within(path, outputs)):
            return False
    return True


def for_umask(entry: CacheEntry, umask: int) -> CacheEntry:
    """The entry with the permissions that its files would get from this user."""
    if entry.umask == umask:
        return entry

    def adapted(files: Manifest) -> Manifest:
        return {
            path: replace(state, mode=state.mode & ~0o777 | usual_mode(state.mode, umask))
            if not state.link and state.mode & 0o777 == usual_mode(state.mode, entry.umask)
            else state
            for path, state in files.items()
        }

    return replace(entry, made=adapted(entry.made), kept=adapted(entry.kept), umask=umask)
