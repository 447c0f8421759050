"""Takes the requests of a build's steps to the scheduler, and its verdicts back."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import YurtError
from yurt.builds.adoption import HeavyProgram
from yurt.builds.catcher import Catcher
from yurt.builds.channel import Channel, Shell
from yurt.builds.step import Step
from yurt.builds.tools.command import Command
from yurt.engines.base import Engine
from yurt.machine.admission import MachineAdmission
from yurt.machine.protocols import Machine
from yurt.model.jobs import Job
from yurt.model.reasons import causes, verdicts
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult
from yurt.model.rules import NEVER_RETRY
from yurt.model.specs import WorkerSpec
from yurt.model.states import Outcome, Status
from yurt.model.worker import Adopted, BuildStep, Ending, Worker
from yurt.policy.capacity.growth import IDLE_SECONDS
from yurt.policy.jobs.decision import Action, Decision, Settings
from yurt.policy.jobs.lifecycle import Concluded
from yurt.policy.sizing import steps
from yurt.policy.sizing.steps import Rerun
from yurt.policy.sizing.values import Measurement, SizeKey
from yurt.scheduler.caller import AttemptIO, Caller
from yurt.scheduler.gates import Answer, Gate, Hold, TellWait
from yurt.scheduler.judging import give_up
from yurt.scheduler.observer import Observer
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import Attempt, JobState
from yurt.sizing.step_sizer import StepSizer
from yurt.store.runs import LiveRun
from yurt.store.store import Store

PIPE_IDLE_SECONDS = 1.0  # A step that reads a pipe, and is idle this long, waits for another.
BURST_SECONDS = 0.05  # While steps arrive this fast, one that fits whole may be about to come.
MOST_MEASURED = 200  # How many of a step's inputs count towards their size.
_AUTO = WorkerSpec()
_ADOPTED = WorkerSpec(cpu=0.0, retry=(NEVER_RETRY,))


class Supervisor(AttemptIO):
    catcher: Catcher  # Set later, since it needs the channel, but before any step comes.

    def __init__(
        self,
        store: Store,
        engine: Engine,
        machine: Machine,
        run: LiveRun,
        sizer: StepSizer,
        observer: Observer,
        folder: Path,
    ) -> None:
        self.steps: dict[str, Step] = {}  # The steps that wait or run.
        self._programs: dict[str, HeavyProgram] = {}
        self.most_at_once = self.largest_peak = 0
        self.has_lost_a_step = False  # One was killed for memory, and never finished.
        #: Called when the build is stopped, before any step is.
        self.on_stop: Callable[[], None] = lambda: None
        self._admission = MachineAdmission.of_run(store, machine, run)
        self._admission.is_compiler = lambda name: self.steps[name].is_self_contained
        self.governor, self._capacity = self._admission.governor, machine.capacity
        self._machine = machine
        self._sizer, self._say, self._tiny_steps = sizer, observer.notice, 0
        self._times_named = Counter[str]()
        self._most_room, self._submitted_at = 0, 0.0
        self._crowded_out = _CrowdedOut()
        self._cpu: dict[str, tuple[float | None, float]] = {}
        caller = Caller(
            judge=self._judge,
            io=self,
            gates=[self._crowded_out],
            on_end=self._ended,
            on_stop=lambda: self.on_stop(),
            is_throttled=False,
            may_store_late=True,
        )
        self.scheduler = Scheduler(store, engine, run, sizer, self._admission, observer, caller)
        self.channel = Channel(folder, self._take, self.scheduler.crash)

    def is_tiny(self, command: Command) -> bool:
        """Whether managing the step would cost much of its time, and it needs little memory."""
        return self._trusts_tiny_sizes() and self._sizer.is_tiny(_size_key(command))

    def is_guessed_tiny(self, command: Command) -> bool:
        """Like `is_tiny`, but only from what is in memory, so that any thread may ask."""
        return self._trusts_tiny_sizes() and self._sizer.is_guessed_tiny(_size_key(command))

    def _trusts_tiny_sizes(self) -> bool:
        return self._tiny_steps >= steps.TINY_STEPS_MANAGED and not self.scheduler.is_stopping

    def free_memory(self) -> int:
        return self.governor.free_resources().memory

    def start_compilers_early(self) -> None:
        """Call only where processes can be held. It fills memory, so it takes a kernel limit."""
        if self._machine.limits_together(_AUTO):
            self._admission.start_early(self._may_start_early)

    def _may_start_early(self, name: str) -> bool:
        is_burst = asyncio.get_running_loop().time() - self._submitted_at < BURST_SECONDS
        return not is_burst and self.steps[name].kills < steps.KILLS_AT_ONE_SIZE

    def abandon(self) -> None:
        """The build tool has ended, and nobody waits for the steps that are left."""
        self.scheduler.stop(causes.BUILD_ENDED, at_once=True)
        for step in self.steps.values():
            step.abandon()

    def _take(self, shell: Shell) -> None:
        request = self.catcher.request_of(shell)
        if not (command := request.command):
            self.channel.forget(shell)
            shell.reply(self.catcher.exec_command(shell, request.program, request.program))
            return
        self.submit(Step(shell, request.program, command, self.catcher, self.channel.files))

    def submit(self, step: Step) -> None:
        name, key = self._numbered(step.command.name), _size_key(step.command)
        self.steps[name], self._submitted_at = step, asyncio.get_running_loop().time()
        self.most_at_once = max(self.most_at_once, len(self.steps))
        step.tokens = self._sizer.tokens(key) if step.has_threads else None
        job = Job(name=name, family=name, command=(), worker=_AUTO)
        self.scheduler.submit_new(job, priority=self._sizer.priority(key), key=key)

    def adopt(self, program: HeavyProgram) -> None:
        name = self._numbered(program.name)
        self._programs[name] = program
        job = Job(name=name, family=name, command=(), worker=_ADOPTED)
        self.scheduler.submit_new(job, key=program.key, is_adopted=True)

    def _numbered(self, name: str) -> str:
        self._times_named[name] += 1
        return f"{name} #{times}" if (times := self._times_named[name]) > 1 else name

    # Around each attempt

    async def open(self, attempt: Attempt, worker: Worker) -> Worker:
        if (program := self._programs.get(attempt.job.name)) and (terms := worker.growth):
            is_guess = not self._sizer.knows(program.key)
            terms = replace(terms, is_adopted=True, is_guess=is_guess, since=program.since)
            return replace(worker, role=Adopted(program.pids), growth=terms)
        step, terms = self.steps[attempt.job.name], worker.growth
        if terms and step.is_self_contained:  # On a guess, it asks for its memory as it grows.
            key = self.scheduler.jobs[attempt.job.name].sizes.key
            terms = replace(terms, is_guess=not self._sizer.has_measured(key))
        return replace(worker, role=BuildStep(step), growth=terms)

    async def close(self, attempt: Attempt, ending: Ending) -> Ending:
        self._cpu.pop(attempt.job.name, None)
        self.largest_peak = max(self.largest_peak, ending.peak_bytes or 0)
        if ending.outcome is Outcome.CANCELLED and (
            program := self._programs.get(attempt.job.name)
        ):
            self._sizer.after_interruption(program.key, ending.peak_bytes or 0)
        if step := self.steps.get(attempt.job.name):
            step.close_attempt()
            if ending.cpu_seconds is None and ending.outcome is Outcome.OK:
                ending.cpu_seconds = step.cpu_seconds
        return ending

    def _judge(self, state: JobState, record: AttemptResult, output: str) -> Decision:
        if state.is_adopted:
            return self._judge_program(state, record)
        step, key, measured = self.steps[state.name], state.sizes.key, Measurement.of(record)
        if record.outcome is Outcome.START_FAILED:
            return give_up(state, verdicts.step_never_started(record.detail))
        if not measured.was_killed:
            return give_up(state, verdicts.NOT_RETRIED)
        step.kills += 1
        self._sizer.after_shortage(key, measured)
        room, peak = self.governor.reachable_memory(), record.peak_bytes or 0
        after = steps.after_kill(
            measured,
            kills=step.kills,
            tokens=step.tokens,
            has_threads=step.has_threads,
            room=room,
            most_room=self._most_room,
            largest=state.sizes.limits.memory,
            capacity=self._capacity,
        )
        step.tokens, capacity = after.tokens, self._capacity.memory
        never_fits = verdicts.step_never_fits(peak, capacity, max(0, capacity - max(room, peak)))
        if after.rerun is Rerun.NEVER:
            return give_up(state, never_fits)
        if step.obstacle:
            return give_up(state, verdicts.step_cannot_repeat(step.obstacle))
        if after.rerun is Rerun.WHEN_FREED:
            self._crowded_out.add(state.name, room, never_fits)
            reason = verdicts.STEP_AWAITS_MEMORY
        else:
            reason = verdicts.step_runs_again(after.memory, is_alone=after.rerun is Rerun.ALONE)
        if step.tokens is not None:
            reason = verdicts.on_threads(step.tokens + 1, reason)
        settings = Settings(memory=after.memory, cpu=record.cpu)
        return Decision(Action.RETRY, reason, settings, {}, priority=self._sizer.priority(key))

    def _judge_program(self, state: JobState, record: AttemptResult) -> Decision:
        """Only yurt's own kill fails a program, whose status its parent alone knows."""
        self._sizer.after_shortage(state.sizes.key, replace(Measurement.of(record), memory=0))
        reason = verdicts.program_killed(record.peak_bytes or 0, self._capacity.memory)
        return give_up(state, reason)

    async def undo(self, attempt: Attempt) -> None:
        self.steps[attempt.job.name].undo()

    async def commit(self, attempt: Attempt) -> None:
        """The build goes on at once if it can, and does not wait for the ending to be stored."""
        name, record = attempt.job.name, attempt.record
        if name not in self.steps or record.outcome not in (Outcome.OK, Outcome.EXIT):
            return
        step = self._remove(name)
        step.finish(record.exit_code or 0)
        self._tiny_steps += steps.is_tiny(record.peak_bytes or 0, record.cpu_seconds or 0.0)
        if step.has_threads and record.outcome is Outcome.OK:
            self._sizer.record_tokens(self.scheduler.jobs[name].sizes.key, step.tokens)

    def _ended(self, state: JobState) -> None:
        if self._programs.pop(state.name, None):
            self.has_lost_a_step |= state.status is Status.FAILED
        if state.name not in self.steps:
            return
        step = self._remove(state.name)
        if state.status is not Status.CANCELLED:
            self.has_lost_a_step |= step.kills > 0
            step.fail(f"{state.name} {state.reason}", 1 if step.command.is_compiler else 137)
        elif said := step.cancel():
            message = f"{state.name} was interrupted; the end of what it had printed:\n{said}"
            # Later, since a stalled terminal must not keep the store locked.
            asyncio.get_running_loop().call_soon(self._say, message)

    def _remove(self, name: str) -> Step:
        step = self.steps.pop(name)
        self.channel.forget(step.shell)
        return step

    # From time to time

    def look_after_steps(self, now: float, *, is_tool_idle: bool) -> None:
        room = self.governor.reachable_memory()
        self._most_room = max(self._most_room, room)
        if not self.channel.files.folder.exists():
            raise YurtError(f"{self.channel.files.folder} was removed while the build ran")
        active = [state for state in self.scheduler.active if state.name in self.steps]
        for state in active:
            self.steps[state.name].check_alive()
            self._attend_if_idle(state, self.steps[state.name], now)
        held = sum(bool(state.reason and state.reason.kind is Why.MEMORY) for state in active)
        self._lend_tokens([self.steps[state.name] for state in active], held)
        self._crowded_out.review(room, is_hopeless=is_tool_idle and not active)

    def _attend_if_idle(self, state: JobState, step: Step, now: float) -> None:
        """A step may be waiting for another, or for its caller's answer to what it has printed."""
        patience = PIPE_IDLE_SECONDS if step.input.is_open_ended else IDLE_SECONDS
        if state.reason and state.reason.kind is Why.MEMORY:
            self._cpu.pop(state.name, None)
        elif self._idle_seconds(state, now) > patience:
            step.output.let_through()
            if self._admission.has_waiting:
                self.governor.shrink(state.name)

    def _lend_tokens(self, running: list[Step], held: int) -> None:
        """The cores of the `held` steps are idle too."""
        takers = [(step.jobserver, step.tokens) for step in running if step.jobserver]
        spare = int(self.governor.free_resources().cpu) + held if takers else 0
        shares = steps.share_tokens(spare, [most for _, most in takers])
        for (jobserver, _), share in zip(takers, shares, strict=True):
            jobserver.lend(share)

    def _idle_seconds(self, state: JobState, now: float) -> float:
        processes = state.running.processes if state.running else None
        used = processes.cpu_seconds() if processes else None
        before, since = self._cpu.setdefault(state.name, (used, now))
        if used != before:
            self._cpu[state.name] = used, now
        return now - since if used == before else 0.0


