"""Files that a finished job left in a tmpfs, which take memory for as long as they exist."""

import asyncio
import heapq
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.printing import printable
from yurt.base.units import MIB, format_size
from yurt.model.results import AttemptResult
from yurt.policy.capacity.accounts import Account, TmpfsHolder, unmanaged

SMALLEST_LEFTOVER = 16 * MIB
_MOST_SEARCHED = 50_000  # How many entries of each tmpfs are looked at.
_MOST_WATCHED = 20  # The largest files stand for all.
_MANY_LEFTOVERS = 10  # Beyond this, each is looked at only once a second.


class Leftovers(Struct, frozen=True):
    """All such files that the ledger counts."""

    size: int
    room: int  # The capacity less their size.
    text: str


def leftovers_among(accounts: Iterable[Account], capacity: int) -> Leftovers | None:
    found = [
        (grant.resources.memory, account.describe(name))
        for account in accounts
        if isinstance(account.holder, TmpfsHolder)
        for name, grant in account.grants.items()
    ]
    if not found:
        return None
    size = sum(size for size, _ in found)
    text = f"{format_size(size)} is taken by {max(found)[1]}"
    return Leftovers(size, capacity - size, f"{text}, and others" if found[1:] else text)


async def find_leftover(job: str, attempt: AttemptResult, run: int) -> Account | None:
    if (size := attempt.tmpfs_bytes or 0) >= SMALLEST_LEFTOVER:
        with suppress(asyncio.CancelledError):  # The attempt's ending must still be stored.
            return await asyncio.to_thread(_search, job, size, attempt.started.timestamp(), run)
    return None


def describe_leftover(account: Account) -> str:
    ((name, grant),) = account.grants.items()
    size = format_size(grant.resources.memory)
    return f"{name}, is in a tmpfs: {size} stays taken until it is gone"


def _search(job: str, size: int, since: float, run: int) -> Account | None:
    """`size` is what the job's cgroup was still charged. The files are found by their times."""
    files = [file for root in _mount_points() for file in _changed_files(root, since)]
    size = min(size, sum(file[2] for file in files))
    if size < SMALLEST_LEFTOVER:
        return None
    largest = heapq.nlargest(_MOST_WATCHED, files, key=lambda file: file[2])
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    name = f"{printable(os.fsdecode(largest[0][0]))}{more}, left by {job}"
    return Account(unmanaged(name, size, time.monotonic()), TmpfsHolder(run, largest))


class RemainingFiles:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, Account]] = {}

    def of(self, key: str, account: Account, holder: TmpfsHolder) -> Account:
        """The account less the files that are gone. A rewritten file is its new writer's."""
        when, known = self._seen.get(key, (0.0, account))
        if len(self._seen) > _MANY_LEFTOVERS and time.monotonic() - when < 1:
            return known
        left = 0
        for path, changed, size in holder.files:
            with suppress(OSError):
                left += size if os.stat(path).st_mtime_ns == changed else 0
        ((name, grant),) = account.grants.items()
        size = round(grant.resources.memory * left / sum(file[2] for file in holder.files))
        known = replace(account, grants=unmanaged(name, size, grant.since) if size else {})
        self._seen[key] = time.monotonic(), known
        return known


def _mount_points() -> set[bytes]:
    with open("/proc/self/mounts", "rb") as mounts:
        rows = [line.split() for line in mounts]
    return {row[1] for row in rows if row[2] == b"tmpfs" and not row[1].startswith(b"/sys/")}


def _changed_files(root: bytes, since: float) -> Iterator[tuple[bytes, int, int]]:
    for entry in islice(_entries(root), _MOST_SEARCHED):
        with suppress(OSError):
            facts = entry.stat(follow_symlinks=False)
            # The kernel stamps files by a clock that lags by up to a tick.
            if facts.st_blocks and facts.st_ctime >= since - 0.01:
                yield entry.path, facts.st_mtime_ns, facts.st_blocks * 512


def _entries(root: bytes) -> Iterator[os.DirEntry[bytes]]:
    folders = [root]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif not os.path.ismount(entry.path):
                    folders.append(entry.path)
