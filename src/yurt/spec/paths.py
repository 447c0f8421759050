"""The paths and patterns under `inputs`, `outputs` and `glob`."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path


def matches(workspace: Path, patterns: Iterable[str]) -> set[str]:
    """What the patterns match, relative to the workspace. A name that exists matches itself."""
    found = set()
    for pattern in patterns:
        if os.path.lexists(workspace / pattern):
            found.add(pattern)
        found.update(glob.glob(pattern, root_dir=workspace, recursive=True, include_hidden=True))
    return set(map(os.path.normpath, found))
