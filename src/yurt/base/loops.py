"""Routines that a server repeats, where a failure in one must not stop the others."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from yurt.base.errors import Say, YurtError

RETRY_SECONDS = 2.0

Routine = Callable[[], Awaitable[float]]  # A call gives the seconds until the next is due.


async def run_forever(routine: Routine, say: Say) -> None:
    """A routine that fails is tried again. The same failure is reported only once in a row."""
    last = None
    while True:
        try:
            delay, last = await routine(), None
        except Exception as error:
            if (text := describe_failure(error)) != last:
                say(last := text)
            delay = RETRY_SECONDS
        await asyncio.sleep(delay)


def every(seconds: float, action: Callable[[], Awaitable[None]]) -> Routine:
    async def routine() -> float:
        began = time.monotonic()
        await action()
        return max(0.1, seconds - (time.monotonic() - began))

    return routine


async def finish_all(actions: Iterable[Awaitable[None]]) -> None:
    """Let every one end, and only then raise the first failure."""
    for result in await asyncio.gather(*actions, return_exceptions=True):
        if result:
            raise result


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, YurtError) else repr(error)
