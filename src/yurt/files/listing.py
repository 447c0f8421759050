"""What lies at, and below, the paths under `inputs` and `outputs`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from yurt.files.globs import matches


def listing(workspace: Path, patterns: Iterable[str]) -> set[str]:
    """Files and folders, relative to the workspace. Only a link that is named is followed."""
    found = matches(workspace, patterns)
    unvisited = list(found)
    while unvisited:
        folder = unvisited.pop()
        with suppress(OSError), os.scandir(workspace / folder) as entries:
            for entry in entries:
                path = entry.name if folder == "." else f"{folder}/{entry.name}"
                if path not in found:
                    found.add(path)
                    if entry.is_dir(follow_symlinks=False):
                        unvisited.append(path)
    return found
