"""Looks jobs up in the cache, and stores what they make. In any doubt, the job runs.

The methods read and write files, so the driver calls them in a thread.
"""

import os
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.base.faults import describe
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.contents import Items, Scanner, Snapshot
from yurt.files.globs import Globber, is_within, matches
from yurt.files.listing import listing
from yurt.files.undo.restore import restore
from yurt.model.specs import Job
from yurt.runs.cache.keys import INPUTS, Key, Keys, shown, what_changed
from yurt.store.cache import Cache, Entry, Notes

_DAMAGED = "its entry is damaged"
_NO_INPUTS = "no file matches its inputs"


class Lookup(Struct):
    key: Key | None  # None if nothing can be stored.
    miss: str | None = None  # The reason.
    outputs_before: Snapshot | None = None


class RunCache:
    def __init__(self, state: Path, project: Project, run: Path, *, may_hit: bool = True) -> None:
        """`run` is the run's folder."""
        self._run = run
        self._cache, self._workspace, self._may_hit = Cache(state), project.workspace, may_hit
        self._notes, self._new_keys = self._cache.notes(project.workspace), dict[str, str]()
        self._scanner = Scanner(project.workspace, self._notes.hashes, ignored=state)
        self.keys = Keys(project, self._scanner)
        self.use(project)

    def use(self, project: Project) -> None:
        self.keys.use(project)
        self._outputs_below: dict[str, list[tuple[str, str]]] = {}
        for job in project.jobs.values():
            for pattern in job.outputs:
                folder = pattern
                while folder := folder.rpartition("/")[0]:
                    self._outputs_below.setdefault(folder, []).append((job.name, pattern))

    def close(self) -> None:
        if self._scanner.new_hashes or self._new_keys:
            with suppress(OSError):
                new = Notes(dict(self._scanner.new_hashes), dict(self._new_keys))
                self._cache.add_notes(self._workspace, new)
        self._cache.close()

    def try_lock(self, job: Job) -> bool:
        """So that no other run writes its outputs, which would then be stored under this key."""
        return self._cache.try_lock(f"{self._workspace} {job.name}")

    def unlock(self, job: Job) -> None:
        self._cache.unlock(f"{self._workspace} {job.name}")

    # Before a job runs

    def look_up(
        self, jobs: Mapping[str, tuple[Job, dict[str, str], list[str | None]]]
    ) -> dict[str, Lookup]:
        """Each comes with the values of its env files, and its images' ids. Restores the hits."""
        self.keys.forget_old_scans()
        found, globber = {}, Globber(self._workspace)
        for name, facts in jobs.items():
            try:
                key = self.keys.key_of(*facts)
                gap = self._gap_in(key, facts[0])
                found[name] = Lookup(None, gap) if gap else Lookup(key)
            except OSError as error:
                found[name] = Lookup(None, f"cannot read {describe(error)}")
        for name, lookup in found.items():
            try:
                if lookup.key:
                    lookup.miss = self._take(jobs[name][0], lookup.key, globber)
            except OSError as error:
                lookup.miss, globber = f"cannot restore {describe(error)}", Globber(self._workspace)
        return found

    def _gap_in(self, key: Key, job: Job) -> str | None:
        """With a mistyped input, the key would stay the same while the files change."""
        if job.inputs and not key.files[INPUTS].snapshot.items:
            return _NO_INPUTS
        for pattern in job.inputs or ():
            is_expected = pattern not in job.optional and pattern not in job.outputs
            if is_expected and not self.keys.has_match(pattern):
                return f"no file matches its input {printable(pattern)}"
        return None

    def _take(self, job: Job, key: Key, globber: Globber) -> str | None:
        """Gives why it is a miss."""
        if not self._may_hit:
            return "--no-cache was given"
        if not (entry := self._cache.entry(key.text)):
            if self._cache.has_entry(key.text):
                return _DAMAGED
            last = self._last_entry(job)
            return (
                last and what_changed(self._cache, last.parts, key)
            ) or "nothing is stored for it"
        present = self._outputs(job, globber).items
        if present != entry.made | entry.kept and (miss := self._restore(job, entry, present)):
            return miss
        self._cache.note_use(key.text)
        self._cache.keep_entry(key.text, self._run)
        self._note_key(job, key)
        return None

    def _restore(self, job: Job, entry: Entry, present: Items) -> str | None:
        for path, item in entry.kept.items():
            if present.get(path) != item:
                return f"its output {shown(path)} differs, and the job had not written it"
        others, wanted = self._of_other_jobs(job), entry.made | entry.kept
        unwanted = [
            path
            for path, (mode, _) in present.items()
            if (
                stat.S_IFMT(mode) != stat.S_IFMT(wanted[path][0])
                if path in wanted
                else not others(path)
            )
        ]
        # Only what the job itself made last time is removed, and that is in the cache.
        last = self._last_entry(job) if unwanted else None
        for path in unwanted:
            if not last or last.made.get(path) != present[path]:
                return f"{shown(path)} is among its outputs, but is not in its entry"
        missing = {path: item for path, item in entry.made.items() if present.get(path) != item}
        if not (missing or unwanted):
            return None
        if not all(map(self._cache.is_whole, Entry({}, missing, {}).contents)):
            return _DAMAGED
        if not self.try_lock(job):
            return "another run is making its outputs"
        try:
            restore(self._workspace, present, entry.made, unwanted, self._cache.blob)
        finally:
            self.unlock(job)
            self.keys.forget_scans()
        return None

    def note_outputs(self, job: Job, lookup: Lookup) -> None:
        """Just before its first attempt, to tell afterwards what it wrote."""
        with suppress(OSError):
            lookup.outputs_before = self._outputs(job, Globber(self._workspace))

    # After it

    def discard(self, lookup: Lookup) -> None:
        """It failed, so an entry for this key, as under --no-cache, cannot be trusted."""
        if lookup.key:
            self._cache.remove_entry(lookup.key.text)

    def store(self, job: Job, lookup: Lookup, neighbours: Collection[str]) -> str | None:
        """Gives why it is not stored. `neighbours` are the outputs of jobs that ran beside it."""
        if not (key := lookup.key) or lookup.outputs_before is None:
            return "its outputs could not be read before it ran" if key else lookup.miss
        globber = Globber(self._workspace)
        try:
            if missing := [each for each in job.outputs if not globber.match(each)]:
                return f"it did not make its output {shown(os.fsencode(missing[0]))}"
            outputs = self._outputs(job, globber)
            entry = self._entry_for(job, key, lookup.outputs_before, outputs)
            if doubt := self._doubt(job, entry, neighbours) or self._edit(job, key, outputs.items):
                return doubt
            for path, (mode, digest) in entry.made.items():
                if stat.S_ISREG(mode):
                    self._cache.put_file(os.fsencode(f"{self._workspace}/") + path, digest)
            for files in key.files.values():
                self._cache.put_bytes(files.manifest)
            self._cache.put_entry(key.text, entry)
        except OSError as error:
            return describe(error)
        self._note_key(job, key)
        return None

    def _entry_for(self, job: Job, key: Key, before: Snapshot, now: Snapshot) -> Entry:
        same = self._cache.entry(key.text) or Entry({}, {}, {})  # As under --no-cache.
        entry, others, written = Entry(key.parts, {}, {}), self._of_other_jobs(job), set[bytes]()
        for path, item in sorted(now.items.items(), reverse=True):  # A folder after its contents.
            is_untouched = before.items.get(path) == item != same.made.get(path) and (
                before.stamps.get(path) == now.stamps.get(path) and path not in written
            )
            if not is_untouched:
                entry.made[path] = item
                written.add(os.path.dirname(path))
            elif not others(path):
                entry.kept[path] = item
        return entry

    def _doubt(self, job: Job, entry: Entry, neighbours: Collection[str]) -> str | None:
        shared = set(map(os.fsencode, listing(self._workspace, neighbours)))
        for path, (mode, _) in entry.made.items():
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
                return f"its output {shown(path)} is not a file, a folder or a link"
            if path in shared and not stat.S_ISDIR(mode):
                return f"another job may have made {shown(path)}; give each its own outputs"
        for path, (mode, _) in entry.kept.items():
            if stat.S_ISLNK(mode) and os.path.dirname(path) not in entry.made | entry.kept:
                return f"its output {shown(path)} is a link that it did not make"
        return None

    def _edit(self, job: Job, key: Key, outputs: Items) -> str | None:
        """An edit that was undone counts too, since the job may have read it."""
        for name, files in self.keys.files_of(job, afresh=True).items():
            old, new = key.files[name].snapshot, files.snapshot
            for path in () if old == new else sorted(old.items | new.items):
                is_rewritten = old.stamps.get(path) != new.stamps.get(path) and path not in outputs
                if is_rewritten or old.items.get(path) != new.items.get(path):
                    fix = "; if it writes that itself, leave it out of 'inputs'" * (name == INPUTS)
                    return f"{shown(path)} changed while it ran{fix}"
        return None

    # For --resume

    def reason_to_repeat(self, job: Job, key: str) -> str | None:
        """For a job that was a hit."""
        if not (entry := self._cache.kept_entry(key, self._run)):
            return "its cache entry is gone"
        try:
            inputs = self.keys.files_of(job)[INPUTS]
        except OSError as error:
            return f"cannot read {describe(error)}"
        now = Key(key, entry.parts | {INPUTS: inputs.digest}, {INPUTS: inputs})
        gone = (
            path for path in entry.made if not os.path.lexists(self._workspace / os.fsdecode(path))
        )
        return what_changed(self._cache, entry.parts, now) or next(
            (f"its output {shown(path)} is gone" for path in gone), None
        )

    def _outputs(self, job: Job, globber: Globber) -> Snapshot:
        return self._scanner.snapshot(globber, job.outputs, follow_links=False)

    def _of_other_jobs(self, job: Job) -> Callable[[bytes], bool]:
        """Tells the paths in its output folders that other jobs name as their own outputs."""
        below = (pair for each in job.outputs for pair in self._outputs_below.get(each, ()))
        tops = matches(self._workspace, [pattern for name, pattern in below if name != job.name])
        return lambda path: is_within(os.fsdecode(path), tops)

    def _last_entry(self, job: Job) -> Entry | None:
        key = self._notes.last_keys.get(job.name)
        return self._cache.entry(key) if key else None

    def _note_key(self, job: Job, key: Key) -> None:
        if self._notes.last_keys.get(job.name) != key.text:
            self._notes.last_keys[job.name] = self._new_keys[job.name] = key.text
