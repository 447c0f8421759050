"""A run's progress as plain lines, for a pipe or a CI log."""

from yurt.base.units import counted
from yurt.cli import terminal
from yurt.cli.job_output import JobOutput, Mode
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult
from yurt.model.states import Status
from yurt.runs import wording
from yurt.scheduler.observer import Observer
from yurt.scheduler.state import JobState
from yurt.store.runs import LiveRun


class Lines(Observer):
    def __init__(self, output: JobOutput | None = None) -> None:
        self.run: int | None = None
        self.output = output or JobOutput(Mode.NONE)
        self._done = self._total = 0
        self._held_up: dict[str, tuple[Why, str]] = {}

    def line(self, text: str) -> None:
        (self.output.printer.line if self.output.printer else terminal.tell)(text)

    def make_way(self) -> None:
        """A job's output is about to be printed."""

    def tinted(self, text: str, status: Status) -> str:
        return text

    def close(self) -> None:
        self.output.close()

    def notice(self, message: str) -> None:
        self.line(f"yurt: {message}")

    def focus(self, job: str) -> None:
        self.output.main_job = job

    def jobs_added(self, count: int) -> None:
        self._total += count

    def run_began(self, run: LiveRun, total: int, done: int) -> None:
        self.run, self._done, self._total = run.id, done, total
        self.output.folder = run.logs or ""
        self.line(
            f"run {run.id}: {counted(total, 'job')}" + (f", {done} already done" if done else "")
        )

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None:
        again = f"attempt {attempt.number} " if attempt.number > 1 else ""
        self._about(state, f"{again}starting with {wording.size_of(attempt)}, {attempt.cpu:g} CPU")
        self.output.began(state, attempt)

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None:
        self._done += state.status not in (Status.PENDING, Status.RUNNING)
        ending = wording.ending(attempt)
        if state.is_allowed_failure:
            ending += "; that is allowed"
        line = self._line_about(state, self.tinted(ending, state.status))
        if self.output.has_something(state, attempt):
            self.make_way()
            self.output.ended(state, attempt, line)
        elif self.is_worth_a_line(state):
            self.line(line)
        self._name_leftovers(state, attempt)

    def ended_unrun(self, state: JobState) -> None:
        self._done += 1
        # The summary tells of those that are skipped or cancelled.
        if state.status in (Status.SUCCEEDED, Status.FAILED) and self.is_worth_a_line(state):
            self._about(state, self.tinted(str(state.reason or "ok"), state.status))

    def is_worth_a_line(self, state: JobState) -> bool:
        return True

    def _name_leftovers(self, state: JobState, attempt: AttemptResult) -> None:
        if attempt.left_behind:
            self.notice(f"{state.name}: {wording.leftovers(attempt.left_behind)}")

    def held_up(self, state: JobState, reason: Reason) -> None:
        # Once for each thing that it waits for, though the figures keep changing.
        if self._held_up.get(state.name) != (reason.kind, reason.subject):
            self._held_up[state.name] = reason.kind, reason.subject
            self._about(state, reason.text)

    def _about(self, state: JobState, text: str) -> None:
        self.line(self._line_about(state, text))

    def _line_about(self, state: JobState, text: str) -> str:
        return f"[{self._done}/{self._total}] {state.name}: {text}"
