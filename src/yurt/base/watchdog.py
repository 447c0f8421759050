"""Delivers signals to the event loop, and sees to it that TERM ends yurt wherever it is stuck.

A handled signal ends nothing by itself, and Python runs no handler while the main thread is
blocked in a system call. So a thread hears of each signal too. If it has to end the process, the
cleanup process kills the jobs, as after any other death.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from yurt.base.errors import YurtError

if TYPE_CHECKING:
    import asyncio

BLOCKED_SECONDS = 10.0  # After TERM, for a main thread that does not return to the event loop.
TIDYING_SECONDS = 30.0  # After TERM, for a loop that runs but has no job left to wait for.
_TICK = 0.5

_may_end_process = False


def end_process_on_term() -> None:
    """Let TERM end the command line. A program that calls `yurt.run` decides that for itself."""
    global _may_end_process
    _may_end_process = True
    # The kernel drops a signal for which a container's first process has no handler.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))


@contextmanager
def handling(
    numbers: Collection[signal.Signals],
    handle: Callable[[signal.Signals], None],
    has_reason_to_wait: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Handle signals, from the main thread. Both functions are called from the event loop.

    Once TERM has come, its deadlines stand after this block too.
    """
    import asyncio  # Commands that run nothing are spared this import.

    loop = asyncio.get_running_loop()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    try:
        _Watchdog(reader, loop, has_reason_to_wait).start()
    except RuntimeError:
        os.close(reader)
        os.close(writer)
        raise YurtError("cannot start a thread: raise 'ulimit -u' or TasksMax") from None
    wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    before = {}
    for number in numbers:
        before[number] = signal.signal(
            number, lambda got, _: loop.call_soon_threadsafe(handle, signal.Signals(got))
        )
        signal.siginterrupt(number, False)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(wakeup)
        os.close(writer)


class _Watchdog(threading.Thread):
    def __init__(
        self,
        signals: int,
        loop: "asyncio.AbstractEventLoop",
        has_reason_to_wait: Callable[[], bool],
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._signals, self._loop, self._has_reason_to_wait = signals, loop, has_reason_to_wait
        # Counted in ticks and not by the clock, so that time spent suspended is left out.
        self._blocked = self._tidying = 0.0

    def run(self) -> None:
        poller, is_ending = select.poll(), False
        poller.register(self._signals, select.POLLIN)
        while True:
            if not poller.poll(1000 * _TICK if is_ending else None):
                self._count_down()
            elif numbers := os.read(self._signals, 256):
                is_ending |= _may_end_process and signal.SIGTERM in numbers
            else:
                poller.unregister(self._signals)
                os.close(self._signals)
                if not is_ending:
                    return
            # This also wakes the main thread for a signal that the kernel gave to another.
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._note_progress)

    def _note_progress(self) -> None:
        self._blocked = 0.0
        if self._has_reason_to_wait():
            self._tidying = 0.0

    def _count_down(self) -> None:
        self._blocked += _TICK
        self._tidying += _TICK
        if self._blocked >= BLOCKED_SECONDS or self._tidying >= TIDYING_SECONDS:
            with suppress(OSError):
                if select.select([], [2], [], 0)[1]:  # A full stderr may be where it is stuck.
                    os.write(2, b"yurt: still stuck after TERM, so it ends without tidying up\n")
            os._exit(128 + signal.SIGTERM)
