"""Carries a job's output to its log."""

import asyncio
import os
import resource
from contextlib import suppress
from pathlib import Path

from yurt.base import terminals
from yurt.engines.masking import Masker
from yurt.engines.rotation import ROTATE_BYTES, older

_CHUNK = 1 << 16  # What a pipe holds.


class LogPump:
    """The job writes to a pipe, because one that opens /dev/stderr would truncate a file."""

    def __init__(
        self, log: str, masker: Masker | None, keys: int | None = None, *, rotates: bool = False
    ) -> None:
        """With `keys`, it is a terminal in place of the pipe, and they are typed in it."""
        self._rotates = rotates
        self.problem: str | None = None
        self._path, self._masker, self._keys = log, masker, keys
        self._file = _open(log)
        try:
            self._outlet, self.inlet = os.pipe() if keys is None else terminals.open_terminal()
        except OSError:
            os.close(self._file)
            raise
        _allow_more_than(self.inlet)
        os.set_blocking(self._outlet, False)
        self._loop: asyncio.AbstractEventLoop | None = None

    def follow(self) -> None:
        """Empty the pipe as it fills."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._outlet, self._pump)
            if self._keys is not None:
                self._loop.add_reader(self._keys, self._type, self._keys)

    def follow_size(self) -> None:
        if self._keys is not None:
            terminals.fit(self.inlet)

    def _type(self, keys: int) -> None:
        with suppress(BlockingIOError):  # As in any terminal whose program reads nothing.
            os.write(self._outlet, os.read(keys, _CHUNK))

    def close(self) -> None:
        """Take what is left in the pipe."""
        if self._loop:
            self._loop.remove_reader(self._outlet)
            if self._keys is not None:
                self._loop.remove_reader(self._keys)
        for _ in range(64):  # Bounded, in case something has escaped and writes on.
            if not self._pump():
                break
        if self._masker:
            self._write(self._masker.flush())
        for descriptor in (self._outlet, self.inlet, self._file):
            os.close(descriptor)

    def _pump(self) -> bool:
        try:
            data = os.read(self._outlet, _CHUNK)
        except BlockingIOError:
            return False
        self._write(self._masker.feed(data) if self._masker else data)
        return True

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
