"""The process of one queued run: it runs or resumes it, sends its notice, and forgets it."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from yurt.base.errors import InputError, YurtError
from yurt.base.faults import describe
from yurt.config.project import Project
from yurt.files import codec
from yurt.model.reasons import causes
from yurt.model.results import RunResult
from yurt.runs import old_logs, opening
from yurt.runs.exec.command import ExecRequest, execute
from yurt.runs.queue import notifying, starting
from yurt.runs.queue.work import NOTICES, QueuedCommand, QueuedFile, Submission
from yurt.runs.session import stop_leftovers
from yurt.scheduler.observer import Observer
from yurt.scheduler.signals import Signals
from yurt.store.queue import QueueFiles
from yurt.store.store import Store


class _Notices(Observer):
    def notice(self, message: str) -> None:
        with suppress(OSError):  # The run itself will say that the disk is full.
            print(f"yurt: {message}", file=sys.stderr, flush=True)


def carry_out(files: QueueFiles, run: int, lock: int, *, is_hopeless: bool) -> None:
    """`lock` is the run's. A hopeless run's process has died too often, so it is only ended."""
    observer = _Notices()
    with Store(files.state) as store:
        if store.queue.has(run):
            _log_to(store.runs.folder_of(run))
            submission = None
            try:
                submission = _read(files, run)
                _run(store, run, submission, observer, is_hopeless=is_hopeless)
            except (YurtError, OSError) as error:
                observer.notice(
                    text := describe(error) if isinstance(error, OSError) else str(error)
                )
                opening.close_queued(store, run, causes.cannot_start(text))
            if submission and submission.notify:
                files.wake()  # The room that was held for it is free.
                result = store.runs.result(run)
                notifying.notify(submission.notify, result, submission.secrets, observer.notice)
            notifying.forget(store, files, run)
    os.close(lock)
    starting.attend_to(files)


def _log_to(folder: Path) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / NOTICES).touch(0o600)
        with (folder / NOTICES).open("ab") as log:
            os.dup2(log.fileno(), 2)


def _read(files: QueueFiles, run: int) -> Submission:
    try:
        return codec.decode(files.read(run), Submission)
    except (FileNotFoundError, msgspec.DecodeError):
        raise InputError("what was submitted is missing or damaged; submit it again") from None


def _run(
    store: Store, run: int, submission: Submission, observer: Observer, *, is_hopeless: bool
) -> None:
    header, work = store.runs.header(run), submission.work
    is_cancelled = store.runs.steering(run).cancellations > 0
    try:
        submission.move_in()
    except InputError:
        if work and not (header.ended or is_cancelled):
            raise
    if header.ended or not (work and header.is_queued):
        return
    if is_cancelled:
        if store.runs.has_begun(run):
            asyncio.run(stop_leftovers(store, header, observer.notice))
        opening.close_queued(store, run, causes.CANCELLED)
    elif is_hopeless:
        raise YurtError("its yurt process keeps dying")
    elif isinstance(work, QueuedCommand):
        _run_command(store, header, submission, work, observer)
    else:
        _run_file(store, header, submission, work, observer)


def _run_command(
    store: Store, header: RunResult, submission: Submission, work: QueuedCommand, observer: Observer
) -> None:
    project, most_bytes = None, old_logs.most_log_bytes()
    if work.project is not None:
        workspace = Path(work.workspace)
        project = Project(name=work.project, workspace=workspace, overrides=work.overrides)
    request = ExecRequest(job=work.job, options=submission.options, project=project, queued=header)
    execute(store, request, observer, Signals(are_handled=False))
    old_logs.trim_if_grown(store, int(header.run), most_bytes)


def _run_file(
    store: Store, header: RunResult, submission: Submission, work: QueuedFile, observer: Observer
) -> None:
    from yurt.config.load import parse_project  # A queue of commands is spared these imports.
    from yurt.runs.file.perform import Request, perform

    request = Request(
        project=parse_project(work.text, Path(header.file or ""), header.vars),
        options=submission.options,
        selection=work.more_jobs,
        resume=header,
        only=work.only,
        fail_fast=work.fail_fast,
        use_cache=work.use_cache,
    )
    perform(store, request, observer, Signals(are_handled=False))
