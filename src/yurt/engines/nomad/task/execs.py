"""Runs one script in a task, and makes sure that the status which Nomad reports is the script's.

Nomad's docker driver may look at an exec before Docker has started it. It then reports status 0,
and closes the input of a command that is yet to run. So a script first says that it is there, and
does nothing until yurt has answered.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence

from yurt.net.nomad.api import Api, Unreachable

TRIES = 5
_HANDSHAKE = "echo; read -r _ || exit"


async def run_script(
    api: Api,
    allocation: str,
    task: str,
    script: str,
    arguments: Sequence[str],
    stdin: AsyncIterable[bytes] | None,
    *,
    is_quick: bool = False,
    on_output: Callable[[], None] = lambda: None,
) -> tuple[int, str]:
    """Return the script's status and the end of its output. Raises NomadError or Unreachable."""
    command = ["/bin/sh", "-c", f"{_HANDSHAKE}\n{script}", "yurt", *arguments]
    is_there, is_unsent = asyncio.Event(), stdin is not None

    def received(_: bytes) -> None:
        is_there.set()
        on_output()

    async def answer() -> AsyncIterator[bytes]:
        nonlocal is_unsent
        await is_there.wait()
        yield b"\n"
        if stdin:
            async for chunk in stdin:
                yield chunk
        is_unsent = False

    for _ in range(TRIES):
        status, output = await api.exec(
            allocation, task, command, answer(), received, is_quick=is_quick
        )
        if status or (is_there.is_set() and not is_unsent):
            return status, output
        if is_there.is_set():
            break  # Some of the input is spent.
    raise Unreachable("Nomad ended an exec before its command had its input")
