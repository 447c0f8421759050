"""The workspace as it was when a run began, packed once for all its jobs."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from yurt.files.globs import Globber, is_within, matches
from yurt.files.manifest import Manifest, diff, state_paths, states_of
from yurt.files.sending import files_for
from yurt.files.transfer.pack import Pack, PackFile

#: A job's `inputs`. A job that lists none gets the whole workspace.
Inputs = tuple[str, ...] | None


class PackedWorkspace:
    """Files that the same patterns name share a pack. So each is packed once, and a job's files
    are exactly those of some packs.
    """

    def __init__(self, root: Path, file: PackFile, scratch: Path, state: Path) -> None:
        self.ignored = state_paths(root, state)
        self._root, self._file, self._scratch = root, file, scratch
        self._packs: dict[str | None, list[Pack]] = {}
        self._errors: dict[str | None, OSError] = {}
        self._manifests: dict[str | None, Manifest] = {}
        self._git: tuple[Pack, str] | None = None

    def take(self, all_inputs: Iterable[Inputs], *, with_git: bool = False) -> None:
        """What cannot be read is an error only for the jobs that ask for it."""
        if with_git:  # Git goes first, since a commit changes it and leaves the files as they are.
            with suppress(OSError):
                self.git()
        wanted = {pattern for inputs in all_inputs for pattern in _patterns(inputs)}
        globber, named_by = Globber(self._root), defaultdict[str, list[str | None]](list)
        for pattern in wanted - self._packs.keys():
            self._packs[pattern], self._manifests[pattern] = [], {}
            try:
                self._manifests[pattern] = files_for(self._root, pattern, globber, self.ignored)
            except OSError as error:
                self._errors[pattern] = error
            for path in self._manifests[pattern]:
                named_by[path].append(pattern)
        groups = defaultdict[tuple[str | None, ...], Manifest](dict)
        for path, patterns in named_by.items():
            groups[tuple(patterns)][path] = self._manifests[patterns[0]][path]
        for key, files in groups.items():
            try:
                (pack := Pack(self._file, self._root, files)).write()
            except OSError as error:
                self._errors |= dict.fromkeys(key, error)
                continue
            for pattern in key:
                self._packs[pattern].append(pack)

    def packs_for(self, inputs: Inputs) -> list[Pack]:
        """A pattern that was not known at the start is read now. Raises OSError."""
        self.take([inputs])
        for pattern in self._errors.keys() & _patterns(inputs):
            del self._packs[pattern]  # A retry may find it mended.
            raise self._errors.pop(pattern)
        return list({pack: None for pattern in _patterns(inputs) for pack in self._packs[pattern]})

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

    def changed(self, inputs: Inputs, made: Collection[str]) -> str | None:
        """An input that is no longer as it was packed, other than the outputs in `made`."""
        self.take([inputs])
        globber, tops = Globber(self._root), matches(self._root, made)
        for pattern in _patterns(inputs):
            now = files_for(self._root, pattern, globber, self.ignored)
            for path in _changed_files(self._manifests[pattern], now):
                if not is_within(path, tops):
                    return path
        return None

    def changed_while_taken(self) -> str | None:
        """Ask this right after `take`."""
        for before in self._manifests.values():
            with suppress(OSError):
                for path in _changed_files(before, states_of(self._root, before)):
                    return path
        return None


def _changed_files(before: Manifest, now: Manifest) -> Iterable[str]:
    """Folders are left out, since one changes whenever a job's output is put into it."""

    def files(manifest: Manifest) -> Manifest:
        return {path: state for path, state in manifest.items() if not state.is_folder}

    return diff(files(before), files(now))


def _patterns(inputs: Inputs) -> Iterable[str | None]:
    return [None] if inputs is None else inputs
