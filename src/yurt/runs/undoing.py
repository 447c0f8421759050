"""Undoes what attempts did to their outputs: before a retry, and before a run is resumed."""

import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping

from yurt.engines.base import Say
from yurt.runs.records import Record, Records
from yurt.spec.faults import printable
from yurt.spec.model import Job
from yurt.store.runs import StoredJob
from yurt.workspace.listing import listing
from yurt.workspace.outputs import Outputs
from yurt.workspace.ownership import Patterns
from yurt.workspace.undo import plan_undo, undo

MOST_NAMED = 3
KEEP_HINT = "set 'keep_outputs: true' if the job can start from what it left"


class Undoer:
    def __init__(self, outputs: Outputs, records: Records, say: Say) -> None:
        self._outputs, self._records, self._say = outputs, records, say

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
        own, others = _patterns([record.patterns]), _patterns([record.other_runs, *beside])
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
        undone = {stored[name].id for name in records}
        undone_by, obstacles = dict[bytes, int](), {}
        # The latest first, since it began from what the earlier ones had left.
        for name, record in sorted(records.items(), key=lambda item: -item[1].began):
            if not record.changes:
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
                present = listing(self._outputs.workspace, map(os.fsdecode, record.patterns))
                # A remote attempt changes nothing here until its outputs are brought back.
                last_write = 0 if record.is_remote else died
                record.changes = self._outputs.changes(present, baseline, last_write)
                record.other_runs = written_by(other_runs, record.began, died)
            record.baseline = None
            self._records.put_ended(stored[name].id, record)


def written_by(runs: Iterable[Records], start: int, end: int) -> list[bytes]:
    return sorted({pattern for run in runs for pattern in run.outputs_written(start, end)})


def _patterns(groups: Iterable[list[bytes]]) -> Patterns:
    return Patterns({os.fsdecode(pattern) for group in groups for pattern in group})


def some(paths: Collection[bytes] | Collection[str]) -> str:
    """The first few, for a message."""
    names = sorted(os.fsdecode(path) for path in paths)
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return printable(", ".join(names[:MOST_NAMED])) + more
