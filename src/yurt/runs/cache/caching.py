"""Looks jobs up in the cache, and stores what they make. In any doubt, the job runs.

The methods read and write files, so all but the quick ones are called in a thread.
"""

import asyncio
import logging
import os
import shutil
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.base.faults import describe
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.globs import Globber, is_within, matches, parents_of
from yurt.files.manifest import FileState, Manifest, diff
from yurt.files.restore import restore
from yurt.files.scanner import Scanner
from yurt.model.jobs import Job
from yurt.runs.cache.keys import INPUTS, Key, Keys, what_changed
from yurt.store.cache import Cache, CacheEntry, Notes

LOCK_POLL_SECONDS = 0.1
_DAMAGED = "its entry is damaged"

_log = logging.getLogger(__name__)


class Lookup(Struct):
    key: Key | None  # A job with no key can be neither taken from the cache nor stored.
    miss: str | None = None  # Why the job must run.
    outputs_before: Manifest | None = None

    @property
    def hit(self) -> str | None:
        return self.key.text if self.key and not self.miss else None


class RunCache:
    def __init__(self, state: Path, project: Project, run: Path, *, may_hit: bool = True) -> None:
        """`run` is the run's folder."""
        self._state, self._run = state, run
        self._cache, self._workspace, self._may_hit = Cache(state), project.workspace, may_hit
        self._notes, self._new_keys = self._cache.notes(project.workspace), dict[str, str]()
        self.scanner = Scanner(project.workspace, self._notes.hashes)
        self._misses: dict[str, Lookup] = {}  # By job, until it has ended.
        self.use(project)

    def use(self, project: Project) -> None:
        self._keys = Keys(project, self.scanner, self._state)
        self._outputs_below: dict[str, list[tuple[str, str]]] = {}  # Jobs and outputs, by folder.
        for job in project.jobs.values():
            for pattern in job.outputs:
                for folder in parents_of(pattern):
                    self._outputs_below.setdefault(folder, []).append((job.name, pattern))

    def close(self) -> None:
        if self.scanner.learned or self._new_keys:
            with suppress(OSError):
                new = Notes(dict(self.scanner.learned), dict(self._new_keys))
                self._cache.add_notes(self._workspace, new)
        self._cache.close()

    # Before a job runs

    def look_up(
        self,
        jobs: Collection[Job],
        envs: Mapping[str, Mapping[str, str]],
        images: Mapping[str, str | None],
    ) -> dict[str, Lookup]:
        """Restores the hits. `envs` has the values of each job's env files, `images` their ids."""
        if any(job.control.lock for job in jobs):  # The lock's last holder may have changed files.
            self._keys.forget_scans()
        self._keys.forget_old_scans()
        found, globber = {}, Globber(self._workspace)
        for job in jobs:
            try:
                key = self._keys.key_of(job, envs.get(job.name, {}), images)
                gap = self._gap_in(key, job)
                found[job.name] = Lookup(None, gap) if gap else Lookup(key)
            except OSError as error:
                found[job.name] = Lookup(None, f"cannot read {describe(error)}")
        for job in jobs:
            lookup = found[job.name]
            try:
                if lookup.key:
                    lookup.miss = self._take(job, lookup.key, globber)
            except OSError as error:
                lookup.miss, globber = f"cannot restore {describe(error)}", Globber(self._workspace)
            _log.debug("%s: in the cache: %s", job.name, lookup.miss or "a hit")
            if lookup.miss:
                self._misses[job.name] = lookup
        return found

    def _gap_in(self, key: Key, job: Job) -> str | None:
        """With a mistyped input, the key would stay the same while the files change."""
        if job.inputs and not key.scans[INPUTS].manifest:
            return "no file matches its inputs"
        for pattern in job.inputs or ():
            is_expected = pattern not in job.optional and pattern not in job.outputs
            if is_expected and not self._keys.match(pattern):
                return f"no file matches its input {printable(pattern)}"
        return None

    def _take(self, job: Job, key: Key, globber: Globber) -> str | None:
        """Restore the job's outputs from its entry, or give the reason for a miss."""
        if not self._may_hit:
            return "--no-cache was given"
        if not (entry := self._cache.entry(key.text)):
            if self._cache.has_entry(key.text):
                return _DAMAGED
            last = self._last_entry(job)
            changes = what_changed(self._cache, last.parts, key) if last else ""
            return changes or "nothing is stored for it"
        outputs = self._keys.outputs_of(job, globber)
        present = {path: state.content for path, state in outputs.items()}
        if present != entry.made | entry.kept and (miss := self._restore(job, entry, present)):
            return miss
        self._cache.note_use(key.text)
        self._cache.keep_entry(key.text, self._run)
        self._note_key(job, key)
        return None

    def _restore(self, job: Job, entry: CacheEntry, present: Manifest) -> str | None:
        for path, state in entry.kept.items():
            if present.get(path) != state:
                return f"its output {printable(path)} differs, and the job had not written it"
        others, wanted = self._of_other_jobs(job), entry.made | entry.kept
        unwanted = {
            path: state
            for path, state in present.items()
            if (
                stat.S_IFMT(state.mode) != stat.S_IFMT(wanted[path].mode)
                if path in wanted
                else not is_within(path, others)
            )
        }
        # Only what the job itself made last time is removed, and that is in the cache.
        last = self._last_entry(job) if unwanted else None
        for path, state in unwanted.items():
            if not last or last.made.get(path) != state:
                return f"{printable(path)} is among its outputs, but is not in its entry"
        missing = {path: state for path, state in entry.made.items() if present.get(path) != state}
        if not (missing or unwanted):
            return None
        digests = {state.digest for state in missing.values() if state.is_file}
        if not all(map(self._cache.is_whole, digests)):
            return _DAMAGED
        if not self._try_lock(job):
            return "another run is making its outputs"

        def fill(path: str, draft: Path) -> None:
            shutil.copyfile(self._cache.blob(missing[path].digest), draft)

        try:
            restore(self._workspace, unwanted, missing, fill)
        finally:
            self._unlock(job)
            self._keys.forget_scans()
        return None

    # Around the attempts of a job that missed

    async def before_attempt(self, job: Job) -> None:
        """Take the job's lock, and note its outputs, to tell afterwards what it wrote."""
        lookup = self._misses.get(job.name)
        if not (lookup and lookup.key):
            return
        while not self._try_lock(job):
            await asyncio.sleep(LOCK_POLL_SECONDS)
        if lookup.outputs_before is None:
            with suppress(OSError):
                lookup.outputs_before = await asyncio.to_thread(self._keys.outputs_of, job)

    def before_retry(self, job: Job) -> None:
        """Let go of the lock, since the job may have to wait for room that its rival holds."""
        if lookup := self._misses.get(job.name):
            self._unlock(job)
            lookup.outputs_before = None

    def has_missed(self, job: Job) -> bool:
        return job.name in self._misses

    def finish(self, job: Job, not_stored: str | None, *, has_failed: bool) -> str | None:
        """Call this for every job that has run, cached or not. Gives the whole story of a miss."""
        self._keys.forget_scans()
        if not (lookup := self._misses.pop(job.name, None)):
            return None
        # Under --no-cache the key may have an entry, which a failure calls into doubt.
        if lookup.key and has_failed:
            self._cache.remove_entry(lookup.key.text)
        self._unlock(job)
        if lookup.key and not_stored:
            return f"{lookup.miss}; not stored: {not_stored}"
        return lookup.miss

    def store(self, job: Job, neighbours: Collection[str]) -> str | None:
        """Gives why it is not stored. `neighbours` are the outputs of jobs that ran beside it."""
        lookup = self._misses[job.name]
        if not (key := lookup.key) or lookup.outputs_before is None:
            return "its outputs could not be read before it ran" if key else lookup.miss
        globber = Globber(self._workspace)
        try:
            if missing := [output for output in job.outputs if not globber.match(output)]:
                return f"it did not make its output {printable(missing[0])}"
            outputs = self._keys.outputs_of(job, globber)
            entry = self._entry_for(job, key, lookup.outputs_before, outputs)
            if doubt := self._doubt(entry, neighbours) or self._edit(job, key, outputs):
                return doubt
            for path, state in entry.made.items():
                if state.is_file:
                    self._cache.put_file(self._workspace / path, state.digest)
            for scan in key.scans.values():
                self._cache.put_bytes(scan.encoded)
            self._cache.put_entry(key.text, entry)
        except OSError as error:
            return describe(error)
        _log.debug("%s: stored %d paths in the cache", job.name, len(entry.made))
        self._note_key(job, key)
        return None

    def _entry_for(self, job: Job, key: Key, before: Manifest, now: Manifest) -> CacheEntry:
        # Under --no-cache the key may have an entry, and what that has made is the job's own.
        earlier = self._cache.entry(key.text) or CacheEntry({}, {}, {})
        entry, others, written = CacheEntry(key.parts, {}, {}), self._of_other_jobs(job), set[str]()
        for path, state in sorted(now.items(), reverse=True):  # A folder comes after its contents.
            is_untouched = path in before and _is_untouched(before[path], state)
            if not is_untouched or path in written or earlier.made.get(path) == state.content:
                entry.made[path] = state.content
                written.add(os.path.dirname(path))
            elif not is_within(path, others):
                entry.kept[path] = state.content
        return entry

    def _doubt(self, entry: CacheEntry, neighbours: Collection[str]) -> str | None:
        shared, stored = matches(self._workspace, neighbours), entry.made | entry.kept
        for path, state in entry.made.items():
            if state.is_special:
                return f"its output {printable(path)} is not a file, a folder or a link"
            if not state.is_folder and is_within(path, shared):
                return f"another job may have made {printable(path)}; give each its own outputs"
        for path, state in entry.kept.items():
            if state.link and os.path.dirname(path) not in stored:
                return f"its output {printable(path)} is a link that it did not make"
        return None

    def _edit(self, job: Job, key: Key, outputs: Manifest) -> str | None:
        """An edit that was undone counts too, since the job may have read it."""
        for part, scan in self._keys.scans_of(job, afresh=True).items():
            before, now = key.scans[part].manifest, scan.manifest
            edited = diff(before, now, lambda old, new: old.content == new.content)
            for path in diff(before, now, _is_untouched):
                if path in edited or path not in outputs:
                    fix = "; if it writes that itself, leave it out of 'inputs'"
                    return f"{printable(path)} changed while it ran{fix if part == INPUTS else ''}"
        return None

    # Resuming

    def reason_to_repeat(self, job: Job, key: str) -> str | None:
        """Why a hit no longer stands."""
        if not (entry := self._cache.kept_entry(key, self._run)):
            return "its cache entry is gone"
        try:
            inputs = self._keys.scans_of(job)[INPUTS]
        except OSError as error:
            return f"cannot read {describe(error)}"
        now = Key(key, entry.parts | {INPUTS: inputs.digest}, {INPUTS: inputs})
        gone = (path for path in entry.made if not os.path.lexists(self._workspace / path))
        lost = (f"its output {printable(path)} is gone" for path in gone)
        return what_changed(self._cache, entry.parts, now) or next(lost, None)

    def _try_lock(self, job: Job) -> bool:
        """Keep other runs from writing the job's outputs, which would be stored under this key."""
        return self._cache.try_lock(f"{self._workspace} {job.name}")

    def _unlock(self, job: Job) -> None:
        self._cache.unlock(f"{self._workspace} {job.name}")

    def _of_other_jobs(self, job: Job) -> set[str]:
        """The paths in the job's output folders that other jobs name as their own outputs."""
        below = (pair for output in job.outputs for pair in self._outputs_below.get(output, ()))
        return matches(self._workspace, [pattern for name, pattern in below if name != job.name])

    def _last_entry(self, job: Job) -> CacheEntry | None:
        key = self._notes.last_keys.get(job.name)
        return self._cache.entry(key) if key else None

    def _note_key(self, job: Job, key: Key) -> None:
        if self._notes.last_keys.get(job.name) != key.text:
            self._notes.last_keys[job.name] = self._new_keys[job.name] = key.text


def _is_untouched(old: FileState, new: FileState) -> bool:
    """A folder's stamp is left out, since it changes with every file that is put into it."""
    return old.content == new.content and (new.is_folder or old.stamp == new.stamp)
