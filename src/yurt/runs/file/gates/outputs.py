"""Keeps two runs from writing the same declared outputs at once.

A run in the foreground holds a job's outputs until the job ends. A detached one takes those of all
its jobs together, and keeps them to its end, so that the next one changes nothing under it.
"""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from yurt.files.globs import alternatives, fixed_part, may_overlap
from yurt.model.jobs import Job
from yurt.model.reasons import waits
from yurt.scheduler.gates import Answer, Gate, Hold, TellWait, Waited
from yurt.store import owners
from yurt.store.database import Locked
from yurt.store.held_outputs import HeldOutput
from yurt.store.runs import LiveRun
from yurt.store.store import Store

POLL_SECONDS = 0.1
REST = 20  # In multiples of the time that all the waiting jobs take to look.


class OwnOutputs(Gate):
    def __init__(self, store: Store, run: LiveRun, jobs: Iterable[Job]) -> None:
        self._store, self._held = store, store.held_outputs(run.id)
        self._root = os.path.realpath(run.workspace)
        self._is_detached = store.queue.ticket(run.id) is not None
        self._holding: dict[str, Job] = {}
        self._wanted: dict[str, Job] = {}  # By a detached run, before any more jobs start.
        self._active: set[str] = set()
        self._waiting = 0
        self.expect(jobs)

    def expect(self, jobs: Iterable[Job]) -> None:
        if self._is_detached:
            self._wanted |= {job.name: job for job in jobs if job.outputs}

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        if job.name in self._active or not (rival := self._try_to_hold(job)):
            return None
        # A run that waits keeps only what running jobs write, or two could wait for each other.
        for name in self._holding.keys() - self._active:
            self._wanted[name] = self._holding.pop(name)
            self._held.release(name)
        tell(reason := waits.outputs_held(self._shown(rival), rival.job, rival.run))
        return Hold(reason, self._wait(job, rival))

    def release(self, job: Job) -> None:
        """Call it in the transaction that stores the job's end."""
        self._active.discard(job.name)
        if (self._waiting or not self._is_detached) and job.name in self._holding:
            del self._holding[job.name]
            self._held.release(job.name)
            self.expect([job])

    async def _wait(self, job: Job, first: HeldOutput) -> Answer:
        self._waiting, pause = self._waiting + 1, POLL_SECONDS
        try:
            while True:
                await asyncio.sleep(pause)
                began = time.thread_time()
                with suppress(Locked):
                    if not self._rival_of(job):
                        with self._store.transaction(patience=0):
                            if not self._try_to_hold(job):
                                return Waited(waits.turn_for_outputs(self._shown(first), first.run))
                pause = max(POLL_SECONDS, REST * self._waiting * (time.thread_time() - began))
        finally:
            self._waiting -= 1

    def _try_to_hold(self, job: Job) -> HeldOutput | None:
        """Gives what is in the way, if anything is. Call inside a transaction."""
        if rival := self._rival_of(job):
            return rival
        for each in (job, *self._wanted.values()) if job.outputs else self._wanted.values():
            self._held.hold(each.name, self._places_of(each))
            self._holding[each.name] = each
        self._wanted.clear()
        if job.outputs:
            self._active.add(job.name)
        return None

    def _rival_of(self, job: Job) -> HeldOutput | None:
        if not ((job.outputs or self._wanted) and self._held.do_others_hold_any()):
            return None
        for each in chain([job], self._wanted.values()):
            for top, pattern in self._places_of(each):
                for held in self._held.near(top):
                    is_alive = owners.is_alive(self._store.owners / held.owner)
                    if is_alive and may_overlap(pattern, held.pattern):
                        return held
        return None

    def _places_of(self, job: Job) -> list[tuple[str, str]]:
        patterns = (text for output in job.outputs for text in alternatives(output))
        return [
            (os.path.normpath(f"{self._root}/{fixed_part(text)}"), f"{self._root}/{text}")
            for text in patterns
        ]

    def _shown(self, held: HeldOutput) -> str:
        return held.pattern.removeprefix(f"{self._root}/")
