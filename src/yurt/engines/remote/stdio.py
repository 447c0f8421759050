"""Connects a job in a task to this process's own input and output."""

import asyncio
import os
import select
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress

from yurt.base.errors import YurtError
from yurt.engines.remote.protocol import CHUNK
from yurt.engines.remote.task import RemoteTask
from yurt.net import deadlines

_POLL_SECONDS = 0.1
_CAT_STATUSES = (0, 1, 141)  # The last two are for a job that closed its input.
# While a job leaves its input unread, Nomad reads nothing from the socket, not even a ping. So
# the task sends the heartbeat. The file `feeder` tells the wrapper that these are not the job's.
_FEED = """
exec 3<&0
cat <&3 >"$1/stdin" &
copier=$!
if sleep 0.001 2>/dev/null; then pause=0.2; else pause=1; fi
while kill -0 $copier 2>/dev/null; do
    echo
    sleep $pause &
    echo "$copier $$ $!" 1<>"$NOMAD_ALLOC_DIR/data/yurt/feeder"
    wait $!
done
wait $copier
"""


class Feeder:
    """Passes input to a job, which would take a broken connection for the end of it."""

    def __init__(self, task: RemoteTask, source: int, on_fault: Callable[[], None]) -> None:
        self.fault: str | None = None  # Why the job may have got only a part of its input.
        self._has_news = asyncio.Event()
        self._feeding = asyncio.create_task(self._feed(task, source, on_fault))

    async def confirm(self) -> None:
        """Learn, once the job has ended, whether the connection lasted until then."""
        self._has_news.clear()
        if not (self._feeding.done() or self._feeding.cancelling()):
            await self._has_news.wait()
        self.close()

    def close(self) -> None:
        self._feeding.cancel()

    async def _feed(self, task: RemoteTask, source: int, on_fault: Callable[[], None]) -> None:
        is_over = threading.Event()
        try:
            status, output = await task.shell(
                f"set -- {task.box_path}{_FEED}",
                stdin=None if os.isatty(source) else _chunks_of(source, is_over),
                is_quick=True,
                on_output=self._has_news.set,
            )
            if status not in _CAT_STATUSES:
                self.fault = output or f"the shell that passes it on ended with status {status}"
        except YurtError as error:
            self.fault = str(error)
        finally:
            is_over.set()
            self._has_news.set()
        if self.fault:
            on_fault()


async def _chunks_of(source: int, is_over: threading.Event) -> AsyncIterator[bytes]:
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](4)

    def read() -> None:
        with suppress(RuntimeError, CancelledError):  # The job has ended without reading it all.
            chunk = b"not empty"
            # The next attempt may read from the same descriptor, so this one must leave off.
            while chunk and not is_over.is_set():
                try:
                    if not select.select([source], [], [], _POLL_SECONDS)[0] or is_over.is_set():
                        continue
                    chunk = os.read(source, CHUNK)
                except OSError:
                    chunk = b""
                asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while chunk := await chunks.get():
        yield chunk


async def write_output(target: int, data: bytes, is_ending: asyncio.Event) -> None:
    """Raises OSError, also for a reader that has stalled once `is_ending` is set."""
    left, written = memoryview(data), Future[None]()

    def write() -> None:
        nonlocal left
        try:
            while left:
                select.select([], [target], [])  # The caller may have made it non-blocking.
                with suppress(BlockingIOError):
                    left = left[os.write(target, left[:CHUNK]) :]
            written.set_result(None)
        except OSError as error:
            written.set_exception(error)

    # Use a daemon thread, so that a slow reader holds up no heartbeat, no signal and no exit.
    threading.Thread(target=write, daemon=True).start()
    writing = asyncio.wrap_future(written)
    while not writing.done():
        before = len(left)
        await asyncio.wait([writing], timeout=deadlines.PARTING_SECONDS)
        if is_ending.is_set() and len(left) == before and not writing.done():
            raise TimeoutError("nothing reads it")
    writing.result()
