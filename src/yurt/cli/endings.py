"""Tells of the end of a run that another process carried out."""

import sqlite3
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from yurt.cli import terminal
from yurt.cli.exiting import FAILED, INTERRUPTED
from yurt.cli.summary import summary
from yurt.config.project import Project
from yurt.model.results import RunResult
from yurt.model.states import Status
from yurt.runs.queue.work import NOTICES
from yurt.store import logs
from yurt.store.store import Store


def tell_of(
    store: Store, run: RunResult, say: Callable[[str], None], shown: Container[str] = ()
) -> None:
    for line in (notices := logs.tail(store.runs.folder_of(int(run.run)) / NOTICES)[0]):
        terminal.tell(line)
    if not (notices or run.ok or any(job.attempts for job in run.jobs)) and run.jobs:
        terminal.notice(f"run {run.run} started nothing: {run.jobs[0].reason}")
    file = Path(run.file) if run.file else None
    project = Project(name=run.project, workspace=Path(run.workspace), file=file)
    say(summary(run, project, shown, names_run=True))


def note_reported(store: Store, runs: Iterable[int]) -> None:
    with suppress(sqlite3.Error), store.transaction():  # The store may be read-only.
        for run in runs:
            store.queue.note_reported(run)


def status_of(runs: Sequence[RunResult]) -> int:
    """That of the worst ending."""
    statuses = {run.status for run in runs} - {Status.SUCCEEDED}
    if statuses == {Status.CANCELLED}:
        return INTERRUPTED
    return FAILED if statuses else 0
