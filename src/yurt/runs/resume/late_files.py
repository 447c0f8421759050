"""Keeps a late matrix from taking the files of an earlier run for those of this one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from yurt.base.errors import InputError
from yurt.config.names import named
from yurt.config.project import Project
from yurt.files.globs import matches
from yurt.files.listing import listing
from yurt.model.specs import Job
from yurt.runs.resume.records import Records
from yurt.runs.resume.undoing import some
from yurt.store.runs import StoredJob
from yurt.store.store import Store


def match_current(
    project: Project, family: str, store: Store, run: int, stored: Mapping[str, StoredJob]
) -> tuple[list[Job], str]:
    """As `LateMatrix.match`. Raises InputError if a needed job wrote only some of the files.

    One that wrote none of them may rightly have found nothing to do.
    """
    matrix, workspace = project.late[family], project.workspace
    jobs, reason = matrix.match()
    values = {value for job in jobs for value in job.env.values()}
    if not (paths := matches(workspace, matrix.globs) & values):
        return jobs, reason
    records = Records(store.runs.folder_of(run))
    among = cache(lambda outputs: paths & listing(workspace, outputs))
    changed = cache(lambda path: _last_change(workspace, path))
    current, suspects = set[str](), dict[str, set[str]]()
    for job in _needed(project, matrix.placeholder):
        if job.name not in stored or not (own := among(job.outputs)):
            continue
        if job.keep_outputs:
            written = own
        elif key := stored[job.name].cache_hit:
            written = own - _kept_by_entry(store.folder, key)
        elif record := records.ended(stored[job.name].id):
            written = {path for path in own if changed(path) >= record.began}
        else:
            continue
        current |= written
        if written:
            suspects[job.name] = own
    for name, own in suspects.items():
        if stale := own - current:
            raise InputError(
                f"{name} did not write {some(stale)}, which an earlier run may have left; have it "
                "remove its old outputs first, or give it 'keep_outputs: true' if they still count"
            )
    return jobs, reason


def _needed(project: Project, job: Job) -> Iterator[Job]:
    """However indirectly."""
    unvisited, seen = list(job.needs), set(job.needs)
    while unvisited:
        for member in named(project.members, unvisited.pop()):
            yield member
            unvisited += (need for need in member.needs if need not in seen)
            seen.update(member.needs)


def _last_change(workspace: Path, path: str) -> int:
    """Of the file, or of anything in the folder."""
    latest = 0
    for each in listing(workspace, [path]):
        with suppress(OSError):
            latest = max(latest, os.lstat(workspace / each).st_ctime_ns)
    return latest


def _kept_by_entry(state: Path, key: str) -> set[str]:
    """The outputs that were there already when the job ran, and that it did not write."""
    from yurt.store.cache import Cache

    entry = Cache(state).entry(key)
    return set(map(os.fsdecode, entry.kept)) if entry else set()
