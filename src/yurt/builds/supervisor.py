"""Takes the requests of a build's steps to the scheduler, and its verdicts back."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from yurt.base.errors import YurtError
from yurt.base.units import counted, format_size
from yurt.builds.catcher import Catcher
from yurt.builds.channel import Channel, Shell
from yurt.builds.step import Step
from yurt.builds.tools.command import Command
from yurt.engines.base import Engine
from yurt.machine.ledger.admission import MachineAdmission
from yurt.machine.ledger.balancing import IDLE_SECONDS
from yurt.model.results import AttemptResult
from yurt.model.specs import Job, WorkerSpec
from yurt.model.states import Outcome, Status
from yurt.model.worker import Worker
from yurt.policy.jobs.retry import Action, Decision, Settings
from yurt.policy.sizing import steps
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import JobState, Observer
from yurt.sizing.step_learning import StepLearning
from yurt.store.runs import LiveRun
from yurt.store.store import Store

PIPE_IDLE_SECONDS = 1.0  # After which a step that reads a pipe is taken to wait for another step.
MOST_MEASURED = 200  # Inputs of one step.
_AUTO = WorkerSpec()
_KILLS = (Outcome.OOM, Outcome.EVICTED)


class Supervisor(Caller):
    may_store_late = True
    catcher: Catcher  # It is set before any step comes, and needs the channel.

    def __init__(
        self,
        store: Store,
        engine: Engine,
        run: LiveRun,
        learning: StepLearning,
        observer: Observer,
        folder: Path,
    ) -> None:
        self.scheduler = Scheduler(store, engine, run, learning, observer, self)
        assert isinstance(self.scheduler.admission, MachineAdmission)
        assert engine.capacity
        self.admission, self._capacity = self.scheduler.admission, engine.capacity
        self.steps: dict[str, Step] = {}  # Those that wait or run.
        self.most_at_once = self.largest_peak = 0
        self.channel = Channel(folder, self._take, self.scheduler.crash)
        self._learning, self._tiny_steps = learning, 0
        self._times_named = Counter[str]()
        self._most_room = 0
        # Steps that ran out alone while other programs held memory: the room then, and their peak.
        self._crowded_out: dict[JobState, tuple[int, int]] = {}
        self._cpu: dict[str, tuple[float | None, float]] = {}

    def is_tiny(self, command: Command) -> bool:
        """Whether managing it would cost a fair part of its time, and its memory is of no note."""
        if self._tiny_steps < steps.TINY_STEPS_MANAGED or self.scheduler.stopping:
            return False
        return self._learning.is_tiny(command.size_names, command.kind, _input_bytes(command))

    def give_up(self) -> None:
        """The build tool has ended, and nobody waits for the steps that are left."""
        self.scheduler.stop("the build ended before it", at_once=True)
        for step in self.steps.values():
            step.abandon()

    def _take(self, shell: Shell) -> None:
        request = self.catcher.request_of(shell)
        if not (command := request.command):
            self.channel.forget(shell)
            shell.reply(self.catcher.exec_command(shell, request.program, request.program))
            return
        step = Step(shell, request.program, command, self.catcher, self.channel.files)
        name = command.name
        self._times_named[name] += 1
        if (times := self._times_named[name]) > 1:
            name = f"{name} #{times}"
        self.steps[name] = step
        self.most_at_once = max(self.most_at_once, len(self.steps))
        family = self._learning.family_of(command.size_names)
        job = Job(name=name, family=family, command=(command.kind,), worker=_AUTO)
        input_bytes = _input_bytes(command)
        step.tokens = self._learning.tokens_of(job) if step.has_threads else None
        priority = steps.priority(self._learning.estimate(job, input_bytes), self._capacity)
        self.scheduler.soon(partial(self.scheduler.enter, job, priority, input_bytes))

    # Around each attempt

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        return replace(worker, launcher=self.steps[state.name])

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None:
        self._cpu.pop(state.name, None)
        self.largest_peak = max(self.largest_peak, record.peak_bytes or 0)
        self.steps[state.name].close_attempt()

    def judge(self, state: JobState, record: AttemptResult) -> Decision:
        step, settings, peak = self.steps[state.name], state.settings, record.peak_bytes or 0
        assert settings
        if record.outcome not in _KILLS:
            never_ran = record.outcome is Outcome.START_FAILED
            reason = f"could not start: {record.detail}" if never_ran else "not retried"
            return Decision(Action.FAIL, reason, settings, {})
        step.kills += 1
        if peak > settings.memory:
            self._learning.learn_killed(state.job, record, state.input_bytes)
            estimate = self._learning.estimate(state.job, state.input_bytes)
            state.priority = max(state.priority, steps.priority(estimate, self._capacity))
        room, whole = self.admission.reachable_memory(), state.limits.memory
        size = steps.size_after_kill(settings.memory, peak, step.kills, room, whole)
        if step.has_threads and step.tokens != 0 and size is None:
            step.tokens = steps.fewer_tokens(step.tokens, self._capacity)
            size = whole
        if size is None and not steps.is_worth_another_try(self._most_room, room):
            return Decision(Action.FAIL, self._never_fits(peak, room), settings, {})
        if obstacle := step.obstacle:
            reason = f"was ended for memory, and cannot run again: {obstacle}"
            return Decision(Action.FAIL, reason, settings, {})
        if size is None:
            self._crowded_out[state] = room, peak
            reason = "runs again once the build tool or other programs have freed memory"
        else:
            reason = "runs again " + ("alone" if size == whole else f"with {format_size(size)}")
        if step.tokens is not None:
            reason += f", on at most {counted(step.tokens + 1, 'thread')}"
        return Decision(Action.RETRY, reason, Settings(memory=size or whole, cpu=settings.cpu), {})

    def _never_fits(self, peak: int, room: int) -> str:
        capacity = self._capacity.memory
        return (
            f"needs more than {format_size(peak)}, even alone; the capacity is "
            f"{format_size(capacity)}, of which the build tool and other programs take "
            f"{format_size(max(0, capacity - max(room, peak)))}"
        )

    async def before_retry(self, state: JobState) -> None:
        self.steps[state.name].undo()

    def defers(self, state: JobState) -> bool:
        return state in self._crowded_out

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        """The build goes on at once if it can, and does not wait for the ending to be stored."""
        if record.outcome in (Outcome.OK, Outcome.EXIT):
            (step := self._remove(state)).finish(record.exit_code or 0)
            self._tiny_steps += steps.is_tiny(record.peak_bytes or 0, record.cpu_seconds or 0.0)
            if step.has_threads and record.outcome is Outcome.OK:
                self._learning.learn_tokens(state.job, step.tokens)

    def concluded(self, state: JobState) -> None:
        if state.name not in self.steps:
            return
        step = self._remove(state)
        if state.status is not Status.CANCELLED:
            step.fail(f"{state.name} {state.reason}", 1 if step.command.is_compiler else 137)
        elif said := step.cancel():
            message = f"{state.name} was interrupted; the end of what it had printed:\n{said}"
            self.scheduler.after_commit(partial(self.scheduler.observer.notice, message))

    def _remove(self, state: JobState) -> Step:
        step = self.steps.pop(state.name)
        self.channel.forget(step.shell)
        return step

    # From time to time

    def look_after_steps(self, now: float, *, is_tool_idle: bool) -> None:
        room = self.admission.reachable_memory()
        self._most_room = max(self._most_room, room)
        if not self.channel.files.folder.exists():
            raise YurtError(f"{self.channel.files.folder} was removed while the build ran")
        running = [(state, self.steps.get(state.name)) for state in self.scheduler.active()]
        for state, step in running:
            if step:
                step.check_alive()
                self._attend_if_idle(state, step, now)
        self._lend_tokens([step for _, step in running if step])
        for state, (room_then, peak) in list(self._crowded_out.items()):
            if state.status is not Status.PENDING:  # Its ending has yet to be stored.
                continue
            if steps.is_worth_another_try(room, room_then):
                self.scheduler.submit(state)
            elif is_tool_idle and not self.scheduler.active():
                reason = self._never_fits(peak, room_then)
                self.scheduler.soon(partial(self.scheduler.conclude, state, Status.FAILED, reason))
            else:
                continue
            del self._crowded_out[state]

    def _attend_if_idle(self, state: JobState, step: Step, now: float) -> None:
        """It may be waiting for another step, or for its caller's answer to what it has printed."""
        patience = PIPE_IDLE_SECONDS if step.input.is_open_ended else IDLE_SECONDS
        if self._idle_seconds(state, now) > patience:
            step.let_output_through()
            if self.admission.packer:
                self.admission.shrink(state.name)

    def _lend_tokens(self, running: list[Step]) -> None:
        takers = [(step.jobserver, step.tokens) for step in running if step.jobserver]
        spare = int(self.admission.free_resources().cpu) if takers else 0
        shares = steps.share_tokens(spare, [most for _, most in takers])
        for (jobserver, _), share in zip(takers, shares, strict=True):
            jobserver.lend(share)

    def _idle_seconds(self, state: JobState, now: float) -> float:
        used = state.running.cpu_seconds() if state.running else None
        before, since = self._cpu.setdefault(state.name, (used, now))
        if used != before:
            self._cpu[state.name] = used, now
        return now - since if used == before else 0.0


def _input_bytes(command: Command) -> int | None:
    total = 0
    for path in command.inputs[:MOST_MEASURED]:
        with suppress(OSError):
            total += os.stat(path).st_size
    return total or None
