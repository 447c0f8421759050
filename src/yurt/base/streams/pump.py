"""A pipe or a pseudo-terminal that the event loop empties as a command fills it."""

import asyncio
import os
from collections.abc import Callable

from yurt.base.terminals import open_terminal

CHUNK = 1 << 16  # What a pipe holds.


class Pump:
    def __init__(self, sink: Callable[[bytes], None], *, is_terminal: bool) -> None:
        #: `writer` is for the command.
        self.reader, self.writer = open_terminal() if is_terminal else os.pipe()
        os.set_blocking(self.reader, False)
        self._sink = sink
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_hung_up = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.reader, self._pump)

    def hang_up(self) -> None:
        """Stop reading, so that the command's next write fails."""
        if not self._has_hung_up:
            self._has_hung_up = True
            if self._loop:
                self._loop.remove_reader(self.reader)
            os.close(self.reader)

    def close(self) -> None:
        """Give the sink what is left."""
        for _ in range(64):  # Bounded, in case a process has escaped and writes on.
            if self._has_hung_up or not self._pump():
                break
        self.hang_up()
        os.close(self.writer)

    def _pump(self) -> bool:
        try:
            data = os.read(self.reader, CHUNK)
        except BlockingIOError:
            return False
        self._sink(data)
        return True
