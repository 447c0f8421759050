"""Moves files between the workspace and tasks, one change to the workspace at a time."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from yurt.engines.base import Worker
from yurt.workspace.pack import pack
from yurt.workspace.unpack import unpack

CHUNK = 256 * 1024  # Nomad closes the socket on a message of 4 MiB.
MOST_UPLOADS = 16  # Leaves connections for everything else.


@dataclass(frozen=True)
class Upload:
    archive: IO[bytes]  # An unnamed temporary file, deleted once nothing refers to it.
    paths: Collection[str]

    async def chunks(self) -> AsyncIterator[bytes]:
        position = 0
        while chunk := os.pread(self.archive.fileno(), CHUNK, position):
            position += len(chunk)
            yield chunk
            await asyncio.sleep(0)


class Transfer:
    def __init__(self, scratch: Path) -> None:
        self.uploads = asyncio.Semaphore(MOST_UPLOADS)
        self._scratch = scratch
        self._workspace = asyncio.Lock()
        self._latest: tuple[object, Upload] | None = None

    def temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._scratch)

    async def pack_for(self, worker: Worker) -> Upload:
        """Packed once for all the jobs in a row that take the same files."""
        key = (worker.workspace, worker.inputs, worker.needed_outputs)
        async with self._workspace:
            if self._latest is None or self._latest[0] != (key, worker.files_version):
                archive = self.temporary_file()
                paths = await asyncio.to_thread(pack, archive, *key)
                self._latest = (key, worker.files_version), Upload(archive, paths)
            return self._latest[1]

    async def unpack_outputs(
        self, worker: Worker, archive: IO[bytes], sent: Collection[str]
    ) -> None:
        async with self._workspace:
            self._latest = None
            archive.seek(0)
            await asyncio.to_thread(
                unpack,
                archive,
                worker.workspace,
                worker.outputs,
                worker_id=worker.id,
                sent=sent,
                run_started=worker.run_started,
            )
