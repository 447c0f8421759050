"""Packs of what jobs have made. One that a node holds already need not be sent again."""

import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from yurt.files.globs import is_within
from yurt.files.sending import STAGING_PREFIX, with_contents
from yurt.files.transfer.pack import Pack, PackFile, Stamp, stamp_of, stamps_of
from yurt.files.transfer.unpack import Unpacked


class OutputPacks:
    def __init__(self, file: PackFile) -> None:
        self._file = file
        self._holding = defaultdict[str, list[Pack]](list)
        self._outdated: set[Pack] = set()
        self._failed: dict[str, tuple[Stamp, str]] = {}
        self._made: dict[str, tuple[Stamp, str]] = {}
        self._before_failure: dict[str, Pack] = {}

    def add(self, root: Path, unpacked: Unpacked, name: str, job: str) -> Pack | None:
        """For a job's archive. Gives the pack that can stand for it, under that name."""
        for path, stamp in self._replaced(root, unpacked).items():
            self._before_failure.pop(path, None)
            self._made[path] = stamp, job
        files = stamps_of(root, unpacked.paths)
        pack = Pack(self._file, root, files, name)
        is_closed = any(stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU for mode, *_ in files.values())
        if not unpacked.is_exact or is_closed or pack.followed_links:
            return None
        return self._remember(pack)

    def keep_from_failure(self, root: Path, paths: Collection[str], sent: Collection[str]) -> None:
        """Pack the sound files that a failed job's outputs are about to replace."""
        sound = (x for x in paths if (x in sent or x in self._made) and x not in self._failed)
        if files := stamps_of(root, sound):
            (pack := Pack(self._file, root, files)).write()
            self._before_failure |= dict.fromkeys(files, pack)

    def made_since(self, sent: Mapping[str, Stamp]) -> set[str]:
        """The files that jobs have brought back since these were sent."""
        return {path for path, (stamp, _) in self._made.items() if sent.get(path) != stamp}

    def meddled_with(self, root: Path, tops: set[str]) -> tuple[str, str] | None:
        """An output that is no longer as its job brought it back, and that job."""
        for path, (stamp, job) in self._made.items() if tops else ():
            if is_within(path, tops) and stamp_of(root / path) != stamp:
                return path, job
        return None

    def add_failed(self, root: Path, unpacked: Unpacked, job: str) -> None:
        for path, stamp in self._replaced(root, unpacked).items():
            self._failed[path] = stamp, job

    def packs_for(
        self, root: Path, tops: Collection[str], job: str, *, with_failed: bool
    ) -> list[Pack]:
        """All at and below `tops` now; unless `with_failed`, as if no other job had failed."""
        paths = (each for each in with_contents(root, tops) if not each.startswith(STAGING_PREFIX))
        wanted = stamps_of(root, set(paths) - {"."})
        earlier: dict[Pack, None] = {}
        failed = set() if with_failed else self._failed.keys() & wanted.keys()
        for path in failed:
            if self._failed[path][0] == wanted[path] and self._failed[path][1] != job:
                del wanted[path]
                earlier |= dict.fromkeys(filter(None, [self._before_failure.get(path)]))
        found, seen, rest = list(earlier), set[Pack](), dict(wanted)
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

    def _replaced(self, root: Path, unpacked: Unpacked) -> dict[str, Stamp]:
        """Gives the files that the job wrote.

        An archive's times are in whole seconds, so stamps alone would not tell what is outdated.
        """
        for path in unpacked.paths.union(unpacked.changed):
            self._outdated.update(self._holding.pop(path, ()))
        for path in unpacked.changed:
            self._failed.pop(path, None)
            self._made.pop(path, None)
        stamps = stamps_of(root, unpacked.changed)
        return {path: stamp for path, stamp in stamps.items() if not stat.S_ISDIR(stamp[0])}
