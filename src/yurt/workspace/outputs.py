"""Tells what an attempt made under its `outputs`, and removes that before a retry."""

import os
import shutil
import stat
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from yurt.workspace.listing import listing

SAVED_BYTES = 256 * 2**20
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which the kernel stamps files.
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class Outputs:
    """Of one attempt, from just before it starts."""

    def __init__(self, workspace: Path, patterns: Collection[str]) -> None:
        self.patterns = patterns
        #: The outputs of the jobs that ran beside it. What matches these too may be theirs.
        self.neighbours: set[str] = set()
        self.removed: list[str] = []
        self._workspace = workspace
        self._before: dict[str, os.stat_result] = {}
        self._began = 0

    def note_present(self) -> None:
        self._before = self._stat_all()
        self._began = time.clock_gettime_ns(_FILE_CLOCK)

    def own(self) -> set[str]:
        return listing(self._workspace, self.patterns) - listing(self._workspace, self.neighbours)

    def remove_new(self, copies: Path) -> dict[str, str]:
        """Gives each file that the next attempt will still find changed, with the reason.

        A new file may be the only copy of its content, as after `sed -i` and `mv`. So the smaller
        ones are moved to `copies`.
        """
        kept: dict[str, str] = {}
        now, shared = self._stat_all(), listing(self._workspace, self.neighbours)
        new_links = {
            path for path in self._folders_of(now) if self._is_new_link(self._workspace / path)
        }
        saved, budget = set(), SAVED_BYTES
        for path in sorted(now.keys() - self._before.keys(), key=lambda each: now[each].st_size):
            if (budget := budget - now[path].st_size) >= 0 and stat.S_ISREG(now[path].st_mode):
                saved.add(path)
        for path in sorted(now, reverse=True):  # A folder comes after its contents.
            if new_links and not new_links.isdisjoint(map(str, Path(path).parents)):
                continue  # It lies elsewhere.
            if stat.S_ISDIR(now[path].st_mode):
                is_wanted = any(f"{each}/".startswith(f"{path}/") for each in self.neighbours)
                if not (path in self._before or path in shared or is_wanted):
                    with suppress(OSError):
                        os.rmdir(self._workspace / path)
            elif old := self._before.get(path):
                if path not in shared and _content(old) != _content(now[path]):
                    kept[path] = "it was there before"
            elif path in shared:
                kept[path] = "another job may have made it"
            elif problem := self._remove(
                self._workspace / path, copies / path if path in saved else None
            ):
                kept[path] = problem
            else:
                self.removed.append(path)
        return kept

    def _remove(self, path: Path, copy: Path | None) -> str | None:
        try:
            facts = path.lstat()
            if facts.st_nlink == 1 and not self._is_new(path, facts):
                return "it is older than the attempt, which must have moved it there"
            if copy:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, copy)
            else:
                path.unlink()
        except OSError as error:
            return error.strerror
        return None

    def _is_new(self, path: Path, facts: os.stat_result) -> bool:
        if (born := _birth_time(path)) is not None:
            return born >= self._began
        is_renamed = any(os.path.samestat(facts, old) for old in self._before.values())
        return facts.st_mtime_ns >= self._began and not is_renamed

    def _is_new_link(self, path: Path) -> bool:
        return path.is_symlink() and path.lstat().st_ctime_ns >= self._began

    @staticmethod
    def _folders_of(paths: Collection[str]) -> set[str]:
        folders = {os.path.dirname(path) for path in paths}
        return folders | {str(parent) for folder in folders for parent in Path(folder).parents}

    def _stat_all(self) -> dict[str, os.stat_result]:
        found = {}
        for path in listing(self._workspace, self.patterns):
            with suppress(OSError):
                found[path] = os.lstat(self._workspace / path)
        return found


def _content(facts: os.stat_result) -> tuple[int, int]:
    return facts.st_size, facts.st_mtime_ns


def _birth_time(path: Path) -> int | None:
    """Unlike the other times, it survives both `mv` and `cp -p`. Python has no call for it."""
    import ctypes

    statx, answer = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if not statx or statx(_AT_FDCWD, bytes(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    (mask,), (seconds, nanoseconds) = (
        struct.unpack_from("I", answer),
        struct.unpack_from("qI", answer, 80),
    )
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None
