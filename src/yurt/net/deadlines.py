"""How long a call may make no progress. Each limit is read when it is used."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

HEARTBEAT_SECONDS = 5.0  # No open connection is idle for longer, so that proxies keep it.
SILENCE_SECONDS = 20.0  # A connection that brings nothing for this long is taken for dead.
ANSWER_SECONDS = 30.0  # The limit for a command in a task that has little to do.
WORK_SECONDS = 600.0  # The limit for one with much to do, such as unpacking a workspace.
PARTING_SECONDS = 10.0  # The limit for an outage, once yurt has been told to end.
_TICKS = 20


class Overdue(TimeoutError):
    """A deadline has passed. The message says which."""


class Deadline:
    """Counts down in ticks, so that the time for which yurt is suspended counts as just one."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self.reason: str | None = None  # Why it has expired.
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self.reset(seconds)

    def reset(self, seconds: float) -> None:
        """Start again, with another length."""
        self.cancel()
        self._seconds = seconds
        self.renew()
        self._tick()

    def renew(self) -> None:
        """Start again, because the call has made progress."""
        self._ticks_left = _TICKS

    def expire(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            self._timeout.reschedule(0)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        if self._ticks_left:
            self._ticks_left -= 1
            self._timer = asyncio.get_running_loop().call_later(self._seconds / _TICKS, self._tick)
        else:
            self.expire(f"no answer in {self._seconds:g} s")


class Deadlines:
    """The deadlines of all the calls that one client has under way."""

    def __init__(self) -> None:
        self._open: set[Deadline] = set()
        self._given_up: str | None = None

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[Deadline]:
        """Raises Overdue unless the block ends, or renews the deadline, in that time."""
        if self._given_up:
            raise Overdue(self._given_up)
        timeout = asyncio.timeout(None)
        deadline = Deadline(timeout, seconds)
        try:
            async with timeout:
                self._open.add(deadline)
                yield deadline
        except TimeoutError:
            if deadline.reason is None:
                raise
            raise Overdue(deadline.reason) from None
        finally:
            deadline.cancel()
            self._open.discard(deadline)

    def give_up(self, reason: str) -> None:
        """End every call that is under way, and every later one as it begins."""
        self._given_up = reason
        for deadline in self._open:
            deadline.expire(reason)
