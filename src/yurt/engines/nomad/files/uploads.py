"""Gets packs to a task: from another task on its node if it can, and else from here."""

import asyncio
import logging
import tarfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from functools import partial
from shlex import join

from yurt.engines.nomad.progress import TransferProgress
from yurt.engines.nomad.task.scripts import script
from yurt.engines.nomad.task.task import Task
from yurt.files.transfer.pack import Pack
from yurt.model.reasons import startup
from yurt.model.starting import Waiting
from yurt.net.nomad.api import CHUNK

MOST_AT_ONCE = 6
MOST_ARGUMENTS = 2000
# A pack gets its name only when it is whole.
_RECEIVE = """
new=$NOMAD_ALLOC_DIR/data/yurt/new-$$ && mkdir "$new" && cd "$new" && tar -xf - &&
{ [ -z "$1" ] || gzip -d ./*; } && mv ./* ../packs/ && rm -r "$new"
"""

_log = logging.getLogger(__name__)


class UploadFailed(Exception):
    """A pack could not be written here, or stored by the task."""


class Uploads:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._neighbours = defaultdict[str, set[Task]](set)

    def forget(self, task: Task) -> None:
        for tasks in self._neighbours.values():
            tasks.discard(task)

    async def stock(self, task: Task, packs: list[Pack], waiting: Waiting) -> None:
        assert task.allocation
        # Other drivers hide the node's files from a task.
        place = task.allocation["NodeID"] if task.driver == "raw_exec" else task.job_id
        self._neighbours[place].add(task)
        if all(pack.id in task.packs for pack in packs):
            return
        wanted = {pack.id for pack in packs}
        # One task at a time uploads to a place, so that the others can borrow from it.
        async with self._locks[place]:
            lenders = list(self._neighbours[place] - {task})
            if wanted.difference(task.packs, *(lender.packs for lender in lenders)):
                await self._complete(task, packs, lenders, waiting)
                return
        await self._complete(task, packs, lenders, waiting)

    async def _complete(
        self, task: Task, packs: list[Pack], lenders: list[Task], waiting: Waiting
    ) -> None:
        async with self._slots:
            for lender in lenders:
                offered = lender.packs - task.packs
                if names := [pack.id for pack in packs if pack.id in offered]:
                    await _borrow(task, lender, names)
            missing = [pack for pack in packs if pack.id not in task.packs]
            _log.debug("%s: must be sent %d of its %d packs", task.job_id, len(missing), len(packs))
            for start in range(0, len(missing), MOST_ARGUMENTS):
                await _upload(task, missing[start : start + MOST_ARGUMENTS], waiting)


async def _borrow(task: Task, lender: Task, names: list[str]) -> None:
    assert lender.allocation
    code = f"borrow {join([lender.allocation['ID'], *names])}"
    if task.is_listening:
        status, _ = await task.session().run(code)
    else:
        status, _ = await task.shell(f"{script('session.sh')}\n{code}")
    if status == 0:
        task.packs.update(names)


async def _upload(task: Task, packs: list[Pack], waiting: Waiting) -> None:
    assert task.allocation
    try:
        for pack in packs:
            await asyncio.to_thread(pack.write)
    except OSError as error:
        raise UploadFailed(str(error)) from None
    compressed = bool(task.has_gzip)
    total = sum(pack.size(compressed=compressed) for pack in packs)
    progress = TransferProgress(
        partial(startup.sending, task.allocation["NodeName"]), total, waiting
    )

    async def content() -> AsyncIterator[bytes]:
        pending = b""
        for piece in _as_archive(packs, compressed=compressed):
            if len(pending := pending + piece) >= CHUNK:
                yield pending
                progress.add(len(pending))
                pending = b""
                await asyncio.sleep(0)
        yield pending

    status, output = await task.shell(_RECEIVE, "1" if compressed else "", stdin=content())
    if status:
        raise UploadFailed(output or f"status {status}")
    task.packs.update(pack.id for pack in packs)


def _as_archive(packs: list[Pack], *, compressed: bool) -> Iterator[bytes]:
    for pack in packs:
        member = tarfile.TarInfo(f"{pack.id}.gz" if compressed else pack.id)
        member.size = pack.size(compressed=compressed)
        yield member.tobuf(tarfile.GNU_FORMAT)
        yield from pack.read(CHUNK, compressed=compressed)
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
