"""Looks around between the scheduler's steps: at other yurts, the clock, and the memory in use."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from yurt.base.errors import Say
from yurt.base.ticks import call_within
from yurt.engines.base import Engine
from yurt.machine.governor import CALM_SECONDS
from yurt.scheduler.loop import StepLoop
from yurt.scheduler.usage import UsageRecorder
from yurt.scheduler.waiting_room import WaitingRoom
from yurt.store import owners
from yurt.store.runs import LiveRun, Steering
from yurt.store.store import Store

FIRST_TICK = 0.025
BUSY_TICK = 0.1  # After a step, since the next tick stores what that step has put off.
EXPLAIN_EVERY = 0.5
STORE_USAGE_EVERY = 3.0


class Monitor:
    def __init__(
        self,
        store: Store,
        engine: Engine,
        run: LiveRun,
        steps: StepLoop,
        room: WaitingRoom,
        say: Say,
        cancel: Callable[[], None],
        cancel_jobs: Callable[[Collection[str]], None],
    ) -> None:
        self._store, self._run, self._steps, self._room = store, run, steps, room
        clock = steps.clock
        self._clock, self._say, self._cancel = clock, say, cancel
        self._loop = asyncio.get_running_loop()
        self._usage = UsageRecorder(engine, clock.now())
        self._usage_stored_at = self._explained_at = clock.now()
        self._cancel_jobs, self._heeded = cancel_jobs, Steering()
        self._timer: asyncio.TimerHandle | None = None
        self._pause = FIRST_TICK

    @contextmanager
    def ticking(self, on_tick: Callable[[], None], is_busy: Callable[[], bool]) -> Iterator[None]:
        self._on_tick, self._is_busy = on_tick, is_busy
        bell = owners.listen(self._store.owners / self._run.owner)
        self._loop.add_reader(bell, self._answer, bell)
        self._room.admission.attend(self._steps.wake)
        self._heed_steering()
        self._tick_in(FIRST_TICK)
        try:
            yield
        finally:
            assert self._timer
            self._timer.cancel()
            self._loop.remove_reader(bell)
            os.close(bell)

    def after_step(self) -> None:
        if self._pause > BUSY_TICK and self._is_busy():
            was_idle = self._pause > CALM_SECONDS
            self._tick_in(FIRST_TICK if was_idle else BUSY_TICK)

    def store_usage(self) -> None:
        if trace := self._usage.trace():
            self._store.runs.put_usage(self._run.id, trace)

    def _answer(self, bell: int) -> None:
        """Another process has freed room, or asks something of the run."""
        os.read(bell, 4096)
        self._steps.wake()
        try:
            self._heed_steering()
        except Exception as error:
            self._steps.crash(error)

    def _tick_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._pause = seconds
        if BUSY_TICK < seconds <= CALM_SECONDS:
            self._timer = call_within(self._loop, seconds, self._tick)
        else:  # Yurts that hold or wait together must not all come for the store at one moment.
            self._timer = self._loop.call_later(seconds, self._tick)

    def _tick(self) -> None:
        try:
            self._look_around()
            self._on_tick()
        except Exception as error:
            self._steps.crash(error)
            return
        seconds = self._room.admission.poll_seconds
        if self._is_busy():
            seconds = min(seconds, CALM_SECONDS)
        elif not self._room.explained:
            seconds = min(seconds, EXPLAIN_EVERY)
        self._tick_in(seconds)

    def _heed_steering(self) -> None:
        if (asked := self._store.runs.steering(self._run.id)) == (before := self._heeded):
            return
        self._heeded = asked
        if asked.priority != before.priority:
            self._room.admission.set_priority(asked.priority)
            self._steps.wake()
        if asked.cancelled_jobs != before.cancelled_jobs:
            self._cancel_jobs(asked.jobs_to_cancel)
        for _ in range(before.cancellations, asked.cancellations):
            self._cancel()

    def _look_around(self) -> None:
        self._heed_steering()
        if jump := self._clock.jump():
            self._say(f"{jump}; timeouts, waits and durations are not affected")
        now = self._clock.now()
        if self._usage.is_due(now):
            self._sample_usage(now)
        if self._room.poll() or self._steps.has_actions:
            self._steps.wake()
        if now - self._explained_at >= EXPLAIN_EVERY:
            self._explained_at = now
            self._room.explain()

    def _sample_usage(self, now: float) -> None:
        active = self._room.active.values()
        self._usage.sample(now, active, self._room.admission)
        if active and now - self._usage_stored_at >= STORE_USAGE_EVERY:
            self._usage_stored_at = now
            self._steps.post(self.store_usage)
