"""A member's output, over its generations and rotations."""

import asyncio
import io
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from yurt.base.units import KIB, MIB
from yurt.engines.masking import masker_for, secrets_of
from yurt.engines.rotation import older
from yurt.model.specs import WorkerSpec
from yurt.policy.pools.roster import Roster
from yurt.pools.controller import PoolController

FOLLOW_SECONDS = 0.5


class _KeptLog:
    """Reads on from where it was, also when the file has been rotated meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        with suppress(FileNotFoundError):
            self._file = older(path).open("rb")

    def news(self) -> Iterator[bytes]:
        present = None
        with suppress(FileNotFoundError):
            present = self._path.open("rb")
        if self._file:
            yield from iter(partial(self._file.read, MIB), b"")
        if present and self._file and os.path.sameopenfile(present.fileno(), self._file.fileno()):
            present.close()
        elif present:
            self._file = present
            yield from iter(partial(present.read, MIB), b"")


def _masked(pieces: Iterator[bytes], roster: Roster) -> Iterator[bytes]:
    """The process that kept a log may have lacked the values to mask."""
    if masker := masker_for(WorkerSpec(pass_env=tuple(roster.passed))):
        yield from map(masker.feed, pieces)
        yield masker.flush()
    else:
        yield from pieces


async def output_of(
    controller: PoolController, roster: Roster, index: int, *, tail: int | None, follow: bool
) -> AsyncIterator[bytes]:
    logs, positions = controller.members.logs, dict[str, int]()
    kept = _KeptLog(logs.file(roster.id_prefix, index))

    async def news(now: Roster, most: int | None = None) -> AsyncIterator[bytes]:
        # Once a generation has been followed live, its stored end would only repeat it.
        if not positions:
            for data in _masked(kept.news(), now):
                yield data
        worker, secrets = now.worker_id(now.slots[index]), secrets_of(*now.worker_specs)
        span = await logs.span(worker)
        position = max(positions.get(worker, 0), span.start, span.stop - (most or span.stop))
        while position < span.stop and (data := await logs.fetch(worker, position, secrets)):
            positions[worker] = position = position + len(data)
            yield data

    if tail is None:
        async for data in news(roster):
            yield data
    else:
        pieces = [data async for data in news(roster, max(MIB, tail * 4 * KIB))]
        yield b"".join(deque(io.BytesIO(b"".join(pieces)), maxlen=tail))
    while follow:
        await asyncio.sleep(FOLLOW_SECONDS)
        if not (now := await controller.roster(roster.pool.name)) or index >= len(now.slots):
            return
        async for data in news(now):
            yield data
