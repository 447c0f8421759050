"""The inputs that an attempt removed or changed, without which it cannot be repeated."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from yurt.files.inputs import Inputs, Manifest
from yurt.files.undo.outputs import parents_of

_REWRITTEN_BY_READERS = {b".git", b"__pycache__"}
_CACHE_TAG = b"CACHEDIR.TAG"  # By which pytest, mypy, ruff and cargo mark their caches.


def removed(workspace: Path, manifest: Manifest, began: int) -> list[bytes]:
    """Looks only into the folders that have changed since the attempt began."""
    root, folders = os.fsencode(f"{workspace}/"), defaultdict[bytes, list[bytes]](list)
    for path in manifest:
        folders[path.rpartition(b"/")[0]].append(path)
    gone = (
        path
        for folder, paths in folders.items()
        if not 0 < _time_of_change(root + folder) < began
        for path in paths
        if not os.path.lexists(root + path)
    )
    return _without_caches(root, gone)


def altered(workspace: Path, manifest: Manifest, began: int, ended: int) -> dict[bytes, int]:
    """Each with its time of change. A file that was only touched is not among them."""
    root, inputs = os.fsencode(f"{workspace}/"), Inputs(workspace)
    times = {path: _time_of_change(root + path) for path in manifest}
    written = _without_caches(root, (path for path in times if began <= times[path] <= ended))
    return {path: times[path] for path in written if not inputs.is_as(path, manifest[path])}


def still_consumed(workspace: Path, consumed: Mapping[bytes, int]) -> list[bytes]:
    """Leaves out those that somebody has restored or edited since."""
    root = os.fsencode(f"{workspace}/")
    return [path for path, changed in consumed.items() if _time_of_change(root + path) == changed]


def _time_of_change(path: bytes) -> int:
    with suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0


def _without_caches(root: bytes, paths: Iterable[bytes]) -> list[bytes]:
    return [
        path
        for path in paths
        if _REWRITTEN_BY_READERS.isdisjoint(path.split(b"/"))
        if not any(os.path.exists(b"%s%s/%s" % (root, x, _CACHE_TAG)) for x in parents_of(path))
    ]
