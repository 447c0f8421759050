"""Keeps a pool's deployed files in the cluster, so that any machine can restart a member."""

import gzip
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from yurt.base.units import MIB, format_size
from yurt.engines.nomad.task.task import Task
from yurt.engines.remote.protocol import PIECES
from yurt.files.transfer.archive import save
from yurt.files.transfer.pieces import COMPRESSION
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import NomadError
from yurt.net.nomad.variables import Variables

ROSTERS = "yurt/pools/"
MOST_SHARED_BYTES = 8 * MIB  # Every Nomad server holds all variables in memory.


def variables_of(archive: Path) -> str:
    return f"{ROSTERS}{archive.parent.name}/files-{archive.name}"


async def share(variables: Variables, archive: Path) -> str | None:
    if (size := archive.stat().st_size) > MOST_SHARED_BYTES:
        return (
            f"its files pack to {format_size(size)}, and Nomad's variables keep only "
            f"{format_size(MOST_SHARED_BYTES)}, so a server elsewhere has to copy them from a "
            "member; list what it needs under 'inputs'"
        )
    if not await variables.has_parts(variables_of(archive)):
        await variables.put_parts(variables_of(archive), archive.read_bytes())
    return None


async def fetch(variables: Variables, archive: Path, holders: Iterable[Task]) -> None:
    if shared := await variables.get_parts(variables_of(archive)):
        save(archive, [shared])
        return
    for task in holders:
        with suppress(Unreachable, NomadError, KeyError), tempfile.TemporaryFile() as copy:
            size = (await task.files(PIECES))[archive.name]["Size"]
            with gzip.GzipFile("", "wb", COMPRESSION, copy) as packed:
                await task.copy(archive.name, 0, size, packed.write, PIECES)
            copy.seek(0)
            save(archive, iter(partial(copy.read, MIB), b""))
            return
