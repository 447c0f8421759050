"""All the descriptors that a command inherits, set up so that each attempt starts as the first."""

import asyncio
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from yurt.base.errors import Say, YurtError
from yurt.base.streams.captures import (
    Capture,
    HeldCapture,
    LiveCapture,
    OneShotCapture,
    capture_for,
)
from yurt.base.streams.descriptors import Descriptor, is_named_pipe, one_way_descriptors
from yurt.base.streams.replays import Replay, replay_for

SAY_HELD_AFTER_SECONDS = 3.0

_log = logging.getLogger(__name__)


class Holding(Enum):
    """Which output waits until it is known to be the last attempt's."""

    NOTHING = auto()
    RESULTS = auto()  # What goes to a pipe, a socket or a shared file, other than stderr.
    EVERYTHING = auto()


class Streams:
    """Call `open` and `close` around each attempt, `undo` between two, and `commit` at the end."""

    def __init__(
        self, name: str, command: Sequence[str], scratch: Path, say: Say, holding: Holding
    ) -> None:
        self._name, self._command, self._say = name, command, say
        self._scratch, self._holding = scratch, holding
        self._replays = {0: replay_for(0, scratch) if sys.stdin else Replay(0)}
        self._captures: dict[int, Capture] = {}
        self._aliases: dict[int, int] = {}  # Descriptors that lead where an earlier one does.
        self._other_files: list[Descriptor] = []
        self._named_pipe: str | None = None
        self._attempts = 0
        self._is_whole = True
        self._notice: asyncio.Task[None] | None = None
        others = [descriptor for descriptor in one_way_descriptors() if descriptor.number > 2]
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream and not self._add_alias(number):
                self._captures[number] = self._standard_capture(number)
        for descriptor in others:
            if descriptor.writes:
                self._add_other_output(descriptor)
            else:
                self._replays[descriptor.number] = replay_for(descriptor.number, scratch)
        for number, handler in (self._replays | self._captures).items():
            _log.debug("descriptor %d gets a %s", number, type(handler).__name__)

    def _add_alias(self, number: int) -> bool:
        """Share the capture of a descriptor that leads to the same place, to keep their order."""
        for first in self._captures:
            if os.path.sameopenfile(first, number):
                self._aliases[number] = first
                return True
        return False

    def _standard_capture(self, number: int) -> Capture:
        if self._holding is Holding.EVERYTHING:
            return HeldCapture(number, self._scratch)
        is_live = number == 2 or self._holding is Holding.NOTHING
        is_socket = stat.S_ISSOCK(os.fstat(number).st_mode)
        if is_socket and not is_live and sys.stdin and os.path.sameopenfile(0, number):
            return OneShotCapture(number)  # The other end may wait for each answer.
        return capture_for(number, self._scratch, is_live=is_live)

    def _add_other_output(self, descriptor: Descriptor) -> None:
        """Hold the output only if the command line names it, as `>(...)` does for results.

        Another pipe may carry a signal that cannot wait, and a file may be a lock.
        """
        number, mode = descriptor.number, descriptor.facts.st_mode
        if stat.S_ISCHR(mode) or self._add_alias(number):
            return
        if stat.S_ISREG(mode):
            self._other_files.append(descriptor)
        elif self._holding is Holding.NOTHING:
            self._captures[number] = LiveCapture(number)
        elif any(f"/fd/{number}" in word for word in self._command):
            self._captures[number] = HeldCapture(number, self._scratch)
        else:
            self._captures[number] = OneShotCapture(number)

    def open(self) -> tuple[tuple[int, int, int], dict[int, int]]:
        """The next attempt's stdin, stdout and stderr, and its other descriptors by number."""
        self._attempts += 1
        # Tell only a terminal, since a script may take what comes on stderr for data or a failure.
        if not self._notice and self._holding is Holding.RESULTS and os.isatty(2):
            self._notice = asyncio.create_task(self._say_when_held())
        self._named_pipe = next(filter(is_named_pipe, self._command), None)
        handlers = self._replays | self._captures
        given = {number: handler.open() for number, handler in handlers.items()}
        given |= {number: given[first] for number, first in self._aliases.items()}
        return (given.pop(0), given.pop(1, 1), given.pop(2, 2)), given

    async def _say_when_held(self) -> None:
        was_holding = is_holding = False
        while not (was_holding and is_holding):
            await asyncio.sleep(SAY_HELD_AFTER_SECONDS)
            was_holding = is_holding
            is_holding = any(capture.is_holding for capture in self._captures.values())
        self._say(
            f"{self._name}: its output is held until it ends, in case of a retry; "
            "--live-output shows it at once"
        )

    async def close(self) -> None:
        for replay in self._replays.values():
            replay.close()
        await self._in_threads([capture.close for capture in self._captures.values()])

    def tail(self) -> str:
        """The end of the attempt's stdout and stderr."""
        tails = (capture.tail() for number, capture in self._captures.items() if number <= 2)
        return b"\n".join(tails).decode(errors="replace")

    def obstacle(self) -> str | None:
        """Why the command cannot run again."""
        if any(capture.error for capture in self._captures.values()) or not self._is_whole:
            return "its output could not be written"
        if self._named_pipe:
            return f"what went through the named pipe {self._named_pipe} cannot be replayed"
        for file in self._other_files:
            if os.fstat(file.number).st_size != file.facts.st_size:
                return f"what it wrote to descriptor {file.number} cannot be taken back"
        handlers = (self._replays | self._captures).values()
        return next((handler.obstacle for handler in handlers if handler.obstacle), None)

    def undo(self) -> str | None:
        """Take back the attempt's output. Return why there can be no retry after all, if so."""
        for number, capture in self._captures.items():
            is_kept = number == 2 and self._holding is not Holding.EVERYTHING
            if is_kept or capture.undo():
                continue
            where = "stdout" if number == 1 else f"descriptor {number}"
            problem = f"what attempt {self._attempts} wrote to {where} cannot be taken back"
            if self._holding is not Holding.NOTHING:
                return problem
            self._say(f"{self._name}: {problem}, so the output may repeat")
        if os.isatty(0):
            self._say(f"{self._name}: anything that was typed to it must be typed again")
        return None

    async def commit(self) -> None:
        if self._notice:
            self._notice.cancel()
        for replay in self._replays.values():
            replay.release()
        if self._is_whole:
            await self._in_threads([capture.commit for capture in self._captures.values()])

    def raise_if_cut_short(self) -> None:
        """Fail in the command's place: it wrote to yurt, and never heard that output was lost."""
        for capture in self._captures.values():
            if isinstance(capture.error, BrokenPipeError):
                raise capture.error
            if capture.error:
                raise YurtError(f"cannot write the output: {capture.error.strerror}")
        if not self._is_whole:
            raise KeyboardInterrupt

    async def _in_threads(self, calls: list[Callable[[], None]]) -> None:
        """Give each call a daemon thread, so that a stalled reader cannot keep yurt from ending.

        The calls run side by side, since one reader may take two outputs in either order.
        """
        loop, done, left = asyncio.get_running_loop(), asyncio.Event(), set(calls)

        def run(call: Callable[[], None]) -> None:
            call()
            left.remove(call)
            if not left:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(done.set)

        if not calls:
            return
        self._is_whole = False
        for call in calls:
            threading.Thread(target=run, args=[call], daemon=True).start()
        try:
            await done.wait()
        except asyncio.CancelledError:  # What the command wrote as it was interrupted counts too.
            await asyncio.wait([asyncio.create_task(done.wait())], timeout=1)
        self._is_whole = done.is_set()
