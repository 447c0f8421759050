"""Undoes what attempts did to their outputs: before a retry, and before a run is resumed."""

import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping

from yurt.base.errors import Say
from yurt.base.printing import printable
from yurt.files.globs import matches
from yurt.files.ownership import Patterns
from yurt.files.undo.consumed import altered, removed, still_consumed
from yurt.files.undo.journals import journals_of, with_journals
from yurt.files.undo.outputs import Outputs
from yurt.files.undo.undo import plan_undo, undo
from yurt.model.specs import Job
from yurt.runs.resume.records import Record, Records
from yurt.store.runs import StoredJob

MOST_NAMED = 3
KEEP_HINT = "set 'keep_outputs: true' if the job can start from what it left"


class Undoer:
    def __init__(self, outputs: Outputs, records: Records, say: Say) -> None:
        self._outputs, self._records, self._say = outputs, records, say

    def note_consumed(self, record: Record, until: int) -> None:
        """Which of its inputs the attempt removed or changed. `until` is when it had ended."""
        if record.is_remote or not record.inputs:
            return
        workspace, manifest = self._outputs.workspace, self._records.manifest(record.inputs) or {}
        found = dict.fromkeys(removed(workspace, manifest, record.began), 0)
        if not record.succeeded:  # This reads every input's status, which a success is spared.
            found |= altered(workspace, manifest, record.began, until)
        if found:
            groups = [record.patterns, record.other_runs, *record.neighbours.copy().values()]
            outputs = Patterns([*with_journals(_names(groups)), *self._outputs.ignored])
            record.consumed = {
                path: changed
                for path, changed in found.items()
                if outputs.depth(os.fsdecode(path), globs=True) < 0
            }

    def consumed_inputs(self, record: Record) -> str | None:
        """Why a second attempt cannot start as the first did, unless they have been replaced."""
        if not (paths := still_consumed(self._outputs.workspace, record.consumed)):
            return None
        how = "changed" if any(record.consumed[path] for path in paths) else "disappeared"
        return f"its input {some(paths)} {how} while it ran; restore that, or {KEEP_HINT}"

    def undo(
        self,
        name: str,
        job_id: int,
        attempt: int,
        record: Record,
        *,
        is_required: bool,
        also_undone: Container[int] = (),
        half_undone: Container[bytes] = (),
    ) -> tuple[Collection[bytes], str | None]:
        """Gives the paths that were put back, and why the job must not run again.

        If `is_required`, an output that cannot be put back is such a reason, and none is touched.
        The record is brought up to date and stored.
        """
        neighbours = record.neighbours.copy()  # The loop adds to them while this thread runs.
        beside = (each for other, each in neighbours.items() if other not in also_undone)
        mine, theirs = _names([record.patterns]), _names([record.other_runs, *beside])
        own = Patterns(mine | (set(journals_of(mine)) - theirs))
        others = Patterns(theirs | (set(journals_of(theirs)) - mine))
        plan = plan_undo(self._outputs, record.changes, record.began, own, others, half_undone)
        if is_required and plan.obstacles:
            path, reason = min(plan.obstacles.items())
            return (), f"{some([path])} cannot be put back, since {reason}; {KEEP_HINT}"
        saved = self._records.folder / f"{job_id}.{attempt}.outputs"
        try:
            undo(self._outputs, plan.steps, saved)
        except OSError as error:
            path = os.fsencode(error.filename or "an output").removeprefix(self._outputs.root)
            return (), f"{some([path])} cannot be put back: {error.strerror or error}"
        record.leftovers = record.leftovers | plan.leftovers
        record.changes, record.neighbours = {}, {}
        self._records.put_ended(job_id, record)
        done = defaultdict[str, list[bytes]](list)
        for path, step in plan.steps.items():
            if not all(entry.is_folder for entry in (step.before, step.after) if entry):
                done["put back" if step.before else "removed"].append(path)
        if done:
            what = " and ".join(f"{verb} {some(paths)}" for verb, paths in sorted(done.items()))
            where = f"; copies are in {saved}" if saved.exists() else ""
            self._say(f"{name}: {what} for the retry{where}")
        if plan.edited:
            self._say(f"{name}: kept {some(plan.edited)}, changed since its last attempt")
        return plan.steps, None

    def undo_run(
        self,
        stored: Mapping[str, StoredJob],
        jobs: Mapping[str, Job],
        again: Collection[str],
        recovered: Collection[str],
        other_runs: Collection[Records],
    ) -> tuple[dict[str, Record], dict[str, str]]:
        """For the jobs named in `again`. Gives their records, and why some must not run."""
        begun = {
            name: record
            for name in (*again, *recovered)
            if (record := self._records.begun(stored[name].id))
        }
        self._end_killed(stored, jobs, begun, recovered, other_runs)
        records = {
            name: record
            for name in again
            if not (name in jobs and jobs[name].keep_outputs)
            and (record := self._records.ended(stored[name].id))
        }
        for name in again:
            if name in jobs and not (name in records and records[name].began):
                self._say_if_unrecorded(jobs[name])
        # What such a job wrote may be all that is left of its inputs.
        obstacles = {
            name: obstacle
            for name, record in records.items()
            if record.changes and (obstacle := self.consumed_inputs(record))
        }
        undone = {stored[name].id for name in records if name not in obstacles}
        undone_by = dict[bytes, int]()
        # The latest first, since it began from what the earlier ones had left.
        for name, record in sorted(records.items(), key=lambda item: -item[1].began):
            if not record.changes or name in obstacles:
                continue
            paths, obstacle = self.undo(
                name,
                stored[name].id,
                stored[name].attempts,
                record,
                is_required=not record.succeeded,
                also_undone=undone,
                half_undone={
                    path
                    for path, change in record.changes.items()
                    if undone_by.get(path) in record.neighbours and not change.is_later
                },
            )
            undone_by |= dict.fromkeys(paths, stored[name].id)
            if obstacle:
                obstacles[name] = obstacle
                undone.remove(stored[name].id)
        return records, obstacles

    def _say_if_unrecorded(self, job: Job) -> None:
        if not job.keep_outputs and (present := matches(self._outputs.workspace, job.outputs)):
            self._say(
                f"{job.name}: cannot put back {some(present)}, since its last attempt made no "
                "copies; it starts from what that attempt left, so check the result if it appends"
            )

    def _end_killed(
        self,
        stored: Mapping[str, StoredJob],
        jobs: Mapping[str, Job],
        begun: Mapping[str, Record],
        recovered: Collection[str],
        other_runs: Collection[Records],
    ) -> None:
        """Complete the records of the attempts whose yurt died."""
        if not begun:
            return
        died = self._records.death()
        others = {
            job.id: (self._records.last_written(job.id), name) for name, job in stored.items()
        }
        for name, record in begun.items():
            for other, (ended, other_name) in others.items():
                # Nothing says when a cache hit restored its outputs.
                was_busy = other_name in begun or stored[other_name].cache_hit
                if other_name != name and (was_busy or ended >= record.began):
                    known = begun.get(other_name) or self._records.ended(other) or Record()
                    declared = jobs[other_name].outputs if other_name in jobs else ()
                    record.neighbours[other] = known.patterns or [*map(os.fsencode, declared)]
        for name, record in begun.items():
            if name in recovered:
                self._records.put_begun(stored[name].id, record)
                continue
            if baseline := record.baseline:
                present = self._outputs.listing(_names([record.patterns]))
                # A remote attempt changes nothing here until its outputs are brought back.
                last_write = 0 if record.is_remote else died
                record.changes = self._outputs.changes(present, baseline, last_write)
                record.other_runs = written_by(other_runs, record.began, died)
                if name in jobs and jobs[name].inputs:
                    self.note_consumed(record, died)
            record.baseline = None
            self._records.put_ended(stored[name].id, record)


def written_by(runs: Iterable[Records], start: int, end: int) -> list[bytes]:
    return sorted({pattern for run in runs for pattern in run.outputs_written(start, end)})


def _names(groups: Iterable[list[bytes]]) -> set[str]:
    return {os.fsdecode(pattern) for group in groups for pattern in group}


def some(paths: Collection[bytes] | Collection[str]) -> str:
    """The first few, for a message."""
    names = sorted(os.fsdecode(path) for path in paths)
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return printable(", ".join(names[:MOST_NAMED])) + more