def _size_key(command: Command) -> SizeKey:
    total = 0
    for path in command.inputs[:MOST_MEASURED]:
        with suppress(OSError):
            total += os.stat(path).st_size
    name, *aliases = command.size_names
    return SizeKey(
        name=name, aliases=tuple(aliases), family=command.kind, input_bytes=total or None
    )


class _Crowded(Struct):
    room: int  # The memory that there was when it ran out.
    verdict: Reason  # Why it fails, if no more room comes.
    answer: asyncio.Future[Answer]


class _CrowdedOut(Gate):
    """Holds the retry of a step that ran out of memory alone, until other programs free some."""

    def __init__(self) -> None:
        self._steps: dict[str, _Crowded] = {}

    def add(self, name: str, room: int, verdict: Reason) -> None:
        self._steps[name] = _Crowded(room, verdict, asyncio.get_running_loop().create_future())

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        step = self._steps.get(job.name)
        return Hold(verdicts.STEP_AWAITS_MEMORY, step.answer) if step else None

    def leave(self, job: Job) -> None:
        self._steps.pop(job.name, None)

    def review(self, room: int, *, is_hopeless: bool) -> None:
        """`is_hopeless` says that nothing runs which could still free memory."""
        for name, step in list(self._steps.items()):
            if steps.is_worth_another_try(room, step.room):
                self._steps.pop(name).answer.set_result(None)
            elif is_hopeless:
                self._steps.pop(name).answer.set_result(Concluded(Status.FAILED, step.verdict))
