"""Steps that a server repeats, none of which may take down another."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from yurt.engines.base import Say
from yurt.errors import YurtError

REST_AFTER_FAILURE = 2.0

Step = Callable[[], Awaitable[float]]  # Gives the seconds until it is due again.


async def keep_doing(step: Step, say: Say) -> None:
    """A failure is said once, and stops nothing."""
    last = None
    while True:
        try:
            rest, last = await step(), None
        except Exception as error:
            if (text := in_words(error)) != last:
                say(last := text)
            rest = REST_AFTER_FAILURE
        await asyncio.sleep(rest)


def every(seconds: float, action: Callable[[], Awaitable[None]]) -> Step:
    async def step() -> float:
        began = time.monotonic()
        await action()
        return max(0.1, seconds - (time.monotonic() - began))

    return step


async def finish_all(actions: Iterable[Awaitable[None]]) -> None:
    """Let every one end, and only then raise the first failure."""
    for result in await asyncio.gather(*actions, return_exceptions=True):
        if result:
            raise result


def in_words(error: Exception) -> str:
    return str(error) if isinstance(error, YurtError) else repr(error)
