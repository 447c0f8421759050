"""Carries a job's output to its log."""

import asyncio
import os
import resource
from contextlib import suppress
from pathlib import Path

from yurt.base import terminals
from yurt.base.streams.pump import CHUNK, Pump
from yurt.engines.masking import Masker
from yurt.engines.rotation import ROTATE_BYTES, older


class LogPump:
    """The job writes to a pipe, because one that opens /dev/stderr would truncate a file."""

    def __init__(
        self, log: str, masker: Masker | None, keys: int | None = None, *, rotates: bool = False
    ) -> None:
        """With `keys`, the job gets a terminal, and what that descriptor gives is typed in it."""
        self._rotates = rotates
        self.problem: str | None = None
        self._path, self._masker, self._keys = log, masker, keys
        self._file = _open(log)
        try:
            self._pump = Pump(self._take, is_terminal=keys is not None)
        except OSError:
            os.close(self._file)
            raise
        self.inlet = self._pump.writer
        _allow_more_than(self.inlet)
        self._loop: asyncio.AbstractEventLoop | None = None

    def follow(self) -> None:
        """Empty the pipe as it fills."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._pump.start()
            if self._keys is not None:
                self._loop.add_reader(self._keys, self._type, self._keys)

    def follow_size(self) -> None:
        if self._keys is not None:
            terminals.fit(self.inlet)

    def _type(self, keys: int) -> None:
        with suppress(BlockingIOError):  # A full terminal drops keys, as any other would.
            os.write(self._pump.reader, os.read(keys, CHUNK))

    def close(self) -> None:
        """Take what is left in the pipe."""
        if self._loop and self._keys is not None:
            self._loop.remove_reader(self._keys)
        self._pump.close()
        if self._masker:
            self._write(self._masker.flush())
        os.close(self._file)

    def _take(self, data: bytes) -> None:
        self._write(self._masker.feed(data) if self._masker else data)

    def _write(self, data: bytes) -> None:
        try:
            while data and not self.problem:
                data = data[os.write(self._file, data) :]
            if self._rotates and os.fstat(self._file).st_size >= ROTATE_BYTES:
                os.replace(self._path, older(Path(self._path)))
                full, self._file = self._file, _open(self._path)
                os.close(full)
        except OSError as error:
            self.problem = f"its log is cut short: {error.strerror} ({self._path})"


def _open(log: str) -> int:
    return os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _allow_more_than(descriptor: int) -> None:
    """Each job takes four descriptors. Jobs inherit the limit, so it rises only when it must."""
    if descriptor < 32:
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft - 64 < descriptor and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))
