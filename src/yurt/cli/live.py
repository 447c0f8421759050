"""A run's progress on a terminal: what runs, and its memory against its limit."""

import sys
from typing import TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from yurt.base.units import format_duration, format_size
from yurt.cli import terminal
from yurt.cli.progress import Lines, Mode
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult
from yurt.model.states import Status
from yurt.runs import wording
from yurt.scheduler.observer import Progress
from yurt.scheduler.state import JobState

MOST_WAITING = 3
MOST_LISTED = 50  # In a larger run, a job that simply succeeds leaves no line behind.


class _Screen:
    """stderr, which takes everything in silence once the terminal has gone."""

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            terminal.silence(sys.stderr)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(sys.stderr, name)


class LiveView(Lines):
    def __init__(self, mode: Mode) -> None:
        super().__init__(mode)
        self._console = Console(file=cast(TextIO, _Screen()), highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def line(self, text: str) -> None:
        if self._is_printing():
            super().line(text)
        else:
            self._console.print(Text.from_ansi(text), soft_wrap=True)

    def _is_printing(self) -> bool:
        return bool(self.output.printer and self.output.printer.is_busy)

    def make_way(self) -> None:
        self._live.stop()

    def tinted(self, text: str, status: Status) -> str:
        return terminal.tinted(text, status)

    def close(self) -> None:
        self._live.stop()
        super().close()

    def pausing(self) -> None:
        self._live.stop()

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None:
        if self.output.streams(state):
            self.make_way()
            self.output.began(state, attempt)

    def held_up(self, state: JobState, reason: Reason) -> None:
        if self._is_printing():
            super().held_up(state, reason)

    def is_worth_a_line(self, state: JobState) -> bool:
        return state.status is not Status.SUCCEEDED or self._total <= MOST_LISTED

    def progress(self, progress: Progress) -> None:
        if self._is_printing():
            return
        running = Table.grid(padding=(0, 2))
        starting = [state for state in progress.active if not state.running]
        started = [state for state in progress.active if state.running]
        for state in started[: max(1, self._console.height - MOST_WAITING - 3)]:
            running.add_row(*_cells(state))
        waiting = [
            Text(f"  {state.name}  {state.reason or 'starting'}", style="dim", no_wrap=True)
            for state in [*starting, *progress.waiting][:MOST_WAITING]
        ]
        held = sum(map(_is_held, started))
        counts = f"{len(started) - held} running" + (f", {held} held" if held else "")
        headline = Text(f"{progress.done} of {progress.total} done, {counts}", style="bold")
        self._live.start()
        self._live.update(Group(headline, running, *waiting), refresh=True)


def _is_held(state: JobState) -> bool:
    return bool(state.reason and state.reason.kind is Why.MEMORY)


def _cells(state: JobState) -> tuple[Text, ProgressBar, Text, Text]:
    assert state.attempt
    assert state.running
    record = state.attempt.record
    used, size = state.running.usage(), record.memory_bytes
    colour = "red" if used and used > 0.9 * size and size == record.limit_bytes else "green"
    usage = "?" if used is None else format_size(used)
    notes = Text(format_duration(round(state.running.elapsed)), style="dim", no_wrap=True)
    if _is_held(state):
        colour = "yellow"
        notes.append(", ").append("held for memory", style="not dim yellow")
    if record.number > 1:
        notes.append(f", attempt {record.number}")
    if record.growth:
        notes.append(f", grew from {format_size(record.growth[0].from_bytes)}")
    return (
        Text(f"  {state.name}", no_wrap=True),
        ProgressBar(
            total=size,
            completed=used or 0,
            width=16,
            complete_style=colour,
            finished_style="yellow",
        ),
        Text(f"{usage} of {wording.size_of(record)}", no_wrap=True),
        notes,
    )
