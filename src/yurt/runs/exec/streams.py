"""The streams of `yurt exec`, when an attempt may be followed by another."""

import asyncio
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.machine.ledger.pipelines import Descriptor, one_way_descriptors
from yurt.model.results import AttemptResult
from yurt.model.worker import Worker
from yurt.runs.exec import outlets, replay
from yurt.scheduler.caller import Caller
from yurt.scheduler.state import JobState

SAY_HELD_AFTER_SECONDS = 3.0


class Holding(Enum):
    """Which output waits until it is known to be the last attempt's."""

    NOTHING = auto()
    RESULTS = auto()  # What goes to a pipe, a socket or a shared file, other than stderr.
    EVERYTHING = auto()


class Streams(Caller):
    """Lets each attempt start as the first one did."""

    def __init__(self, scratch: Path, say: Say, holding: Holding) -> None:
        self._scratch, self._say, self._holding = scratch, say, holding
        self._inputs = {0: replay.replayable(0, scratch) if sys.stdin else replay.Input(0)}
        self._outlets: dict[int, outlets.Outlet] = {}
        self._aliases: dict[int, int] = {}  # Descriptors that lead where an earlier one does.
        self._other_files: list[Descriptor] = []
        self._named_pipe: str | None = None
        self._is_whole = True
        self._notice: asyncio.Task[None] | None = None
        others = [each for each in one_way_descriptors() if each.number > 2]
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream and not self._is_alias(number):
                self._outlets[number] = self._standard_outlet(number)
        for each in others:
            if not each.writes:
                self._inputs[each.number] = replay.replayable(each.number, scratch)
        self._other_outputs = [each for each in others if each.writes]

    def _is_alias(self, number: int) -> bool:
        """One outlet for both keeps their order, as with `2>&1`."""
        same = (each for each in self._outlets if os.path.sameopenfile(each, number))
        if first := next(same, None):
            self._aliases[number] = first
        return first is not None

    def _standard_outlet(self, number: int) -> outlets.Outlet:
        if self._holding is Holding.EVERYTHING:
            return outlets.Held(number, self._scratch)
        is_live = number == 2 or self._holding is Holding.NOTHING
        is_socket = stat.S_ISSOCK(os.fstat(number).st_mode)
        if is_socket and not is_live and sys.stdin and os.path.sameopenfile(0, number):
            return outlets.Unrepeatable(number)  # The other end may wait for each answer.
        return outlets.outlet_for(number, self._scratch, is_live=is_live)

    def _watch_other_outputs(self, command: tuple[str, ...]) -> None:
        """Only one that the command line names, as `>(...)` does, is known to be for results.

        Another pipe may carry a signal that cannot wait, and a file may be a lock.
        """
        for each in self._other_outputs:
            number, mode = each.number, each.facts.st_mode
            if stat.S_ISCHR(mode) or self._is_alias(number):
                continue
            if stat.S_ISREG(mode):
                self._other_files.append(each)
            elif self._holding is Holding.NOTHING:
                self._outlets[number] = outlets.Relay(number)
            elif any(f"/fd/{number}" in word for word in command):
                self._outlets[number] = outlets.Held(number, self._scratch)
            else:
                self._outlets[number] = outlets.Unrepeatable(number)
        self._other_outputs = []

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        self._watch_other_outputs(state.job.command)
        # Only on a terminal, since a script may take what comes on stderr for data or a failure.
        if not self._notice and self._holding is Holding.RESULTS and os.isatty(2):
            self._notice = asyncio.create_task(self._say_when_held(state.name))
        self._named_pipe = next(filter(_is_named_pipe, state.job.command), None)
        given = {number: each.open() for number, each in (self._inputs | self._outlets).items()}
        given |= {number: given[first] for number, first in self._aliases.items()}
        streams = given.pop(0), given.pop(1, 1), given.pop(2, 2)
        return replace(worker, streams=streams, descriptors=given)

    async def _say_when_held(self, name: str) -> None:
        was_holding = False
        while True:
            await asyncio.sleep(SAY_HELD_AFTER_SECONDS)
            is_holding = any(each.is_holding for each in self._outlets.values())
            if was_holding and is_holding:
                break
            was_holding = is_holding
        self._say(
            f"{name}: its output is held until it ends, in case of a retry; "
            "--live-output shows it at once"
        )

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None:
        for each in self._inputs.values():
            each.close()
        await self._await_all([each.close for each in self._outlets.values()])

    def output_of(self, record: AttemptResult) -> str:
        tails = (each.tail() for number, each in self._outlets.items() if number <= 2)
        return b"\n".join(tails).decode(errors="replace")

    def retry_obstacle(self) -> str | None:
        if any(each.error for each in self._outlets.values()) or not self._is_whole:
            return "its output could not be written"
        if self._named_pipe:
            return f"what went through the named pipe {self._named_pipe} cannot be replayed"
        for each in self._other_files:
            if os.fstat(each.number).st_size != each.facts.st_size:
                return f"what it wrote to descriptor {each.number} cannot be taken back"
        obstacles = (each.obstacle for each in (self._inputs | self._outlets).values())
        return next(filter(None, obstacles), None)

    async def before_retry(self, state: JobState) -> str | None:
        for number, outlet in self._outlets.items():
            is_kept = number == 2 and self._holding is not Holding.EVERYTHING
            if is_kept or outlet.undo():
                continue
            where = "stdout" if number == 1 else f"descriptor {number}"
            problem = f"what attempt {state.attempts} wrote to {where} cannot be taken back"
            if self._holding is not Holding.NOTHING:
                return problem
            self._say(f"{state.name}: {problem}, so the output may repeat")
        if os.isatty(0):
            self._say(f"{state.name}: anything that was typed to it must be typed again")
        return None

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None:
        if self._notice:
            self._notice.cancel()
        for each in self._inputs.values():
            each.release()
        if self._is_whole:
            await self._await_all([each.commit for each in self._outlets.values()])

    def raise_if_cut_short(self) -> None:
        """A command that wrote to yurt never heard that its output did not arrive."""
        for error in filter(None, (each.error for each in self._outlets.values())):
            if isinstance(error, BrokenPipeError):
                raise error
            raise YurtError(f"cannot write the output: {error.strerror}")
        if not self._is_whole:
            raise KeyboardInterrupt

    async def _await_all(self, steps: list[Callable[[], None]]) -> None:
        """Each in a daemon thread, since a reader that has stalled must not keep yurt from ending.

        Nor must it hold up the others, as one reader may take two of them in any order.
        """
        loop, done, left = asyncio.get_running_loop(), asyncio.Event(), set(steps)

        def take(step: Callable[[], None]) -> None:
            step()
            left.remove(step)
            if not left:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(done.set)

        if not steps:
            return
        self._is_whole = False
        for step in steps:
            threading.Thread(target=take, args=[step], daemon=True).start()
        try:
            await done.wait()
        except asyncio.CancelledError:  # What the command wrote as it was interrupted counts too.
            await asyncio.wait([asyncio.create_task(done.wait())], timeout=1)
        self._is_whole = done.is_set()


def _is_named_pipe(word: str) -> bool:
    """Not one of the command's descriptors, such as /dev/stdin, for which yurt stands in."""
    with suppress(OSError, ValueError):
        return stat.S_ISFIFO(os.lstat(word).st_mode)
    return False
