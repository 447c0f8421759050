"""Makes a job's outputs what they were once before."""

import os
import shutil
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from yurt.files.contents import Items
from yurt.files.sending import STAGING_PREFIX


def restore(
    workspace: Path,
    present: Items,
    wanted: Items,
    unwanted: Collection[bytes],
    source_of: Callable[[bytes], str],
) -> None:
    """`source_of` gives the file that has the content with a hash. Files get the present time."""
    root = os.fsencode(f"{workspace}/")
    folders = {path: mode for path, (mode, _) in present.items() if stat.S_ISDIR(mode)}
    try:
        for path, mode in folders.items():  # One may forbid writing.
            if not mode & stat.S_IWUSR:
                os.chmod(root + path, mode | stat.S_IWUSR)
        for path in sorted(unwanted, reverse=True):
            (os.rmdir if folders.pop(path, None) else os.unlink)(root + path)
        for path, (mode, content) in sorted(wanted.items()):
            if stat.S_ISDIR(mode):
                os.makedirs(root + path, exist_ok=True)
                folders[path] = mode
            elif present.get(path) != (mode, content):
                _replace(root + path, mode, content, source_of)
    finally:
        for path, mode in sorted(folders.items(), reverse=True):
            os.chmod(root + path, stat.S_IMODE(mode))


def _replace(path: bytes, mode: int, content: bytes, source_of: Callable[[bytes], str]) -> None:
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    draft = folder + os.fsencode(f"/{STAGING_PREFIX}{os.urandom(6).hex()}")
    try:
        if stat.S_ISLNK(mode):
            os.symlink(content, draft)
        else:
            os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))  # It may be a private key.
            shutil.copyfile(source_of(content), draft)
            os.chmod(draft, stat.S_IMODE(mode))
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
