"""Packs of what jobs have made. One that a node holds already need not be sent again."""

import stat
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from yurt.files.globs import is_within, matches
from yurt.files.manifest import FileState, Manifest, appearances, looks_same, state_of, states_of
from yurt.files.transfer.pack import Pack, PackFile
from yurt.files.transfer.unpack import Unpacked


class Output(NamedTuple):
    state: FileState  # The file's appearance when it was brought back.
    job: str


class OutputPacks:
    def __init__(self, file: PackFile) -> None:
        self._file = file
        self._holding = defaultdict[str, list[Pack]](list)
        self._outdated: set[Pack] = set()
        self._failed: dict[str, Output] = {}
        self._made: dict[str, Output] = {}
        self._before_failure: dict[str, Pack] = {}

    def add(self, root: Path, unpacked: Unpacked, name: str, job: str) -> Pack | None:
        """Note a success. Gives a pack with that name, if the job's archive can stand for one."""
        for path, output in self._replace(root, unpacked, job).items():
            self._before_failure.pop(path, None)
            self._made[path] = output
        files = states_of(root, unpacked.paths)
        pack = Pack(self._file, root, files, name)
        is_closed = any(state.is_folder and ~state.mode & stat.S_IRWXU for state in files.values())
        if not unpacked.is_exact or is_closed or pack.followed_links:
            return None
        return self._remember(pack)

    def add_failed(self, root: Path, unpacked: Unpacked, job: str) -> None:
        self._failed.update(self._replace(root, unpacked, job))

    def keep_from_failure(self, root: Path, paths: set[str], sent: Manifest) -> None:
        """Pack the sound files that a failed job's outputs are about to replace."""
        known = {path for path in paths if path in sent or path in self._made}
        if files := states_of(root, known - self._failed.keys()):
            (pack := Pack(self._file, root, files)).write()
            self._before_failure |= dict.fromkeys(files, pack)

    def made_since(self, sent: Manifest) -> set[str]:
        """The files that jobs have brought back since these were sent."""
        return {path for path, output in self._made.items() if sent.get(path) != output.state}

    def meddled_with(self, root: Path, outputs: Collection[str]) -> tuple[str, str] | None:
        """An output that is no longer as its job brought it back, and that job."""
        if not (tops := matches(root, outputs).union(outputs)):
            return None
        for path, output in self._made.items():
            if is_within(path, tops) and not looks_same(state_of(root / path), output.state):
                return path, output.job
        return None

    def packs_for(self, root: Path, files: Manifest, job: str, *, with_failed: bool) -> list[Pack]:
        """The packs for these files. Unless `with_failed`, as if no other job had failed."""
        wanted, earlier = appearances(files), list[Pack]()
        if not with_failed:
            for path, output in self._failed.items():
                if output.job != job and wanted.get(path) == output.state:
                    del wanted[path]
                    if path in self._before_failure:
                        earlier.append(self._before_failure[path])
        found, seen, rest = list(dict.fromkeys(earlier)), set[Pack](), dict(wanted)
        # Many jobs may share a folder, so a pack is chosen by its files.
        for path in (path for path, state in wanted.items() if not state.is_folder):
            for pack in self._holding.get(path, ()):
                if path in rest and pack not in seen and pack not in self._outdated:
                    seen.add(pack)
                    if pack.files.items() <= wanted.items():
                        found.append(pack)
                        for covered in pack.sources:
                            rest.pop(covered, None)
        return [*found, self._remember(Pack(self._file, root, rest))] if rest else found

    def _remember(self, pack: Pack) -> Pack:
        for path, state in pack.files.items():
            if not state.is_folder:
                self._holding[path].append(pack)
        return pack

    def _replace(self, root: Path, unpacked: Unpacked, job: str) -> dict[str, Output]:
        """Forget what the job's archive has replaced. Gives the files that the job wrote.

        An archive's times are in whole seconds, so times alone would not tell what is outdated.
        """
        for path in unpacked.paths.union(unpacked.changed):
            self._outdated.update(self._holding.pop(path, ()))
        for path in unpacked.changed:
            self._failed.pop(path, None)
            self._made.pop(path, None)
        written = appearances(states_of(root, unpacked.changed))
        return {path: Output(state, job) for path, state in written.items() if not state.is_folder}
