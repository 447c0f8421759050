"""Notices when child processes end, without reaping them and without a handler for SIGCHLD."""

import asyncio
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress


class Exits:
    """One poller for all, which is cheaper than adding each to the event loop's own."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._poller = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._loop.add_reader(self._poller, self._tell)

    def watch(self, pid: int, on_exit: Callable[[], None]) -> None:
        try:
            descriptor = os.pidfd_open(pid)
        except (OSError, AttributeError):  # Before Linux 5.3, and in some sandboxes.
            threading.Thread(target=self._wait_in_thread, args=[pid, on_exit], daemon=True).start()
        else:
            self._callbacks[descriptor] = on_exit
            self._poller.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def close(self) -> None:
        self._loop.remove_reader(self._poller)
        self._poller.close()
        while self._callbacks:
            os.close(self._callbacks.popitem()[0])

    def _tell(self) -> None:
        for descriptor, _ in self._poller.poll(0, 64):
            os.close(descriptor)
            self._callbacks.pop(descriptor)()

    def _wait_in_thread(self, pid: int, on_exit: Callable[[], None]) -> None:
        with suppress(ChildProcessError):  # The child has been reaped already.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(on_exit)
