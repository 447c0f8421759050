"""Gets packs to a task: from another task on its node if it can, and else from here."""

import asyncio
import tarfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from shlex import join

from yurt.base.errors import Say
from yurt.base.units import format_size
from yurt.engines.nomad.task.scripts import script
from yurt.engines.nomad.task.task import Task
from yurt.files.transfer.pack import Pack
from yurt.net.nomad.api import CHUNK

MOST_AT_ONCE = 6
PROGRESS_SECONDS = 2.0
MOST_ARGUMENTS = 2000
# A pack gets its name only when it is whole.
_RECEIVE = """
new=$NOMAD_ALLOC_DIR/data/yurt/new-$$ && mkdir "$new" && cd "$new" && tar -xf - &&
{ [ -z "$1" ] || gzip -d ./*; } && mv ./* ../packs/ && rm -r "$new"
"""


class UploadFailed(Exception):
    """It arrived, but the task could not store it."""


class Progress:
    """Tells of a transfer once it has become a long one."""

    def __init__(self, doing: str, total: int, say: Say) -> None:
        self._doing, self._total, self._say = doing, total, say
        self._done, self._said = 0, time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._said > PROGRESS_SECONDS:
            self._said = time.monotonic()
            done = format_size(min(self._done, self._total))
            self._say(f"{self._doing}; {done} of {format_size(self._total)}")


class Uploads:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MOST_AT_ONCE)
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._neighbours = defaultdict[str, set[Task]](set)

    def forget(self, task: Task) -> None:
        for tasks in self._neighbours.values():
            tasks.discard(task)

    async def stock(self, task: Task, packs: list[Pack], waiting: Say) -> None:
        assert task.allocation
        # Other drivers hide the node's files from a task.
        place = task.allocation["NodeID"] if task.driver == "raw_exec" else task.job_id
        self._neighbours[place].add(task)
        if all(pack.id in task.packs for pack in packs):
            return
        wanted = {pack.id for pack in packs}
        async with self._locks[place]:
            lenders = [each for each in self._neighbours[place] if each is not task]
            if not all(any(name in each.packs for each in (task, *lenders)) for name in wanted):
                await self._complete(task, packs, lenders, waiting)
                return
        await self._complete(task, packs, lenders, waiting)

    async def _complete(
        self, task: Task, packs: list[Pack], lenders: list[Task], waiting: Say
    ) -> None:
        async with self._turns:
            for lender in lenders:
                if names := [each.id for each in packs if each.id in lender.packs - task.packs]:
                    await _borrow(task, lender, names)
            missing = [pack for pack in packs if pack.id not in task.packs]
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


async def _upload(task: Task, packs: list[Pack], waiting: Say) -> None:
    assert task.allocation
    try:
        for pack in packs:
            await asyncio.to_thread(pack.write)
    except OSError as error:
        raise UploadFailed(str(error)) from None
    compressed = bool(task.has_gzip)
    total = sum(pack.size(compressed=compressed) for pack in packs)
    progress = Progress(f"sends its files to {task.allocation['NodeName']}", total, waiting)

    async def content() -> AsyncIterator[bytes]:
        pending = b""
        for piece in _as_archive(packs, compressed=compressed):
            if len(pending := pending + piece) >= CHUNK:
                yield pending
                progress.add(len(pending))
                pending = b""
                await asyncio.sleep(0)
        yield pending

    status, output = await task.shell(_RECEIVE, "1" * compressed, stdin=content())
    if status:
        raise UploadFailed(output or f"status {status}")
    task.packs.update(pack.id for pack in packs)


def _as_archive(packs: list[Pack], *, compressed: bool) -> Iterator[bytes]:
    for pack in packs:
        member = tarfile.TarInfo(pack.id + ".gz" * compressed)
        member.size = pack.size(compressed=compressed)
        yield member.tobuf(tarfile.GNU_FORMAT)
        yield from pack.read(CHUNK, compressed=compressed)
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
