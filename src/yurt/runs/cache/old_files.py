"""Tells the outputs that a job made afresh from those that it built on what it found there."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from inotify_simple import flags

from yurt.files.inotify import Watcher
from yurt.files.manifest import FileState, Manifest
from yurt.files.scanner import open_file

USES = flags.ACCESS | flags.CLOSE_NOWRITE | flags.MOVED_FROM
_DISCARDS = flags.MODIFY | flags.DELETE | flags.MOVED_TO | flags.CREATE
EVENTS = USES | _DISCARDS


class OldFiles:
    """Watches what an attempt does first to each output that was there before it."""

    def __init__(self, watcher: Watcher, paths: set[str]) -> None:
        self.used: set[str] = set()  # Read or renamed, while they had their old content.
        self.discarded: set[str] = set()  # Written over or removed, before any use.
        self._watcher, self._untouched = watcher, set(paths)
        self._left_in = Counter(map(os.path.dirname, paths))
        self._handles: dict[str, int] = {}
        watcher.catch_up()  # yurt has just read these files itself.
        with suppress(OSError):
            for folder in list(self._left_in):
                self._handles[folder] = watcher.add(folder, self._hear)

    def close(self) -> None:
        self._watcher.catch_up()
        for folder in list(self._handles):
            self._stop_watching(folder)

    def _hear(self, path: str | None, event: int) -> None:
        if path is None:
            self._untouched.clear()
        elif path in self._untouched and not (event & flags.ISDIR and event & USES):
            self._untouched.remove(path)
            (self.used if event & USES else self.discarded).add(path)
            self._left_in[folder := os.path.dirname(path)] -= 1
            if not self._left_in[folder]:
                self._stop_watching(folder)

    def _stop_watching(self, folder: str) -> None:
        if (handle := self._handles.pop(folder, None)) is not None:
            self._watcher.remove(handle, self._hear)


def appended_to(workspace: Path, before: Manifest, now: Manifest) -> set[str]:
    """The files that begin with all of their old content. `>>` reads nothing, so no event tells."""
    return {
        path
        for path, old in before.items()
        if old.is_file and path in now and now[path].is_file and 0 < old.size < now[path].size
        if _begins_with(workspace / path, old)
    }


def _begins_with(path: Path, old: FileState) -> bool:
    digest, left = hashlib.sha256(), old.size
    with open_file(path) as file:
        while left and (chunk := file.read(min(left, 1 << 18))):
            digest.update(chunk)
            left -= len(chunk)
    return digest.digest() == old.digest
