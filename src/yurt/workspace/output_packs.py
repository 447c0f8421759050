"""Packs of what jobs have made. One that a node holds already need not be sent again."""

import stat
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from yurt.workspace.pack import Pack, PackFile, Stamp, stamps_of
from yurt.workspace.sending import STAGING_PREFIX, with_contents
from yurt.workspace.unpack import Unpacked


class OutputPacks:
    def __init__(self, file: PackFile) -> None:
        self._file = file
        self._holding = defaultdict[str, list[Pack]](list)
        self._outdated: set[Pack] = set()
        self._failed: dict[str, tuple[Stamp, str]] = {}

    def add(self, root: Path, unpacked: Unpacked, name: str) -> Pack | None:
        """For a job's archive. Gives the pack that can stand for it, under that name."""
        files = self._replaced(root, unpacked.paths)
        pack = Pack(self._file, root, files, name)
        is_closed = any(stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU for mode, *_ in files.values())
        if not unpacked.is_exact or is_closed or pack.followed_links:
            return None
        return self._remember(pack)

    def add_failed(self, root: Path, paths: Collection[str], job: str) -> None:
        for path, stamp in self._replaced(root, paths).items():
            if not stat.S_ISDIR(stamp[0]):
                self._failed[path] = stamp, job

    def packs_for(self, root: Path, tops: Collection[str], job: str) -> list[Pack]:
        """All that is at and below `tops` now, less what another job left when it failed."""
        paths = (each for each in with_contents(root, tops) if not each.startswith(STAGING_PREFIX))
        wanted = stamps_of(root, set(paths) - {"."})
        for path in self._failed.keys() & wanted.keys():
            if self._failed[path][0] == wanted[path] and self._failed[path][1] != job:
                del wanted[path]
        found, seen, rest = [], set[Pack](), dict(wanted)
        for path, stamp in wanted.items():
            # Many jobs may share a folder, so a pack is chosen by its files.
            for pack in () if stat.S_ISDIR(stamp[0]) else self._holding.get(path, ()):
                if path in rest and pack not in seen and pack not in self._outdated:
                    seen.add(pack)
                    if pack.files.items() <= wanted.items():
                        found.append(pack)
                        for each in pack.sources:
                            rest.pop(each, None)
        return [*found, self._remember(Pack(self._file, root, rest))] if rest else found

    def _remember(self, pack: Pack) -> Pack:
        for path, stamp in pack.files.items():
            if not stat.S_ISDIR(stamp[0]):
                self._holding[path].append(pack)
        return pack

    def _replaced(self, root: Path, paths: Collection[str]) -> dict[str, Stamp]:
        """An archive's times are in whole seconds, so stamps alone would not tell."""
        for path in paths:
            self._outdated.update(self._holding.pop(path, ()))
            self._failed.pop(path, None)
        return stamps_of(root, paths)
