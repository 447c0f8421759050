"""A run's progress as plain lines, for a pipe or a CI log."""

from yurt.cli import terminal, wording
from yurt.scheduler.state import JobState, Observer
from yurt.spec.states import Status
from yurt.spec.units import counted
from yurt.store.results import AttemptResult


class Lines(Observer):
    def __init__(self) -> None:
        self.run: int | None = None
        self._done = self._total = 0
        self._held_up: dict[str, str] = {}

    def line(self, text: str) -> None:
        terminal.tell(text)

    def tinted(self, text: str, status: Status) -> str:
        return text

    def close(self) -> None: ...

    def notice(self, message: str) -> None:
        self.line(f"yurt: {message}")

    def run_began(self, run: int, total: int, done: int) -> None:
        self.run, self._done, self._total = run, done, total
        self.line(
            f"run {run}: {counted(total, 'job')}" + (f", {done} already done" if done else "")
        )

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None:
        again = f"attempt {attempt.number} " if attempt.number > 1 else ""
        self._about(state, f"{again}starting with {wording.size_of(attempt)}, {attempt.cpu:g} CPU")

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None:
        self._done += state.status not in (Status.PENDING, Status.RUNNING)
        self._about(state, self.tinted(wording.ending(attempt), state.status))
        self._name_leftovers(state, attempt)

    def _name_leftovers(self, state: JobState, attempt: AttemptResult) -> None:
        if attempt.left_behind:
            self.notice(f"{state.name}: {wording.leftovers(attempt.left_behind)}")

    def held_up(self, state: JobState) -> None:
        # Once for each kind of reason, though its figures keep changing.
        kind = (state.reason or "").partition(";")[0]
        if self._held_up.get(state.name) != kind:
            self._held_up[state.name] = kind
            self._about(state, state.reason or "")

    def _about(self, state: JobState, text: str) -> None:
        self.line(f"[{self._done}/{self._total}] {state.name}: {text}")
