"""Fetches what `yurt exec` changed in its task's copy of the workspace."""

import asyncio
import os
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path

from yurt.base.procfs import status_field
from yurt.engines.remote.progress import TransferProgress
from yurt.engines.remote.protocol import CHUNK
from yurt.engines.remote.task import RemoteTask
from yurt.files.transfer.changes import LIST, Incoming
from yurt.model.reasons import startup
from yurt.model.starting import Waiting

_HAS_PROGRAMS = (
    'for program in find stat xargs; do command -v "$program" >/dev/null ||'
    """ { echo "'$program' is missing, and yurt exec needs it"; exit 1; }; done"""
)
_ENTER = 'box=$NOMAD_ALLOC_DIR/$1 && cd "$(cat "$box/folder")" || exit'
_LIST_AFTER = f'{_ENTER}; set -- "$box/now"; {{ {LIST}; }} >"$box/after"'
# GNU tar would take a backslash in a name for an escape.
_PACK = f'{_ENTER}; TAR_OPTIONS=--no-unquote xargs -0 tar -cf - >"$box/changed"'


def list_before(box: str, folder: str) -> str:
    """Shell code, for when the files have been unpacked."""
    listing = f"set -- {box}/now; {{ {LIST}; }} >{box}/before"
    return f"({_HAS_PROGRAMS}; cd {folder} && pwd >{box}/folder || exit; {listing})"


def own_umask() -> str:
    """Shell code that gives new files the modes which they would get here."""
    return f"umask {status_field('self', 'Umask', 8):04o}"


async def fetch(task: RemoteTask, folder: Path, waiting: Waiting) -> None:
    """Safe to repeat. Raises OSError, Refused or Unreachable."""
    incoming, box = Incoming(folder), task.box.removeprefix("alloc/")
    status, output = await task.shell(_LIST_AFTER, box)
    if status:  # A file that could not be listed would be taken for deleted.
        raise OSError(" ".join(output.split())[-300:] or f"listing them ended with {status}")
    await _download(task, {"before": incoming.before, "after": incoming.after}, waiting)
    if wanted := await asyncio.to_thread(incoming.wanted):
        # Ignore the status, since tar also fails if a service writes to a file meanwhile.
        await task.shell(_PACK, box, stdin=_names(wanted))
        await _download(task, {"changed": incoming.archive}, waiting)
    else:
        tarfile.open(incoming.archive, "w").close()
    await asyncio.to_thread(incoming.finish, wanted)


async def _names(paths: list[str]) -> AsyncIterator[bytes]:
    names = b"".join(b"./%b\0" % os.fsencode(path) for path in paths)
    for start in range(0, len(names), CHUNK):
        yield names[start : start + CHUNK]


async def _download(task: RemoteTask, targets: dict[str, Path], waiting: Waiting) -> None:
    files = await task.files()
    for name, target in targets.items():
        if name not in files:
            raise OSError(f"the task has lost its file '{name}'")
        await _download_one(task, name, files[name]["Size"], target, waiting)


async def _download_one(
    task: RemoteTask, name: str, size: int, target: Path, waiting: Waiting
) -> None:
    progress = TransferProgress(startup.fetching_files, size, waiting)
    with target.open("wb") as file:
        await task.copy(name, 0, size, lambda data: progress.add(file.write(data)))
