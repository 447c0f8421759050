"""The streams of `yurt exec`, when an attempt may be followed by another."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from yurt.capacity.pipelines import one_way_descriptors
from yurt.engines.base import Say, Worker
from yurt.errors import YurtError
from yurt.runs import outlets, replay
from yurt.scheduler.caller import Caller
from yurt.scheduler.state import JobState
from yurt.store.results import AttemptResult


class Streams(Caller):
    """Lets each attempt start as the first one did."""

    def __init__(self, scratch: Path, say: Say, *, holds_output: bool) -> None:
        def outlet(target: int, stream: object) -> outlets.Outlet:
            if stream is None:  # It is closed.
                return outlets.Outlet(target)
            return outlets.Held(target, scratch) if holds_output else outlets.outlet_for(target)

        self._say = say
        self._inputs = {0: replay.replayable(0, scratch) if sys.stdin else replay.Input(0)}
        others = [each for each in one_way_descriptors() if each.number > 2]
        for each in (each for each in others if not each.writes):
            self._inputs[each.number] = replay.replayable(each.number, scratch)
        self._other_outputs = [each for each in others if each.writes]
        self._outlets = [outlet(1, sys.stdout)]
        # One outlet for both keeps their order, as with `2>&1`.
        if not (sys.stdout and sys.stderr and os.path.sameopenfile(1, 2)):
            self._outlets.append(outlet(2, sys.stderr))
        self._holds_output = holds_output
        self._is_whole = True

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        outputs = [each.open() for each in self._outlets]
        inputs = {number: each.open() for number, each in self._inputs.items()}
        return replace(worker, streams=(inputs.pop(0), outputs[0], outputs[-1]), descriptors=inputs)

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None:
        for each in self._inputs.values():
            each.close()
        await self._await_all([each.close for each in self._outlets])

    def output_of(self, record: AttemptResult) -> str:
        return b"\n".join(each.tail() for each in self._outlets).decode(errors="replace")

    def retry_obstacle(self) -> str | None:
        has_failed = any(each.error for each in self._outlets) or not self._is_whole
        obstacle = next(filter(None, (each.obstacle for each in self._inputs.values())), None)
        return "its output could not be written" if has_failed else obstacle

    async def before_retry(self, state: JobState) -> None:
        stdout, *stderr = self._outlets
        if not stdout.undo():
            self._say(
                f"{state.name}: what attempt {state.attempts} wrote to stdout cannot be taken "
                "back, so the output may repeat; --hold-output keeps it until the last attempt"
            )
        for each in self._other_outputs:
            is_named = any(f"/fd/{each.number}" in word for word in state.job.command)
            if is_named or os.fstat(each.number).st_size != each.facts.st_size:
                self._say(
                    f"{state.name}: what attempt {state.attempts} wrote to descriptor "
                    f"{each.number} cannot be taken back, so that output may repeat"
                )
        if stderr and self._holds_output:
            stderr[0].undo()
        if os.isatty(0):
            self._say(f"{state.name}: anything that was typed to it must be typed again")

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        for each in self._inputs.values():
            each.release()
        if self._is_whole:
            await self._await_all([each.commit for each in self._outlets])

    def raise_if_cut_short(self) -> None:
        """A command that wrote to yurt never heard that its output did not arrive."""
        for error in filter(None, (each.error for each in self._outlets)):
            if isinstance(error, BrokenPipeError):
                raise error
            raise YurtError(f"cannot write the output: {error.strerror}")
        if not self._is_whole:
            raise KeyboardInterrupt

    async def _await_all(self, steps: list[Callable[[], None]]) -> None:
        """In a daemon thread, since a reader that has stalled must not keep yurt from ending."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def take_steps() -> None:
            for step in steps:
                step()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

        self._is_whole = False
        threading.Thread(target=take_steps, daemon=True).start()
        try:
            await done.wait()
        except asyncio.CancelledError:  # What the command wrote as it was interrupted counts too.
            await asyncio.wait([asyncio.create_task(done.wait())], timeout=1)
        self._is_whole = done.is_set()
