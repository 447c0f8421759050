"""Undoes what attempts did to their outputs: before a retry, and before a run is resumed."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from functools import lru_cache

from yurt.base.errors import Say
from yurt.base.printing import first_few, printable
from yurt.files.globs import Patterns, matches
from yurt.files.scanner import Scanner
from yurt.files.undo.journals import journals_of, with_journals
from yurt.files.undo.outputs import Outputs
from yurt.files.undo.shared_folders import complete
from yurt.files.undo.undo import UndoPlan, plan_undo, undo
from yurt.model.jobs import Job
from yurt.runs.resume.inputs import altered_inputs, by_folder, removed_inputs, time_of_change
from yurt.runs.resume.records import Record, Records, outputs_written
from yurt.store.runs import StoredJob

KEEP_HINT = "set 'keep_outputs: true' if the job can start from what it left"

Stored = Mapping[str, StoredJob]

_log = logging.getLogger(__name__)


class CannotUndo(Exception):
    """The text says why the job must not run again."""


class Undoer:
    def __init__(self, outputs: Outputs, scanner: Scanner, records: Records, say: Say) -> None:
        self._outputs, self._scanner, self._records, self._say = outputs, scanner, records, say
        self._workspace = outputs.workspace
        self._input_folders = lru_cache(16)(lambda name: by_folder(records.manifest(name) or ()))

    def note_consumed(self, record: Record, ended: int) -> None:
        """Note the inputs that the attempt removed or changed."""
        if record.is_remote or not record.inputs:
            return
        found = {
            path: 0
            for name in record.inputs.split()
            for path in removed_inputs(self._workspace, self._input_folders(name), record.began)
        }
        if not record.succeeded:  # A success is spared reading the status of every input.
            before = self._records.manifest(record.inputs) or {}
            found |= altered_inputs(self._scanner, before, record.began, ended)
        if found:
            declared = with_journals([*record.patterns, *record.written_beside()])
            outputs = Patterns([*declared, *self._outputs.ignored])
            record.consumed = {
                path: changed
                for path, changed in found.items()
                if outputs.depth(path, globs=True) < 0
            }

    def consumed_inputs(self, record: Record) -> str | None:
        """Why a second attempt cannot start as the first did, until somebody restores an input."""
        consumed = {
            path: changed
            for path, changed in record.consumed.items()
            if time_of_change(self._workspace, path) == changed
        }
        if not consumed:
            return None
        how = "changed" if any(consumed.values()) else "disappeared"
        return f"its input {some(consumed)} {how} while it ran; restore that, or {KEEP_HINT}"

    def undo(
        self,
        name: str,
        job_id: int,
        attempt: int,
        record: Record,
        *,
        is_required: bool,
        also_undone: Container[int] = (),
        half_undone: Container[str] = (),
    ) -> Collection[str]:
        """Gives the paths that were put back, and stores the record. Raises CannotUndo.

        If `is_required`, either all outputs are put back, or none is touched.
        """
        mine, theirs = set(record.patterns), record.written_beside(without=also_undone)
        own = Patterns(mine | (set(journals_of(mine)) - theirs))
        others = Patterns(theirs | (set(journals_of(theirs)) - mine))
        plan = plan_undo(self._outputs, record.changes, record.began, own, others, half_undone)
        _log.debug(
            "%s: %d paths can be put back, %d stay", name, len(plan.steps), len(plan.leftovers)
        )
        if is_required and plan.obstacles:
            path, reason = min(plan.obstacles.items())
            raise CannotUndo(f"{printable(path)} cannot be put back, since {reason}; {KEEP_HINT}")
        saved = self._records.folder / f"{job_id}.{attempt}.outputs"
        try:
            undo(self._outputs, plan.steps, saved)
        except OSError as error:
            path = os.fsdecode(error.filename or "an output").removeprefix(f"{self._workspace}/")
            reason = error.strerror or str(error)
            raise CannotUndo(f"{printable(path)} cannot be put back: {reason}") from None
        record.leftovers = record.leftovers | plan.leftovers
        record.changes, record.neighbours = {}, {}
        self._records.put_ended(job_id, record)
        if what := _summary(plan):
            where = f"; copies are in {saved}" if saved.exists() else ""
            self._say(f"{name}: {what} for the retry{where}")
        if plan.edited:
            self._say(f"{name}: kept {some(plan.edited)}, changed since its last attempt")
        return plan.steps

    def end_killed(
        self,
        stored: Stored,
        jobs: Mapping[str, Job],
        again: Collection[str],
        recovered: Collection[str],
        other_runs: Collection[Records],
    ) -> None:
        """Complete the records of the attempts whose yurt died. Recovered ones stay open."""
        found = {name: self._records.begun(stored[name].id) for name in (*again, *recovered)}
        if not (begun := {name: record for name, record in found.items() if record}):
            return
        for other, job in stored.items():
            # Nothing says when a cache hit restored its outputs.
            was_busy = other in begun or job.cache_hit
            ended = self._records.last_written(job.id)
            if beside := [name for name in begun if was_busy or ended >= begun[name].began]:
                known = begun.get(other) or self._records.ended(job.id) or Record()
                declared = list(jobs[other].outputs) if other in jobs else []
                for name in set(beside) - {other}:
                    begun[name].neighbours[job.id] = known.patterns or declared
        died = self._records.death()
        for name, record in begun.items():
            if name in recovered:
                self._records.put_begun(stored[name].id, record)
                continue
            if (baseline := record.baseline) and complete(baseline, self._records.folder):
                now = self._outputs.scan(record.patterns, record.excluded)
                now |= self._outputs.journals(record.patterns)
                # A remote attempt changes nothing here until its outputs are brought back.
                last_write = 0 if record.is_remote else died
                record.changes = self._outputs.changes(now, baseline, last_write)
                record.other_runs = outputs_written(other_runs, record.began, died)
                if name in jobs and jobs[name].inputs:
                    self.note_consumed(record, died)
            record.baseline = None
            self._records.put_ended(stored[name].id, record)

    def undo_run(
        self, stored: Stored, jobs: Mapping[str, Job], again: Collection[str]
    ) -> tuple[dict[str, Record], dict[str, str]]:
        """Undo the jobs named in `again`. Gives their records, and why some must not run."""
        records, obstacles = {}, {}
        for name in again:
            if name in jobs and jobs[name].keep_outputs:
                continue
            if record := self._records.ended(stored[name].id):
                records[name] = record
                # What the job wrote may be all that is left of its inputs.
                if record.changes and (obstacle := self.consumed_inputs(record)):
                    obstacles[name] = obstacle
            if name in jobs and not (record and record.began):
                self._warn_of_no_copies(jobs[name])
        undone = {stored[name].id for name in records if name not in obstacles}
        undone_by = dict[str, int]()
        # The latest attempt goes first, since it began from what the earlier ones had left.
        for name, record in sorted(records.items(), key=lambda item: -item[1].began):
            if not record.changes or name in obstacles:
                continue
            job = stored[name]
            half_undone = {
                path
                for path, change in record.changes.items()
                if undone_by.get(path) in record.neighbours and not change.is_later
            }
            try:
                paths = self.undo(
                    name,
                    job.id,
                    job.attempts,
                    record,
                    is_required=not record.succeeded,
                    also_undone=undone,
                    half_undone=half_undone,
                )
                undone_by |= dict.fromkeys(paths, job.id)
            except CannotUndo as error:
                obstacles[name] = str(error)
                undone.remove(job.id)
        return records, obstacles

    def _warn_of_no_copies(self, job: Job) -> None:
        if present := matches(self._workspace, job.outputs):
            self._say(
                f"{job.name}: cannot put back {some(present)}, since its last attempt made no "
                "copies; it starts from what that attempt left, so check the result if it appends"
            )


def _summary(plan: UndoPlan) -> str:
    done = defaultdict[str, list[str]](list)
    for path, step in plan.steps.items():
        if not step.is_of_folder:
            done["put back" if step.before else "removed"].append(path)
    return " and ".join(f"{verb} {some(paths)}" for verb, paths in sorted(done.items()))


def some(paths: Iterable[str]) -> str:
    return printable(first_few(sorted(paths)))
