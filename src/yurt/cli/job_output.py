"""Which of the jobs' output a run shows, and in what form: `--output`."""

import os
import time
import zlib
from enum import StrEnum
from typing import TYPE_CHECKING

import click

from yurt.base.units import MIB
from yurt.model.results import AttemptResult
from yurt.model.states import Outcome, Status
from yurt.scheduler.state import JobState
from yurt.store import logs

if TYPE_CHECKING:
    from yurt.cli.printer import Followed, Printer

MOST_FAILURES = 30
MOST_OF_A_FAILURE = MIB
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue")


class Mode(StrEnum):
    AUTO = "auto"
    STREAM = "stream"
    GROUPED = "grouped"
    NONE = "none"


class JobOutput:
    def __init__(self, mode: Mode) -> None:
        self.folder = ""  # Of the run's logs.
        self.main_job: str | None = None
        self.shown: set[str] = set()  # The failed jobs whose output, or its like, has been printed.
        self.printer: Printer | None = None
        self._mode = mode
        self._followed: dict[JobState, Followed] = {}
        self._first_with: dict[bytes, str] = {}

    def close(self) -> None:
        if self.printer:
            self.printer.close()

    def streams(self, state: JobState) -> bool:
        return self._mode is Mode.STREAM or (
            self._mode is Mode.AUTO and state.name == self.main_job
        )

    def began(self, state: JobState, attempt: AttemptResult) -> None:
        if self.streams(state):
            colour = _COLOURS[zlib.crc32(state.name.encode()) % len(_COLOURS)]
            prefix = click.style(f"{state.name} | ", fg=colour) if self._mode is Mode.STREAM else ""
            self._followed[state] = self._started().follow(f"{self.folder}/{attempt.log}", prefix)

    def has_something(self, state: JobState, attempt: AttemptResult) -> bool:
        """Whether `ended` is for this attempt."""
        if self._mode is Mode.AUTO and _has_failed(state, attempt):
            return self.streams(state) or len(self._first_with) < MOST_FAILURES
        return self.streams(state) or self._mode is Mode.GROUPED

    def ended(self, state: JobState, attempt: AttemptResult, line: str) -> None:
        """Prints its output, or the rest of it, and then the line that says how it ended."""
        printer, path = self._started(), f"{self.folder}/{attempt.log}"
        if has_failed := _has_failed(state, attempt):
            self.shown.add(state.name)
        if log := self._followed.pop(state, None):
            printer.finish(log, line)
            return
        if identity := logs.identity(path):
            first = self._first_with.setdefault(identity, state.name) if has_failed else state.name
            if first != state.name:
                line += f"; the same output as {first}"
            elif self._mode is Mode.AUTO:
                printer.whole(path, _heading(state.name), "", MOST_OF_A_FAILURE)
            else:
                printer.whole(path, *_group(state, attempt, is_folded=not has_failed))
        printer.line(line)

    def _started(self) -> "Printer":
        from yurt.cli import printer

        self.printer = self.printer or printer.Printer()
        return self.printer


def _has_failed(state: JobState, attempt: AttemptResult) -> bool:
    return state.status in (Status.FAILED, Status.PAUSED) and attempt.outcome is not Outcome.OK


def _heading(name: str) -> str:
    return f"--- {_on_one_line(name)} ---\n"


def _group(state: JobState, attempt: AttemptResult, *, is_folded: bool) -> tuple[str, str]:
    title = _on_one_line(state.name) + (f", attempt {attempt.number}" if attempt.number > 1 else "")
    if os.environ.get("GITHUB_ACTIONS") == "true" and is_folded:
        return f"::group::{title.replace('%', '%25')}\n", "::endgroup::\n"
    if os.environ.get("GITLAB_CI") == "true":
        section, options = (
            f"yurt_{state.id}_{attempt.number}",
            "[collapsed=true]" if is_folded else "",
        )
        began, erase = int(attempt.started.timestamp()), "\x1b[0K"
        return (
            f"{erase}section_start:{began}:{section}{options}\r{erase}{title}\n",
            f"{erase}section_end:{int(time.time())}:{section}\r{erase}\n",
        )
    return _heading(title), ""


def _on_one_line(name: str) -> str:
    return logs.harmless(name).replace("\n", " ")
