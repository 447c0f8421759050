"""The workspace as it was when a run began, packed once for all its jobs."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from yurt.files.globs import Globber, is_within, matches
from yurt.files.sending import files_for
from yurt.files.transfer.pack import Pack, PackFile, stamps_of

#: A job's `inputs`. None is the whole workspace.
Inputs = tuple[str, ...] | None


class Snapshot:
    """Files that the same patterns name share a pack. So each is packed once, and a job's files
    are exactly those of some packs.
    """

    def __init__(self, root: Path, file: PackFile, scratch: Path) -> None:
        self._root, self._file, self._scratch = root, file, scratch
        self._packs: dict[str | None, list[Pack] | OSError] = {}
        self._changed_at: dict[str | None, dict[str, int]] = {}
        self._git: tuple[Pack, str] | None = None

    def take(self, all_inputs: Iterable[Inputs], *, with_git: bool = False) -> None:
        """What cannot be read is an error only for the jobs that ask for it."""
        new = {each for inputs in all_inputs for each in _patterns(inputs)} - self._packs.keys()
        if with_git:  # First, since a commit changes it and leaves the files as they are.
            with suppress(OSError):
                self.git()
        globber, named_by = Globber(self._root), defaultdict[str, list[str | None]](list)
        for pattern in new:
            try:
                paths = files_for(self._root, pattern, globber)
            except OSError as error:
                self._packs[pattern] = error
                continue
            self._packs[pattern], self._changed_at[pattern] = [], self._change_times(paths)
            for path in paths:
                named_by[path].append(pattern)
        groups = defaultdict[tuple[str | None, ...], list[str]](list)
        for path, patterns in named_by.items():
            groups[tuple(patterns)].append(path)
        for key, group in groups.items():
            self._add(key, group)

    def _add(self, patterns: tuple[str | None, ...], paths: list[str]) -> None:
        try:
            (pack := Pack(self._file, self._root, stamps_of(self._root, paths))).write()
        except OSError as error:
            self._packs |= dict.fromkeys(patterns, error)
            return
        for pattern in patterns:
            if isinstance(packs := self._packs[pattern], list):
                packs.append(pack)

    def packs_for(self, inputs: Inputs) -> list[Pack]:
        """A pattern that was not known at the start is read now. Raises OSError."""
        self.take([inputs])
        found: dict[Pack, None] = {}
        for pattern in _patterns(inputs):
            if isinstance(packs := self._packs[pattern], OSError):
                del self._packs[pattern]  # A retry may find it mended.
                raise packs
            found |= dict.fromkeys(packs)
        return list(found)

    def git(self) -> tuple[Pack, str]:
        """Git's metadata, and the workspace's path in its repository. Raises OSError."""
        if self._git is None:
            from yurt.files.git.metadata import gather

            with tempfile.TemporaryDirectory(dir=self._scratch) as copies:
                found, pack = gather(self._root, Path(copies)), Pack(self._file, self._root, {})
                pack.sources = found.files
                pack.write()
            self._git = pack, found.prefix
        return self._git

    def changed(self, inputs: Inputs, ignored: Collection[str]) -> str | None:
        """One of the inputs that is no longer as it was packed, other than those `ignored`."""
        self.take([inputs])
        globber, tops = Globber(self._root), matches(self._root, ignored)
        for pattern in _patterns(inputs):
            before = self._changed_at.get(pattern, {})
            now = self._change_times(files_for(self._root, pattern, globber))
            for path, _ in sorted(before.items() ^ now.items()):
                if not is_within(path, tops):
                    return path
        return None

    def changed_while_taken(self) -> str | None:
        """To be asked right after `take`."""
        for before in self._changed_at.values():
            for path, _ in sorted(before.items() - self._change_times(before).items()):
                return path
        return None

    def _change_times(self, paths: Iterable[str]) -> dict[str, int]:
        found = {}
        for path in paths:
            with suppress(OSError):
                if not os.path.isdir(full := f"{self._root}/{path}"):
                    found[path] = os.lstat(full).st_ctime_ns
        return found


def _patterns(inputs: Inputs) -> Iterable[str | None]:
    return [None] if inputs is None else inputs
